"""Merge stored settings, a recipe, overrides and flags into one validated `RunConfig`."""

import difflib
import logging
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from grpo_core.common.errors import InputError
from grpo_core.config.lookups import missing_files, unknown_names
from grpo_core.config.open_instruct import foreign_row
from grpo_core.config.recipes import locate_files, read_recipe
from grpo_core.config.run_config import RunConfig
from grpo_core.config.section import Section
from grpo_core.config.settings import Given, all_settings, full_name, plain_name, read_flags

log = logging.getLogger("grpo")

REQUIRED_TO_TRAIN = ("model_name_or_path", "dataset_mixer_list")
_OTHER_LENGTHS = {
    "total_episodes": ("num_train_epochs", "max_train_steps"),
    "num_train_epochs": ("total_episodes",),
    "max_train_steps": ("total_episodes",),
}

T = TypeVar("T")


@dataclass(frozen=True)
class Resolved:
    """What a set of layers comes to. `config` is only sound once `check` has passed."""

    config: RunConfig
    mistakes: list[str]
    notices: list[str]
    """open-instruct flags that set nothing here, with what happens instead."""
    unsupported: list[str]
    """open-instruct flags that ask for a feature without which training would learn something else."""

    def check(self, allow_unsupported: bool = False) -> RunConfig:
        """Raise every mistake in one InputError, or log the notices and return the config."""
        mistakes = self.mistakes if allow_unsupported else self.mistakes + self.unsupported
        if mistakes:
            # Not mistakes, as the run may start on another machine, but better learnt of in the same go.
            for line in missing_files(self.config):
                log.warning(line)
            count = "a mistake" if len(mistakes) == 1 else f"{len(mistakes)} mistakes"
            raise InputError("\n  ".join([f"The settings have {count}:", *mistakes]))
        if self.notices:
            log.warning("\n  ".join(["These open-instruct flags have no effect here:", *self.notices]))
        return self.config


def load_config(
    recipe: str | None = None,
    flags: Sequence[str] = (),
    *,
    overrides: Mapping[str, Any] | None = None,
    base: RunConfig | None = None,
    required: Sequence[str] = (),
) -> RunConfig:
    """The settings of a run. Later layers win: `base`, the recipe, `overrides`, then `flags`.

    `recipe` is a shipped name, a path or an fsspec URL. In it and in `overrides`, a setting is flat or
    under its section. `required` names settings that must not be empty. Raises InputError.
    """
    return resolve(recipe, flags, overrides=overrides, base=base, required=required).check()


def load_for(
    objective: str,
    recipe: str | None = None,
    flags: Sequence[str] = (),
    *,
    overrides: Mapping[str, Any] | None = None,
    base: RunConfig | None = None,
) -> RunConfig:
    """As `load_config`, for a command or flow that has only one objective."""
    named = _layered(recipe, flags, overrides, []).get("objective")
    if named and (other := all_settings()["objective"].read(named.value)) != objective:
        raise InputError(_mistake(named, f"is {other}, but this is {objective}"))
    flags = [*flags, "--objective", objective]
    return load_config(recipe, flags, overrides=overrides, base=base, required=REQUIRED_TO_TRAIN)


def load_to_continue(
    stored: RunConfig,
    flags: Sequence[str] = (),
    *,
    overrides: Mapping[str, Any] | None = None,
    required: Sequence[str] = (),
) -> RunConfig:
    """The length is stored in samples, so it must follow a new batch size for the run to keep its steps."""
    config, given = resolve(None, flags, overrides=overrides, base=stored).config, dict(overrides or {})
    per_step = config.sizes.samples_per_step
    is_free = config.objective.takes("run", "total_episodes") and not given.keys() & _OTHER_LENGTHS.keys()
    if is_free and per_step != stored.sizes.samples_per_step:
        given["total_episodes"] = stored.sizes.steps * per_step  # a length among the flags displaces this
    return load_config(None, flags, overrides=given, base=stored, required=required)


def resolve(
    recipe: str | None = None,
    flags: Sequence[str] = (),
    *,
    overrides: Mapping[str, Any] | None = None,
    base: RunConfig | None = None,
    required: Sequence[str] = (),
) -> Resolved:
    """As `load_config`, but mistakes are returned. Only a recipe that cannot be parsed raises."""
    mistakes: list[str] = []
    given = _layered(recipe, flags, overrides, mistakes)
    values = _not_displaced(base.chosen(), given) if base else {}
    faults: dict[str, str] = {}
    for name, setting in given.items():
        if name in all_settings():
            try:
                value = all_settings()[name].read(setting.value)
                values[name] = locate_files(name, value, setting.recipe) if setting.recipe else value
            except ValueError as error:
                faults[name] = str(error)
    if values.get("rollout") and base is None:  # so that what an agent returns is its reward
        values.setdefault("verification_reward", 1.0)
    if values.get("objective") == "eval":  # it may have only held-out prompts
        required = [name for name in required if name != "dataset_mixer_list"]
    faults |= {name: "is required" for name in required if name not in faults and not values.get(name)}
    keeps_objective = base is not None and base.objective.name == values.get("objective", "grpo")
    config, conflicts = _validate(values, faults)
    if "objective" not in faults:
        faults |= _ignored(config, given if keeps_objective else values)
    mistakes += [_mistake(given.get(name, Given(name, None)), fault) for name, fault in faults.items()]
    foreign = [setting for name, setting in given.items() if name not in all_settings()]
    unknown = unknown_names(config)
    in_force = RunConfig().flat() | values
    notices, refusals = _explain(foreign, in_force, False), _explain(foreign, in_force, True)
    return Resolved(config, mistakes + conflicts + unknown, notices, refusals)


def given_settings(
    recipe: str | None = None,
    flags: Sequence[str] = (),
    *,
    overrides: Mapping[str, Any] | None = None,
    base: RunConfig,
) -> dict[str, Any]:
    """Only the settings that the layers name, by their full names, as they come out over `base`."""
    settings = load_config(recipe, flags, overrides=overrides, base=base).flat()
    return {name: settings[name] for name in _layered(recipe, flags, overrides, []) if name in settings}


def _ignored(config: RunConfig, names: Iterable[str]) -> dict[str, str]:
    """Those of the settings that were changed, though the objective takes no notice of them."""
    settings, usual = config.flat(), RunConfig().flat()
    return {
        name: config.objective.why_not_taken(all_settings()[name].section, name)
        for name in names
        if name in settings
        and settings[name] != usual[name]
        and not config.objective.takes(all_settings()[name].section, name)
    }


def _layered(
    recipe: str | None, flags: Sequence[str], overrides: Mapping[str, Any] | None, mistakes: list[str]
) -> dict[str, Given]:
    given = _by_name(read_recipe(recipe), mistakes) if recipe is not None else {}
    overriding = _by_name(_flatten(overrides or {}), mistakes)
    # On the command line the last of a repeated flag wins: launch scripts end in "$@" to allow that.
    for layer in (overriding, _by_name(read_flags(flags, mistakes), mistakes, last_wins=True)):
        given = _not_displaced(given, layer) | layer
    return given


def _not_displaced(earlier: Mapping[str, T], later: Mapping[str, Given]) -> dict[str, T]:
    """A length in samples takes the place of an earlier layer's in steps or epochs, and the reverse."""
    displaced = {name for setting in later for name in _OTHER_LENGTHS.get(setting, ())}
    return {name: value for name, value in earlier.items() if name not in displaced}


def _flatten(settings: Mapping[str, Any]) -> Iterator[Given]:
    for key, value in settings.items():
        is_section = plain_name(str(key)) in RunConfig.sections() and isinstance(value, Mapping)
        for name, inner in value.items() if is_section else [(key, value)]:
            yield Given(str(name), inner, "overrides")


def _by_name(layer: Iterable[Given], mistakes: list[str], last_wins: bool = False) -> dict[str, Given]:
    named: dict[str, Given] = {}
    for setting in layer:
        try:
            _check_not_a_section(setting)
            name = full_name(setting.name)
        except ValueError as error:
            mistakes.append(_mistake(setting, str(error)))
            continue
        if name in named and named[name].value != setting.value and not last_wins:
            mistakes.append(_mistake(setting, f"is already given another value ({named[name].where})"))
        named[name] = replace(setting, name=name)
    return named


def _check_not_a_section(setting: Given) -> None:
    name, sections = plain_name(setting.name), RunConfig.sections()
    if setting.where and name in sections and name not in all_settings():
        raise ValueError(
            f"is a section; under it go settings such as {next(iter(sections[name].model_fields))}"
        )
    close = difflib.get_close_matches(name[:100], sections, n=1)
    if close and isinstance(setting.value, Mapping) and name not in all_settings():
        raise ValueError(f"unknown section; did you mean {close[0]}?")


def _mistake(setting: Given, problem: str) -> str:
    where = f"{setting.where}: " if setting.where else ""
    return f"{where}--{setting.name.lstrip('-')[:100]}: {problem}"


def _explain(foreign: list[Given], settings: Mapping[str, Any], blocking: bool) -> list[str]:
    """One line for each thing that happens instead, with the flags that it answers."""
    names: dict[str, list[str]] = {}
    for setting in foreign:
        row = foreign_row(setting.name)
        if row and row.blocks_training(setting.value, settings) == blocking:
            names.setdefault(row.instead, []).append(f"--{setting.name}")
    return [f"{', '.join(flags)}: {instead}" for instead, flags in names.items()]


def _validate(values: Mapping[str, Any], faults: dict[str, str]) -> tuple[RunConfig, list[str]]:
    """The config and its conflicts between settings. Wrong values are added to `faults`, by name.

    Pydantic skips the checks across fields once one field is wrong. So wrong values give way to their
    defaults, the checks are run, and those that name a wrong value are dropped: they cannot be judged.
    The config is only sound if there are no faults and no conflicts.
    """
    sections: dict[str, Any] = {}
    conflicts: list[str] = []
    for name, section in RunConfig.sections().items():
        own = {key: values[key] for key in section.model_fields if key in values and key not in faults}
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
    message = re.sub(r", unable to (parse|interpret) .*", "", message)
    return message.replace("a valid boolean", "true or false")
