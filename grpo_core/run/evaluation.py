"""A run that only evaluates."""

import hashlib
import json

from grpo_core.config import RunConfig
from grpo_core.config.paths import portable_paths
from grpo_core.errors import InputError


def for_evaluation(config: RunConfig) -> RunConfig:
    """Drop the training prompts, or use them if there are no others, and give the run a name of its own."""
    if not config.is_grpo:
        raise InputError(f"`grpo eval` samples and scores, but the settings are for {config.objective}.")
    data = config.data
    if data.dataset_mixer_eval_list:
        sources, splits = data.dataset_mixer_eval_list, data.dataset_mixer_eval_list_splits
    elif data.dataset_mixer_list:
        sources, splits = data.dataset_mixer_list, data.dataset_mixer_list_splits
    else:
        raise InputError(
            "There is nothing to evaluate on. Give, say, --dataset_mixer_eval_list test.jsonl 1.0"
        )
    config = config.with_leaves(
        {
            "dataset_mixer_list": [],
            "dataset_mixer_eval_list": sources,
            "dataset_mixer_eval_list_splits": splits,
        }
    )
    if config.run.run_name:
        return config
    chosen = [
        config.learning_settings(),
        config.evaluation.model_dump(exclude_defaults=True),
        portable_paths(sources),
        splits,
    ]
    digest = hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:8]
    return config.with_leaves({"run_name": f"{config.run.exp_name}__eval__{config.run.seed}__{digest}"})
