"""The settings reference, from the models: `--help`, and docs/settings.md when run as a module."""

import json
import shlex
import textwrap
from collections.abc import Iterator, Sequence
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from grpo_core.config.naming import NOT_LEARNING
from grpo_core.config.objectives import OBJECTIVES
from grpo_core.config.recipes import MAX_BYTES, MAX_DEPTH
from grpo_core.config.run_config import RunConfig
from grpo_core.config.settings import Setting, all_settings

_TYPE_NAMES = {bool: "true|false", int: "INT", float: "NUMBER", str: "TEXT", dict: "KEY=VALUE ..."}
_BOUNDS = {"ge": ">=", "gt": ">", "le": "<=", "lt": "<"}
_NOT_IN_NAME = ", ".join(f"`{name}`" for name in sorted(NOT_LEARNING))

_INTRODUCTION = f"""\
# Settings

<!-- Generated: python -m grpo_core.config.reference > docs/settings.md -->

Every setting is a flag and a key in a recipe. Flags override the recipe. `grpo plan` takes the same
arguments as `grpo train`, checks the settings and how they combine, and needs no GPU or network. It
opens no data or code; [`--dry_run`](running.md#a-dry-run) does. A local file that is
missing is a warning there, as the run may start on another machine, and an error in `grpo train`.

```sh
grpo plan my.yaml --learning_rate 1e-6 --num_learners_per_node 8 8
```

## Flags

| To | Write |
|---|---|
| Set a value | `--learning_rate 1e-6` or `--learning-rate=1e-6` |
| Turn a switch on or off | `--active_sampling`, `--active_sampling False`, `--no_active_sampling` |
| Give a large integer | `--total_episodes 100_000` or `1e5` |
| Give a list | `--stop_strings '</answer>' 'Question:'` |
| Give a mapping | `KEY=VALUE` words, or one JSON object |
| Unset a value, or empty a list | `--pack_length none` |

The last of a repeated flag wins. You can shorten a flag's last word (`--temp`), or leave off an ending of
`_name`, `_dir`, `_type` or `_or_path` (`--chat_template`), if only one flag begins that way. `--learn` is
short for `--learning_rate`. Any other prefix is refused with a suggestion.

The default `run_name` hashes `total_episodes` and the settings from `model` to `optimizer`, with `./a.csv`
read as `a.csv`. These are left out, so changing one resumes the same run:
{_NOT_IN_NAME}.

## Recipes

A recipe is a shipped name, or a YAML file at a path or fsspec URL. A setting is flat or under its section:

```yaml
model_name_or_path: Qwen/Qwen3-0.6B
dataset_mixer_list: [prompts.jsonl, 1.0]
optimizer:
  learning_rate: 1e-6
```

A relative path to data, a template, a system prompt or a reward file is looked for beside the recipe, then
in the working directory. A setting given twice with different values is a mistake. A recipe is UTF-8 or
UTF-16, at most {MAX_BYTES // 1024} KiB with its aliases written out, and nested at most {MAX_DEPTH} deep.
"""


def flags_help(sections: Sequence[str] | None = None, objective: str | None = None) -> str:
    """The flags of some sections of `RunConfig`, or of all, as plain text."""
    lines = []
    own = RunConfig().with_settings({"objective": objective}).objective_defaults() if objective else {}
    for name, summary, settings in _sections(sections):
        if objective:
            takes = OBJECTIVES[objective].takes
            settings = [x for x in settings if takes(name, x.name) and x.name != "objective"]
        lines += ["", f"{name}: {summary}"] if settings else []
        for setting in settings:
            default = own.get(setting.name, _default(setting))
            lines.append(f"  --{setting.name} {_accepts(setting)}  [{default}]")
            lines += textwrap.wrap(_help(setting), 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines[1:])


def settings_page() -> str:
    """The text of docs/settings.md."""
    lines = [_INTRODUCTION]
    for name, summary, settings in _sections(None):
        lines += [f"## `{name}`", "", summary, ""]
        lines += ["| Setting | Takes | Default | Meaning |", "|---|---|---|---|"]
        lines += [_row(f"`{x.name}`", f"`{_accepts(x)}`", f"`{_default(x)}`", _help(x)) for x in settings]
        lines.append("")
    return "\n".join(lines).rstrip()


def as_words(value: Any) -> str:
    """A setting's value as it is typed after its flag."""
    if value in (None, [], {}):
        return "none"
    if isinstance(value, list):
        return " ".join(as_words(item) for item in value)
    return shlex.quote(value if isinstance(value, str) else json.dumps(value))


def _sections(names: Sequence[str] | None) -> Iterator[tuple[str, str, list[Setting]]]:
    sections = RunConfig.sections()
    for name in sections if names is None else names:
        summary = " ".join((sections[name].__doc__ or "").split())
        yield name, summary, [setting for setting in all_settings().values() if setting.section == name]


def _accepts(setting: Setting) -> str:
    kinds = "|".join(_type_name(option) for option in setting.types if option is not NoneType)
    bounds = [
        f"{sign} {getattr(rule, attribute)}"
        for rule in setting.field.metadata
        for attribute, sign in _BOUNDS.items()
        if hasattr(rule, attribute)
    ]
    return f"{kinds} ({', '.join(bounds)})" if bounds else kinds


def _type_name(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return "|".join(map(str, arguments))
    if origin is list:
        return "JSON ..." if get_origin(arguments[0]) is dict else f"{_type_name(arguments[0])} ..."
    return _TYPE_NAMES.get(origin or annotation) or (_type_name(arguments[0]) if arguments else "TEXT")


def _default(setting: Setting) -> str:
    return as_words(setting.field.get_default(call_default_factory=True))


def _help(setting: Setting) -> str:
    return " ".join((setting.field.description or "").split())


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


if __name__ == "__main__":
    print(settings_page())
