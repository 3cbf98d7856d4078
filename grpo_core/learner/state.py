"""What training changes: the sharded policy, its optimiser and the reference policy."""

import math
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from olmo_core.config import DType
from olmo_core.distributed.parallel import DataParallelType
from olmo_core.optim import AdamWConfig
from olmo_core.train.train_module import (
    TransformerActivationCheckpointingConfig,
    TransformerActivationCheckpointingMode,
    TransformerDataParallelConfig,
    TransformerDataParallelWrappingStrategy,
    TransformerTrainModule,
)
from olmo_core.train.train_module.transformer.common import parallelize_model
from torch.distributed.checkpoint.state_dict import get_model_state_dict

from grpo_core.config import RunConfig
from grpo_core.config.algorithm import OptimizerConfig
from grpo_core.learner.conversion import load_pretrained
from grpo_core.learner.policy import Policy
from grpo_core.learner.shards import load_shards, save_shards
from grpo_core.models.source import ModelSource


class TrainState:
    """Needs the default process group. Every method is a collective."""

    def __init__(self, config: RunConfig, source: ModelSource, device: torch.device) -> None:
        self.config, self.device = config, device
        on_gpu = device.type == "cuda"
        compute = DType(config.dtype_name(on_gpu))
        self.dtype = compute.as_pt()
        layout = _layout(config, compute, device)
        tokens = config.micro_batch_tokens(on_gpu)
        self._module = TransformerTrainModule(
            Policy(source.hf_config()),
            optim=AdamWConfig(betas=(0.9, 0.999), eps=1e-8, fused=True),
            rank_microbatch_size=tokens,
            max_sequence_length=tokens,
            **layout,
        )
        self.policy: Policy = self._module.model
        self.optimizer: torch.optim.Optimizer = self._module.optim
        load_pretrained(self.policy, source)
        if dist.get_world_size() == 1:
            self.policy.set_reshard_after_forward(False)  # a lone rank would cast every weight twice

        self.reference: Policy | None = None
        if config.loss.load_ref_policy:
            # Small moves would be rounded away in bfloat16; a reference that never moves loses nothing.
            reference = Policy(
                source.hf_config(), DType.float32 if config.loss.ref_policy_update_freq else compute
            )
            self.reference = parallelize_model(reference, world_mesh=self._module.world_mesh, **layout)
            load_pretrained(reference, source)

    def micro_batch(self, index: int, count: int) -> AbstractContextManager[None]:
        """Wraps a forward and backward pass, so that replicas exchange gradients only after the last."""
        return self._module._train_microbatch_context(index, count)

    def apply_gradient(self, learning_rate: float, options: OptimizerConfig) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, the update is skipped."""
        norm = self._module._clip_grad_norm(options.max_grad_norm).item()
        if math.isfinite(norm):
            for group in self.optimizer.param_groups:
                group.update(lr=learning_rate, weight_decay=options.weight_decay)
            self._module.optim_step()
        self._module.zero_grads()
        return norm

    @torch.no_grad()
    def move_reference(self, alpha: float) -> None:
        assert self.reference is not None
        for reference, policy in zip(self.reference.parameters(), self.policy.parameters(), strict=True):
            reference.lerp_(policy, alpha)

    def matmul_flops(self, row_tokens: int, loss_tokens: int) -> float:
        """Of one forward and backward pass through the weights; attention scores are not counted."""
        in_blocks = sum(parameter.numel() for parameter in self.policy.blocks.parameters())
        return 6.0 * (in_blocks * row_tokens + self.policy.lm_head.w_out.weight.numel() * loss_tokens)

    def save(self, url: str) -> None:
        save_shards(self._module.state_dict_to_save() | self._reference_state(), url)

    def load(self, url: str) -> None:
        """From any number of ranks."""
        state = self._module._get_state_dict(self._module.state_dict_load_opts)
        load_shards(state | self._reference_state(), url)
        self._module.load_state_dict(state)

    def _reference_state(self) -> dict[str, Any]:
        """A reference that never moves is the starting model, and needs no saving."""
        if self.reference is None or not self.config.loss.ref_policy_update_freq:
            return {}
        return {"reference": get_model_state_dict(self.reference)}


def _layout(config: RunConfig, compute: DType, device: torch.device) -> dict[str, Any]:
    """How OLMo-core is to compile and shard a model."""
    learners = config.learners
    replicas = dist.get_world_size() // learners.shard_degree
    compiled = learners.compile_model and device.type == "cuda"
    recompute = None
    if compiled and learners.activation_memory_budget < 1:
        recompute = TransformerActivationCheckpointingConfig(
            mode=TransformerActivationCheckpointingMode.budget,
            activation_memory_budget=learners.activation_memory_budget,
        )
    sharding = TransformerDataParallelConfig(
        name=DataParallelType.hsdp if replicas > 1 else DataParallelType.fsdp,
        num_replicas=replicas if replicas > 1 else None,
        param_dtype=compute,
        # `blocks` leaves the head with the root, whose forward pass uses its weight directly.
        wrapping_strategy=TransformerDataParallelWrappingStrategy.blocks,
    )
    return {"device": device, "compile_model": compiled, "ac_config": recompute, "dp_config": sharding}
