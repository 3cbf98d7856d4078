"""What a run was given as Python objects: pickled functions in `code/`, and rows in `data/`.

The settings name these files as they would any other. They are first written to a scratch folder, in the
layout of a run, and the run copies them when it begins.
"""

import re
from collections.abc import Iterable

from grpo_core.config import RunConfig
from grpo_core.config.naming import GIVEN
from grpo_core.store.storage import Storage

_CUSTOM = {"custom_loss", "custom_advantage"}
_SETTINGS = {
    "dataset_mixer_list",
    "dataset_mixer_eval_list",
    "reward_functions",
    "tools",
    "rollout",
} | _CUSTOM
_COPIED = re.compile(r"(?P<place>.+)/code/[0-9a-f]{16}/[^/]+")  # A run also copies these two from files.


def given_references(config: RunConfig) -> tuple[str, ...]:
    return tuple(word for words in _words(config).values() for word in words if GIVEN.fullmatch(word))


def with_given_in(run_url: str, config: RunConfig) -> RunConfig:
    """Points the settings at that run's own copies."""

    def moved(name: str, word: str) -> str:
        given = (_COPIED if name in _CUSTOM else GIVEN).fullmatch(word)
        return run_url + word.removeprefix(given["place"]) if given else word

    settings, changes = config.flat(), {}
    for name, words in _words(config).items():
        if (new := [moved(name, word) for word in words]) != words:
            changes[name] = new if isinstance(settings[name], list) else new[0]
    return config.with_settings(changes) if changes else config


def copy_given(references: Iterable[str], storage: Storage) -> None:
    """A pickle is replaced, as only the bytes that this user has just given are known to be theirs."""
    for given in filter(None, map(GIVEN.fullmatch, references)):
        source = Storage(given["place"])
        for name in source.files(given["folder"]) if source.url != storage.url else ():
            if name.startswith("code/") or not storage.exists(name):
                storage.copy(source, name)


def _words(config: RunConfig) -> dict[str, list[str]]:
    values = {name: value for name, value in config.flat().items() if name in _SETTINGS and value}
    return {name: value if isinstance(value, list) else [value] for name, value in values.items()}
