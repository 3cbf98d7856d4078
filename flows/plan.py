"""`grpo plan`: check the settings and show what a run would take, with no GPU or network."""

import json
import logging
import math
from collections.abc import Sequence
from typing import Any

from grpo_core.config import RunConfig
from grpo_core.config.loading import REQUIRED_TO_TRAIN, resolve
from grpo_core.config.lookups import missing_files
from grpo_core.config.reference import as_words
from grpo_core.tracking.trackers import tracking_problems

GPUS_PER_NODE = 8

log = logging.getLogger("grpo")


def run(recipe: str | None, flags: Sequence[str], as_json: bool) -> None:
    """The plan goes to stdout; notices and warnings are logged. Raises InputError for mistakes."""
    resolved = resolve(recipe, flags, required=REQUIRED_TO_TRAIN)
    config = resolved.check(allow_unsupported=True)
    # The run may start on another machine, so what this one lacks is only a warning.
    warnings = [*config.data.warnings(), *missing_files(config), *tracking_problems(config)]
    for warning in warnings:
        log.warning(warning)
    defaults = RunConfig().leaves()
    plan = {
        "run_folder": config.run_url,
        "num_training_steps": config.num_training_steps,
        "learner_gpus": config.learners.world_size,
        "engine_gpus": config.engines.vllm_num_engines * config.engines.vllm_tensor_parallel_size,
        "nodes": count_nodes(config),
        "settings": {name: value for name, value in config.leaves().items() if value != defaults[name]},
        "unsupported": resolved.unsupported,
        "notices": resolved.notices,
        "warnings": warnings,
    }
    print(json.dumps(plan, indent=2) if as_json else _as_text(plan, config))


def count_nodes(config: RunConfig) -> int:
    """Each entry of `num_learners_per_node` has a node. Engines fill what is left, and never span nodes."""
    learners, width = config.learners.num_learners_per_node, config.engines.vllm_tensor_parallel_size
    nodes = sum(math.ceil(ranks / GPUS_PER_NODE) for ranks in learners)
    if config.engines.single_gpu_mode:
        return nodes
    beside_learners = sum(-ranks % GPUS_PER_NODE // width for ranks in learners)
    remaining = max(0, config.engines.vllm_num_engines - beside_learners)
    if width > GPUS_PER_NODE:
        return nodes + remaining * math.ceil(width / GPUS_PER_NODE)
    return nodes + math.ceil(remaining / (GPUS_PER_NODE // width))


def _as_text(plan: dict[str, Any], config: RunConfig) -> str:
    prompts = config.sampling.num_unique_prompts_rollout
    shared = ", shared with the learner" if config.engines.single_gpu_mode else ""
    lines = [
        f"Run folder    {plan['run_folder']}",
        f"Steps         {plan['num_training_steps']:,}, each of {prompts} prompts "
        f"x {config.sampling.num_samples_per_prompt_rollout} samples",
        f"Learner GPUs  {plan['learner_gpus']}",
        f"Engine GPUs   {plan['engine_gpus']}{shared}",
        f"Nodes         {plan['nodes']}, of {GPUS_PER_NODE} GPUs",
        "",
        "Settings that differ from the defaults:",
        *(f"  --{name} {as_words(value)}" for name, value in plan["settings"].items()),
    ]
    if plan["unsupported"]:
        lines += ["", "`grpo train` will refuse these flags:"]
        lines += [f"  {line}" for line in plan["unsupported"]]
    return "\n".join(lines)
