"""What would make a run fit. Nothing is advised until a plan with it has been seen to fit."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from pydantic import ValidationError

from grpo_core.common.errors import InputError
from grpo_core.config import RunConfig
from grpo_core.config.reference import as_words
from grpo_core.models.at_hand import as_the_model_demands
from grpo_core.models.shape import ModelShape
from grpo_core.planning.hardware import AMPERE, GIB
from grpo_core.planning.splits import Cluster, Split, any_fitting, choose_split

Settings = dict[str, Any]

SHORTEST = 256  # tokens; no limit on a length is advised below this
# Each may keep a run from a way that fits, and none changes what it learns.
_LIMITING = [
    *("num_learners_per_node", "fsdp_shard_degree", "fsdp_num_replicas", "tensor_parallel_size"),
    *("sequence_parallel_size", "pack_length", "per_device_train_batch_size", "gradient_checkpointing"),
    *("offload_activations", "offload_optimizer", "vllm_num_engines", "vllm_tensor_parallel_size"),
    *("vllm_gpu_memory_utilization", "vllm_enable_sleep_mode", "share_gpus", "single_gpu_mode"),
    *("engine", "weight_transport", "learner_backend", "compile_model"),
]
_LORA: Settings = {"use_peft": True}
_ONE_EXPORT: Settings = {"save_freq": -1}
_FEWEST_CHECKPOINTS = _ONE_EXPORT | {"keep_last_n_checkpoints": 1, "keep_best_checkpoint": False}
_NO_CHECKPOINTS = _ONE_EXPORT | {"checkpoint_state_freq": -1}


@dataclass(frozen=True)
class FreeDisk:
    size: float
    """In bytes."""
    needed_by: Callable[[RunConfig], int]


def with_advice(misfit: str, advice: Sequence[str]) -> str:
    return "\n  ".join([f"{misfit} It would fit with any one of:", *advice]) if advice else misfit


def remedies(
    config: RunConfig,
    shape: ModelShape | None,
    cluster: Cluster,
    with_engines: bool,
    disk: FreeDisk | None = None,
) -> list[str]:
    """For a run that does not fit `cluster`: flags, and then hardware. Each also makes it fit `disk`."""
    settings, usual = config.flat(), RunConfig().flat()
    limits = {name: usual[name] for name in _LIMITING if settings[name] != usual[name]}

    def fitting(changes: Settings, on: Cluster) -> Split | None:
        try:
            return any_fitting(as_the_model_demands(config.with_settings(changes)), shape, on, with_engines)
        except (ValidationError, InputError):
            return None

    def completed(changes: Settings, on: Cluster = cluster) -> Settings | None:
        """With as few of the user's own limits lifted as will do. None if lifting them all would not."""
        if not fitting(changes := changes | limits, on):
            return None
        for name in limits:
            if fitting(fewer := {other: changes[other] for other in changes if other != name}, on):
                changes = fewer
        return changes

    def advised(changes: Settings, *hardware: str) -> str:
        if disk:
            savings = (changes | saving for saving in [{}, _FEWEST_CHECKPOINTS, _NO_CHECKPOINTS])
            if (fewer := next((one for one in savings if _fits(disk, config, one)), None)) is not None:
                changes = fewer
            else:
                needed = disk.needed_by(as_the_model_demands(config.with_settings(changes)))
                hardware += (f"{math.ceil(needed / GIB)} GiB of free disk",)
        return ", with ".join(filter(None, [" and ".join(hardware), _as_flags(changes, config)]))

    if lifted := completed({}):
        return [advised(lifted)]
    lighter = _lighter(config, shape, cluster)
    options = list(filter(None, map(completed, lighter)))
    for base in [{}] if options else [{}, *lighter[-1:]]:
        options += islice(filter(None, (completed(base | lengths) for lengths in _shorter(config))), 1)
    found = [advised(changes) for changes in options]

    if cluster.host_bytes and (split := fitting({}, replace(cluster, host_bytes=None))) and split.plan:
        found.append(advised({}, f"{math.ceil(split.plan.host_bytes / GIB)} GiB of free host memory"))
    larger = replace(cluster, nodes=None, gpus_per_node=max(cluster.gpus_per_node, 8), is_own=False)
    if (lifted := completed({}, larger)) is not None:
        gpus = choose_split(config.with_settings(lifted), shape, larger, with_engines).layout.gpus
        nodes = f", {larger.gpus_per_node} to a node" * (gpus > larger.gpus_per_node)
        found.append(advised(lifted, f"{gpus} such GPUs{nodes}"))
    return found


def disk_remedies(config: RunConfig, disk: FreeDisk) -> list[str]:
    """For a run that lacks nothing but disk."""
    options = [_FEWEST_CHECKPOINTS, *[_ONE_EXPORT | _LORA] * (not config.loss.ref_policy_update_freq)]
    return [_as_flags(one, config) for one in [*options, _NO_CHECKPOINTS] if _fits(disk, config, one)]


def _fits(disk: FreeDisk, config: RunConfig, changes: Settings) -> bool:
    try:
        return disk.needed_by(as_the_model_demands(config.with_settings(changes))) <= disk.size
    except (ValidationError, InputError):
        return False


def _lighter(config: RunConfig, shape: ModelShape | None, cluster: Cluster) -> list[Settings]:
    """Changes to what is trained or how it is kept, with the one that saves most last."""
    can_quantise = shape and shape.takes_four_bits and cluster.gpu.capability >= AMPERE
    four_bits = [{"load_in_4bit": True}] if can_quantise and not config.model.load_in_4bit else []
    if config.optimizer.use_peft or not config.objective.trains:
        return four_bits
    return [{"optimizer_type": "adamw_8bit"}, _LORA, *(_LORA | changes for changes in four_bits)]


def _shorter(config: RunConfig) -> Iterator[Settings]:
    """The longest limit is halved each time."""
    sizes = config.sizes
    lengths = {"max_seq_length": sizes.seq_length}
    if config.objective.samples:
        lengths = {"response_length": sizes.response_length, "max_prompt_token_length": sizes.prompt_length}
        if config.evaluation.eval_response_length:
            lengths["eval_response_length"] = sizes.eval_response_length
    changed: Settings = {}
    while lengths[longest := max(lengths, key=lambda name: lengths[name])] >= 2 * SHORTEST:
        lengths[longest] = changed[longest] = lengths[longest] // 2
        yield dict(changed)


def _as_flags(changes: Settings, config: RunConfig) -> str:
    settings = config.flat()
    return " ".join(
        f"--{name}" if value is True else f"--{name} {as_words(value)}"
        for name, value in changes.items()
        if value != settings[name]
    )
