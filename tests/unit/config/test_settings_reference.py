"""The reference is generated from the models, and stays current."""

import re
import shlex

from support.paths import ROOT

from grpo_core.config import RunConfig
from grpo_core.config.loading import load_config
from grpo_core.config.reference import flags_help, settings_page
from grpo_core.config.settings import all_settings

PAGE = ROOT / "docs/settings.md"


def test_the_page_is_current():
    command = "python -m grpo_core.config.reference > docs/settings.md"
    assert PAGE.read_text(encoding="utf-8") == settings_page() + "\n", f"Run: {command}"


def test_every_setting_is_explained():
    assert [name for name, setting in all_settings().items() if not setting.field.description] == []
    assert re.findall(r"^  --(\w+)", flags_help(), re.MULTILINE) == list(all_settings())


def test_help_can_be_limited_to_some_sections():
    text = flags_help(["loss"])
    assert "--kl_estimator INT (>= 0, <= 3)  [2]" in text
    assert "--loss_fn dapo|cispo|gspo|rloo  [dapo]" in text
    assert "--learning_rate" not in text


def test_the_defaults_shown_can_be_typed():
    shown = re.findall(r"^  (--\w+) .*  \[(.*)\]$", flags_help(), re.MULTILINE)
    assert len(shown) == len(all_settings())
    flags = [word for flag, default in shown for word in (flag, *shlex.split(default))]
    assert load_config(flags=flags) == RunConfig()
