"""The parameter `config` in Prefect's form."""

import pytest
from pydantic import TypeAdapter, ValidationError

from grpo_core import RunConfig
from grpo_flows.form import ConfigForm


def test_every_section_starts_closed_and_then_keeps_its_defaults():
    form = TypeAdapter(ConfigForm)
    sections = form.json_schema()["properties"]
    assert {name: one["default"] for name, one in sections.items()} == dict.fromkeys(RunConfig.model_fields)
    typed = dict.fromkeys(sections) | {"run": {"seed": 3}}
    assert form.validate_python(typed) == RunConfig().with_settings({"seed": 3})
    with pytest.raises(ValidationError):
        form.validate_python({"run": {"sed": 3}})
