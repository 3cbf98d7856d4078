"""How a model is spread over the ranks, as OLMo-core's configs."""

from typing import Any

import torch
import torch.distributed as dist
from olmo_core.config import DType
from olmo_core.distributed.parallel import DataParallelType
from olmo_core.train.train_module import (
    TransformerActivationCheckpointingConfig,
    TransformerActivationCheckpointingMode,
    TransformerContextParallelConfig,
    TransformerDataParallelConfig,
    TransformerDataParallelWrappingStrategy,
    TransformerTensorParallelConfig,
)
from torch._functorch import config as functorch_config

from grpo_core.config.hardware import LearnerConfig


def layout_options(learners: LearnerConfig, compute: DType, device: torch.device) -> dict[str, Any]:
    """How OLMo-core is to compile and shard a model."""
    replicas = dist.get_world_size() // learners.shard_degree
    compiled = learners.compile_model and device.type == "cuda"
    sharding = TransformerDataParallelConfig(
        name=DataParallelType.hsdp if replicas > 1 else DataParallelType.fsdp,
        num_replicas=replicas if replicas > 1 else None,
        param_dtype=compute,
        # `blocks` leaves the head with the root, whose forward pass uses its weight directly.
        wrapping_strategy=TransformerDataParallelWrappingStrategy.blocks,
    )
    tensor, sequence = learners.tensor_parallel_size, learners.sequence_parallel_size
    return {
        "device": device,
        "compile_model": compiled,
        "ac_config": _recomputation(learners, compiled),
        "dp_config": sharding,
        "tp_config": TransformerTensorParallelConfig(tensor) if tensor > 1 else None,
        "cp_config": TransformerContextParallelConfig.ulysses(sequence) if sequence > 1 else None,
    }


def _recomputation(
    learners: LearnerConfig, compiled: bool
) -> TransformerActivationCheckpointingConfig | None:
    modes = TransformerActivationCheckpointingMode
    if compiled and learners.activation_memory_budget < 1:
        budget = learners.activation_memory_budget
        # Under tensor parallelism the graph holds process groups, which the partitioner of torch 2.13 refuses
        # to size. Like the budget, this setting holds only on the thread that makes it.
        if hasattr(functorch_config, "unsafe_treat_script_objects_as_zero_size"):
            functorch_config.unsafe_treat_script_objects_as_zero_size = True
        return TransformerActivationCheckpointingConfig(modes.budget, activation_memory_budget=budget)
    if learners.gradient_checkpointing_modules:
        patterns = [f"blocks.*.{name}" for name in learners.gradient_checkpointing_modules]
        return TransformerActivationCheckpointingConfig(modes.selected_modules, modules=patterns)
    return TransformerActivationCheckpointingConfig(modes.full) if learners.gradient_checkpointing else None
