"""A run that only evaluates."""

import itertools

from grpo_core.common.errors import InputError
from grpo_core.common.redaction import in_strings
from grpo_core.config import RunConfig
from grpo_core.config.naming import learning_identity, portable_paths, short_hash
from grpo_core.config.objectives import EVAL, GRPO
from grpo_core.learner.pretrained import resolve_model
from grpo_core.store.folder import RunFolder


def for_evaluation(config: RunConfig) -> RunConfig:
    """Drop the training prompts, or use them if there are no others, and give the run a name of its own."""
    if not config.objective.samples:
        raise InputError(
            f"`grpo eval` samples and scores, but the settings are for {config.objective.title}."
        )
    data = config.data
    if data.dataset_mixer_eval_list:
        sources, splits = data.dataset_mixer_eval_list, data.dataset_mixer_eval_list_splits
    elif data.dataset_mixer_list:
        sources, splits = data.dataset_mixer_list, data.dataset_mixer_list_splits
    else:
        raise InputError(
            "There is nothing to evaluate on. Give, say, --dataset_mixer_eval_list test.jsonl 1.0"
        )
    config = config.with_settings(
        {
            "objective": EVAL.name,
            "exp_name": config.run.exp_name or GRPO.name,
            "dataset_mixer_list": [],
            "dataset_mixer_eval_list": sources,
            "dataset_mixer_eval_list_splits": splits,
        }
    )
    if config.run.run_name:
        require_no_result(RunFolder.of(config))
        return config
    source = resolve_model(config.model)
    chosen = [
        source.revision or source.fingerprint(),  # a commit names its weights, with no download
        learning_identity(config),
        config.evaluation.model_dump(exclude_defaults=True),
        in_strings(portable_paths(sources)),
        splits,
    ]
    name = f"{config.exp_name}__eval__{config.run.seed}__{short_hash(chosen)}"
    # A repeat is run afresh, since the files of its prompts or rewards may have been edited.
    names = itertools.chain([name], (f"{name}__{number}" for number in itertools.count(2)))
    configs = (config.with_settings({"run_name": one}) for one in names)
    return next(one for one in configs if not RunFolder.of(one).evaluations.steps())


def require_no_result(folder: RunFolder) -> None:
    if folder.evaluations.steps():
        raise InputError(
            f"{folder.url} already holds an evaluation. Choose another --run_name, or give none."
        )
