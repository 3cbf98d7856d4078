"""A run's name. The same command gets the same one, and so resumes; a sweep gets distinct ones."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from importlib import resources
from typing import Any

from grpo_core.common.redaction import in_strings
from grpo_core.config.defaults import EDITION
from grpo_core.config.mixer import plain_path
from grpo_core.config.run_config import RunConfig

GIVEN = re.compile(
    r"(?P<place>.+)/(?P<folder>(code|data)/[0-9a-f]{16})/"
    r"(\w+-\d+\.pickle:[^/:]+|(train|eval)_dataset\.jsonl)"
)
"""A reference to a function or to rows that were given from Python. The folder is named by their hash."""

_SECTIONS_THAT_AFFECT_LEARNING = (
    "model",
    "data",
    "rewards",
    "tools",
    "sampling",
    "filters",
    "loss",
    "supervised",
    "optimizer",
)
# Someone who changes one of these after a crash means to resume the run, not to start another.
NOT_LEARNING = frozenset(
    {"dataset_mixer_eval_list", "dataset_mixer_eval_list_splits", "record_entropy", "trust_remote_code"}
    | {"num_reward_workers", "reward_function_timeout", "verifier_timeout"}
    | {"code_api_url", "allow_unsandboxed_code"}
    | {"llm_judge_timeout", "llm_judge_max_concurrency", "llm_judge_prices", "llm_judge_budget"}
    | {"max_error_share", "max_resample_factor", "pool_size", "tool_timeout", "tool_rate_limits"}
    | {"num_agent_workers", "endpoint_host"}
)
_PATHS = (
    "model_name_or_path",
    "dataset_mixer_list",
    "chat_template_name",
    "system_prompt_override_file",
    "reward_functions",
    "tools",
    "rollout",
    "custom_loss",
    "custom_advantage",
)


def run_url(config: RunConfig) -> str:
    return f"{config.run.output_dir.removesuffix('/')}/{run_name(config)}"


def run_name(config: RunConfig) -> str:
    return config.run.run_name or default_name(config, learning_identity(config))


def default_name(config: RunConfig, identity: Mapping[str, Any]) -> str:
    return f"{config.exp_name}__{config.run.seed}__{short_hash(identity)}"


def json_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def short_hash(value: Any) -> str:
    return json_hash(value)[:8]


def learning_identity(config: RunConfig) -> dict[str, Any]:
    """What a default name hashes. A link that was signed anew gives the same."""
    return {**in_strings(learning_settings(config)), "defaults": EDITION}


def learning_settings(config: RunConfig) -> dict[str, Any]:
    """The settings that affect learning, less defaults: one added by a later release renames no run."""
    sections = [getattr(config, section) for section in _SECTIONS_THAT_AFFECT_LEARNING]
    chosen = {k: v for s in sections for k, v in s.model_dump(mode="json", exclude_defaults=True).items()}
    chosen |= {k: v for k, v in config.objective_defaults().items() if k != "exp_name"}
    chosen = {k: portable_paths(v) if k in _PATHS else v for k, v in chosen.items() if k not in NOT_LEARNING}
    if chosen.get("dataset_column_is") == usual_dataset_column(config):  # which confirms, and changes nothing
        del chosen["dataset_column_is"]
    return {**chosen, "total_episodes": config.run.total_episodes}


def usual_dataset_column(config: RunConfig) -> str:
    """What an unset `dataset_column_is` means, if it is not refused. In memory, as in TRL, it is a label."""
    data = config.data
    given = (config.rewards.reward_functions, data.dataset_mixer_list or data.dataset_mixer_eval_list)
    is_in_memory = all(any(map(GIVEN.fullmatch, words)) for words in given)
    return "label" if is_in_memory and not (config.tools.rollout or data.verifier) else "verifier"


def portable_paths(value: str | list[str]) -> str | list[str]:
    """The same however a path is spelt, and wherever the shipped recipes are installed."""
    return [_portable(word) for word in value] if isinstance(value, list) else _portable(value)


def _portable(word: str) -> str:
    if given := GIVEN.fullmatch(word):
        return word.removeprefix(given["place"])
    path, shipped = plain_path(word), os.path.abspath(str(resources.files("grpo_recipes"))) + os.sep
    return f"grpo_recipes:{path.removeprefix(shipped)}" if path.startswith(shipped) else path
