"""`grpo plan`: check the settings and show what a run would take, with no GPU or network."""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from grpo_core.common.redaction import in_strings
from grpo_core.config import RunConfig
from grpo_core.config.defaults import LEAST_STEPS
from grpo_core.config.loading import REQUIRED_TO_TRAIN, resolve
from grpo_core.config.lookups import missing_files
from grpo_core.config.naming import run_url
from grpo_core.config.reference import as_words
from grpo_core.models.shape import shape_at_hand
from grpo_core.planning.layouts import check_layout
from grpo_core.planning.needs import Cluster, Needs, as_placed, misfits, needs_of
from grpo_core.tracking.trackers import tracking_problems

log = logging.getLogger("grpo")


def show_plan(recipe: str | None, flags: Sequence[str], cluster: Cluster, as_json: bool) -> None:
    """The plan goes to stdout; notices and warnings are logged. Raises InputError for mistakes."""
    resolved = resolve(recipe, flags, required=REQUIRED_TO_TRAIN)
    config = resolved.check(allow_unsupported=True)
    config, shape = as_placed(config, cluster), shape_at_hand(config.model)
    gpus = cluster.nodes * cluster.gpus_per_node if cluster.nodes else None
    check_layout(
        config,
        shape,
        with_engines=config.objective.needs_engines,
        gpus=gpus,
    )
    # The run may start on another machine, so what this one lacks is only a warning.
    warnings = [*config.data.warnings(), *missing_files(config), *tracking_problems(config.tracking)]
    warnings += misfits(config, shape, cluster)
    for warning in warnings:
        log.warning(warning)
    needs, defaults = needs_of(config, shape, cluster), RunConfig().flat()
    plan = {
        "run_folder": run_url(config),
        "num_training_steps": _known_steps(config),
        **asdict(needs),
        "settings": {name: value for name, value in config.flat().items() if value != defaults[name]},
        "unsupported": resolved.unsupported,
        "notices": resolved.notices,
        "warnings": warnings,
    }
    plan = in_strings(plan)
    print(json.dumps(plan, indent=2) if as_json else _as_text(plan, config, needs, cluster))


def _known_steps(config: RunConfig) -> int | None:
    """None if the data decides."""
    options = config.supervised
    if (
        not config.objective.samples
        or options.num_train_epochs
        or not (config.run.total_episodes or options.max_train_steps)
    ):
        return None
    return min(config.sizes.steps, options.max_train_steps or config.sizes.steps)


def _as_text(plan: dict[str, Any], config: RunConfig, needs: Needs, cluster: Cluster) -> str:
    sampling = config.sampling
    if known := plan["num_training_steps"]:
        count = f"{known:,}"
    elif epochs := config.supervised.num_train_epochs:
        count = f"{epochs} pass(es) over the data"
    else:
        count = f"{LEAST_STEPS} or one pass over the data, whichever is longer"
    steps = (
        f"{count}, each of {sampling.num_unique_prompts_rollout} prompts "
        f"x {sampling.num_samples_per_prompt_rollout} samples"
        if config.objective.samples
        else f"as many as the data makes, each of {config.sizes.samples_per_step} examples"
    )
    learner = f", each using about {_size(needs.learner_gpu_bytes)}" if needs.learner_gpu_bytes else ""
    engine = f", each using at least {_size(needs.engine_gpu_bytes)}" if needs.engine_gpu_bytes else ""
    shared = ", shared with the learner" if config.engines.single_gpu_mode else ""
    checkpoint = f", and {_size(needs.checkpoint_bytes)} a checkpoint" if needs.checkpoint_bytes else ""
    unknown = "not on this machine, so its memory is not estimated"
    limits = [config.data.max_prompt_token_length, sampling.response_length]
    is_given = all(limits) if config.objective.samples else config.supervised.max_seq_length
    assumed = "" if is_given else ", assumed here: the run takes its limits from the model and the data"
    hardware = [
        f"Learner GPUs  {needs.learner_gpus}{learner}",
        f"Engine GPUs   {needs.engine_gpus}{shared}{engine}",
        f"Nodes         {needs.nodes}, if a node has {cluster.gpus_per_node} GPUs",
    ]
    lines = [
        f"Run folder    {plan['run_folder']}",
        f"Model         {f'{needs.parameters / 1e9:.2f}B parameters' if needs.parameters else unknown}",
        f"Steps         {steps}",
        *(["GPUs          none, with --device cpu"] if config.cluster.device == "cpu" else hardware),
        f"Longest       {config.sizes.max_sample_length:,} tokens in a sample{assumed}",
        f"Storage       up to {_size(needs.step_bytes)} a step{checkpoint}",
        "",
        "Settings that differ from the defaults:",
        *(f"  --{name} {as_words(value)}" for name, value in plan["settings"].items()),
    ]
    if plan["unsupported"]:
        lines += ["", "`grpo train` will refuse these flags:"]
        lines += [f"  {line}" for line in plan["unsupported"]]
    return "\n".join(lines)


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{max(count / 2**20, 0.01):,.2f} MiB"
