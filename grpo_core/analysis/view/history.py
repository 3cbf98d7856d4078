"""What a run was trained with, and the steps at which that changed."""

from collections.abc import Mapping
from typing import Any

from grpo_core.common.redaction import in_strings
from grpo_core.config import RunConfig
from grpo_core.config.reference import as_words
from grpo_core.config.settings import all_settings
from grpo_core.store.record import RunRecord

Setup = dict[str, str]
"""Each setting as it is typed, and the hashes of the reward functions."""

_REWARD_CODE = "code of the rewards"
_PLACE = ("output_dir", "run_name")  # a branch keeps steps that were stored under another name
_HASH_CHARS = 12


def setup_of(config: RunConfig, reward_hashes: Mapping[str, str]) -> Setup:
    # An older run may have stored a link's credentials.
    settings = in_strings(config.flat() | config.objective_defaults())
    words = {name: as_words(value) for name, value in settings.items() if name not in _PLACE}
    return words | {_REWARD_CODE: _hashes(reward_hashes)}


def history_of(setups: Mapping[int, Setup], record: RunRecord) -> dict[str, dict[str, Any]]:
    """By name: its `values`, each with the step from which it held, and whether it is the default throughout.

    A name does not show that a file was edited, so the hashes of the data, model and code are here too.
    """
    setups = setups or {0: setup_of(record.config, record.reward_hashes)}
    values: dict[str, list[tuple[int, str]]] = {}
    for step, setup in setups.items():
        for name, value in setup.items():
            if name not in values or values[name][-1][1] != value:
                values.setdefault(name, []).append((step, value))
    contents = {
        "code of the tools": _hashes(record.tool_hashes),
        "content of the training data": (record.data_fingerprint or "none")[:_HASH_CHARS],
        "content of the held-out data": (record.eval_fingerprint or "none")[:_HASH_CHARS],
        "weights of the starting model": (record.model_fingerprint or "none")[:_HASH_CHARS],
        "git commit": str(record.git_commit or "none")[:_HASH_CHARS],
        **{f"version of {package}": version for package, version in record.versions.items()},
    }
    values |= {name: [(0, value)] for name, value in contents.items()}
    defaults = setup_of(RunConfig().with_settings({"objective": record.config.objective.name}), {})
    return {
        name: {"values": held, "is_default": all(value == defaults.get(name, "none") for _, value in held)}
        for name, held in values.items()
    }


def reward_changes(history: Mapping[str, dict[str, Any]]) -> list[int]:
    """The steps that were scored under other settings or code than the one before."""
    names = {name for name, setting in all_settings().items() if setting.section == "rewards"}
    names = (names - {"num_reward_workers", "reward_functions"} | {_REWARD_CODE}) & set(history)
    return sorted({step for name in names for step, _ in history[name]["values"][1:]})


def _hashes(by_name: Mapping[str, str]) -> str:
    """Without the names, which are paths, so that moving a file is no change."""
    return " ".join(digest[:_HASH_CHARS] for digest in by_name.values()) or "none"
