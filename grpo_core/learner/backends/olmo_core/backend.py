"""Spreading a model over the ranks, and building its optimiser, with OLMo-core's train module."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from olmo_core.config import DType
from olmo_core.distributed.parallel import DataParallelType
from olmo_core.optim import AdamWConfig, OptimConfig
from olmo_core.train.train_module import (
    TransformerActivationCheckpointingConfig,
    TransformerActivationCheckpointingMode,
    TransformerContextParallelConfig,
    TransformerDataParallelConfig,
    TransformerDataParallelWrappingStrategy,
    TransformerTensorParallelConfig,
    TransformerTrainModule,
)
from olmo_core.train.train_module.transformer.common import parallelize_model
from torch._functorch import config as functorch_config

from grpo_core.config.algorithm import OptimizerConfig
from grpo_core.config.hardware import LearnerConfig
from grpo_core.learner.backends.interface import Policy, TrainBackend
from grpo_core.learner.backends.olmo_core.policy import OlmoPolicy
from grpo_core.learner.muon import ADAM, Muon, parameter_groups


class OlmoCoreBackend(TrainBackend):
    def build(self, dtype: torch.dtype = torch.float32, attention: str = "auto") -> Policy:
        return OlmoPolicy(self.hf, dtype, attention)

    def shard(
        self,
        policy: Policy,
        learners: LearnerConfig,
        options: OptimizerConfig,
        compute: torch.dtype,
        device: torch.device,
    ) -> torch.optim.Optimizer:
        dtype, is_muon = DType.from_pt(compute), options.optimizer_type == "muon"
        self._layout = layout_options(learners, dtype, device)
        optim = _MuonConfig(dtype=dtype.value) if is_muon else AdamWConfig(**ADAM, fused=True)
        # The two lengths are read only by OLMo-core's own loop and `init_weights`, and we use neither.
        module = TransformerTrainModule(
            policy, optim, rank_microbatch_size=1, max_sequence_length=1, **self._layout
        )
        self.mesh = module.world_mesh
        return module.optim

    def shard_reference(self, reference: Policy) -> None:
        parallelize_model(reference, world_mesh=self.mesh, **self._layout)


@dataclass
class _MuonConfig(OptimConfig):
    dtype: str = "bfloat16"

    @classmethod
    def optimizer(cls) -> type[Muon]:
        return Muon

    def build_groups(self, model: Policy, strict: bool = True) -> list[dict[str, Any]]:
        return parameter_groups(model)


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
