"""Validate merged settings so that one mistake does not hide the others."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from grpo_core.config.run_config import RunConfig
from grpo_core.config.section import Section


def validate(values: Mapping[str, Any], faults: dict[str, str]) -> tuple[RunConfig, list[str]]:
    """The config and its conflicts between settings. Wrong values are added to `faults`, by name.

    Pydantic skips the checks across fields once one field is wrong. So wrong values give way to their
    defaults, the checks are run, and those that name a wrong value are dropped: they cannot be judged.
    The config is only sound if there are no faults and no conflicts.
    """
    sections: dict[str, Any] = {}
    conflicts: list[str] = []
    for name, section in RunConfig.sections().items():
        own = {
            setting: values[setting]
            for setting in section.model_fields
            if setting in values and setting not in faults
        }
        sections[name] = _validate_section(section, own, faults, conflicts)
    config = RunConfig.model_construct(**sections)
    conflicts += config.conflicts()
    return config, [line for line in conflicts if faults.keys().isdisjoint(re.findall(r"\w+", line))]


def _validate_section(
    section_type: type[Section], values: dict[str, Any], faults: dict[str, str], conflicts: list[str]
) -> Section:
    section = section_type.model_construct()
    try:
        # Filled in place, the section keeps its values even when a check across its fields then fails.
        section_type.__pydantic_validator__.validate_python(values, self_instance=section)
    except ValidationError as error:
        by_name: dict[str, list[ErrorDetails]] = {}
        for detail in error.errors():
            if detail["loc"]:
                by_name.setdefault(str(detail["loc"][0]), []).append(detail)
            else:
                conflicts += _message(detail).splitlines()
        faults.update({setting: _describe(details) for setting, details in by_name.items()})
        if by_name.keys() & values.keys():
            rest = {setting: value for setting, value in values.items() if setting not in by_name}
            return _validate_section(section_type, rest, faults, conflicts)
    return section


def _describe(details: list[ErrorDetails]) -> str:
    """Several errors about one value are the alternatives of a union; about several, a list's items."""
    by_input: dict[str, list[str]] = {}
    for detail in details[:5]:
        shown = "" if detail["type"] == "value_error" else f" (got {reprlib.repr(detail['input'])})"
        by_input.setdefault(shown, []).append(_message(detail))
    return "; ".join(", or ".join(dict.fromkeys(messages)) + shown for shown, messages in by_input.items())


def _message(detail: ErrorDetails) -> str:
    if detail["type"] == "string_pattern_mismatch":
        return "is not a valid name"
    message = re.sub(r"^(Value error,|Input|String|List) ", "", detail["msg"])
    return re.sub(r", unable to (parse|interpret) .*", "", message).replace(
        "a valid boolean", "true or false"
    )
