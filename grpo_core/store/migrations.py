"""Every difference between the formats of a run's folder.

Only run.json is migrated, as it is read. A step's file is never written again: it holds every setting in
full, and what a later format adds to it has a default. `run/format_1.py` takes up a migrated run.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from grpo_core.config import RunConfig
from grpo_core.config.data import DataConfig
from grpo_core.config.naming import learning_settings, usual_dataset_column
from grpo_core.config.objectives import OBJECTIVES

Record = dict[str, Any]

FORMAT_VERSION = 2

FORMAT_1_DEFAULTS: dict[str, Any] = {
    "total_episodes": 100_000,
    "max_prompt_token_length": 256,
    "llm_judge_max_context_length": 8192,
    "llm_judge_temperature": 1.0,
    "tool_parser_type": "legacy",
    "num_samples_per_prompt_rollout": 4,
    "response_length": 256,
    "beta": 0.05,
    "load_ref_policy": True,
    "max_seq_length": 2048,
    "examples_per_step": 32,
    "num_train_epochs": 1,
    "learning_rate": 2e-5,
}
"""Those that are now otherwise."""
_FORMAT_1_OF_OBJECTIVE: dict[str, dict[str, Any]] = {
    "dpo": {"beta": 5.0, "learning_rate": 5e-7},
    "distill": {"examples_per_step": 256},
}
# What the shipped recipes then spelt out and now leave unset: what nearly all did, and what some did.
_IN_ALL_RECIPES = {"beta": 0.0, "load_ref_policy": False}
_IN_SOME_RECIPES = {
    "num_samples_per_prompt_rollout": 8,
    "learning_rate": 1e-6,
    "llm_judge_temperature": 0.0,
    "tool_parser_type": "vllm_hermes",
}
_IN_GAME_RECIPES = ({"verification_reward": 1.0}, {"verification_reward": 1.1})

FOOTER_FIELDS: tuple[str, ...] = ("settings", "metrics", "cursor", "retired", "reward_hashes", "memories")
FOOTER_FIELDS += ("mixture", "mixture_size")
"""Those of format 1. A run's identity hashes no others, so a later field does not change it."""


def read_settings(stored: dict[str, Any]) -> RunConfig:
    """The one way from stored settings to today's, and so the place to follow one that is renamed.

    They are read by name, so a setting may move to another section.
    """
    settings = {name: value for part in stored.values() for name, value in part.items()}
    settings.pop("pilot_samples", None)  # early runs of format 2 hold it, and it changed only what was drawn
    config = RunConfig().with_settings(settings)
    if config.has_own_reward and "dataset_column_is" not in settings:  # it began before runs would ask
        return config.with_settings({"dataset_column_is": usual_dataset_column(config)})
    return config


def migrated(record: Record) -> Record:
    """In today's form. `format_version` stays that of the file, until the run is resumed."""
    for version in range(int(record["format_version"]), FORMAT_VERSION):
        record = _MIGRATIONS[version](record)
    return record


def _from_format_1(record: Record) -> Record:
    """Settings are spelt so that they mean what they meant."""
    settings = record["settings"]
    objective, data = settings.get("supervised", {}).get("objective", "grpo"), settings["data"]
    for name, default in FORMAT_1_DEFAULTS.items():
        section = settings.setdefault(section_name := RunConfig.section_of(name), {})
        had_no_effect = objective == "grpo" and name == "num_train_epochs"
        if name != "total_episodes" and (
            had_no_effect or not OBJECTIVES[objective].takes(section_name, name)
        ):
            section.pop(name, None)
        else:
            section.setdefault(name, default)
    for mixer in (data["dataset_mixer_list"], data["dataset_mixer_eval_list"]):
        mixer[1::2] = ["1row" if amount.strip() == "1" else amount for amount in mixer[1::2]]
    if DataConfig(chat_template_name=data["chat_template_name"]).names_no_template:
        data["chat_template_name"] = None  # an unknown name meant the tokenizer's own
    if not (data["dataset_mixer_list"] or record.get("origin") or "imported" in record):
        settings.setdefault("supervised", {})["objective"] = "eval"
    return record | {"began_in_format": 1}


_MIGRATIONS: dict[int, Callable[[Record], Record]] = {1: _from_format_1}


def left_to_default(config: RunConfig) -> list[str]:
    """Those of `FORMAT_1_DEFAULTS` that the user has not given."""
    given = config.chosen()
    return [name for name in FORMAT_1_DEFAULTS if given.get(name) is None]


def format_1_identities(config: RunConfig) -> Iterator[dict[str, Any]]:
    """What a default name hashed in format 1, for each command that gives these settings today."""
    unset = left_to_default(config)
    then = FORMAT_1_DEFAULTS | _FORMAT_1_OF_OBJECTIVE.get(config.objective.name, {})
    values = {name: then[name] if name in unset else config.flat()[name] for name in then}
    variants = [values]
    for count in range(len(_IN_SOME_RECIPES) + 1) if config.objective.samples else ():
        for some in itertools.combinations(_IN_SOME_RECIPES.items(), count):
            variants.append(values | {k: v for k, v in (_IN_ALL_RECIPES | dict(some)).items() if k in unset})
    others = {name: value for name, value in learning_settings(config).items() if name not in then}
    for variant in variants:
        changed = {name: value for name, value in variant.items() if value != FORMAT_1_DEFAULTS[name]}
        identity = others | changed | {"total_episodes": variant["total_episodes"]}
        yield identity
        if any(
            source.name in ("builtin:running_total", "builtin:wordle")
            for source in config.data.sources("train")
        ):
            yield from (extra | identity for extra in _IN_GAME_RECIPES)
