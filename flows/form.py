"""The parameter `config` as Prefect's form draws it: a closed box for each section of the settings."""

from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, create_model

from grpo_core.config import RunConfig

# The form opens every object in full, unless it may be null and is.
_optional_sections: dict[str, Any] = {
    name: (type(section) | None, Field(None, description=type(section).__doc__))
    for name, section in RunConfig()
}
_Settings = create_model("Settings", __config__=ConfigDict(extra="forbid"), **_optional_sections)


def _without_closed_sections(given: Any) -> Any:
    return {name: one for name, one in given.items() if one is not None} if isinstance(given, dict) else given


ConfigForm = Annotated[RunConfig, BeforeValidator(_without_closed_sections, json_schema_input_type=_Settings)]
