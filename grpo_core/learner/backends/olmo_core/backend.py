"""Spreading a model over the ranks, as OLMo-core's train module does."""

import torch
import torch.distributed as dist
from olmo_core.config import DType
from olmo_core.distributed.parallel import DataParallelType, build_world_mesh
from olmo_core.train.train_module import (
    TransformerContextParallelConfig,
    TransformerDataParallelConfig,
    TransformerDataParallelWrappingStrategy,
    TransformerTensorParallelConfig,
)
from olmo_core.train.train_module.transformer.common import parallelize_model

from grpo_core.config.hardware import LearnerConfig
from grpo_core.learner.backends.interface import Policy, TrainBackend
from grpo_core.learner.backends.olmo_core.policy import OlmoPolicy


class OlmoCoreBackend(TrainBackend):
    mesh: dist.DeviceMesh | None = None

    def build(self, dtype: torch.dtype = torch.float32, attention: str = "auto") -> Policy:
        return OlmoPolicy(self.hf, dtype, attention)

    def shard(
        self, policy: Policy, learners: LearnerConfig, compute: torch.dtype, device: torch.device
    ) -> None:
        if dist.get_world_size() == 1:
            parallelize_model(policy, world_mesh=None, device=device)
            return
        replicas = dist.get_world_size() // learners.shard_degree
        data = TransformerDataParallelConfig(
            name=DataParallelType.hsdp if replicas > 1 else DataParallelType.fsdp,
            num_replicas=replicas if replicas > 1 else None,
            param_dtype=DType.from_pt(compute),
            # `blocks` leaves the head with the root, whose forward pass uses its weight directly.
            wrapping_strategy=TransformerDataParallelWrappingStrategy.blocks,
        )
        tensor_ranks, sequence_ranks = learners.tensor_parallel_size, learners.sequence_ranks
        tensor = TransformerTensorParallelConfig(tensor_ranks) if tensor_ranks > 1 else None
        sequence = TransformerContextParallelConfig.ulysses(sequence_ranks) if sequence_ranks > 1 else None
        if self.mesh is None:  # a process may have only one
            self.mesh = build_world_mesh(dp=data, tp=tensor, cp=sequence, device_type=device.type)
        parallelize_model(
            policy, world_mesh=self.mesh, device=device, dp_config=data, tp_config=tensor, cp_config=sequence
        )
