"""What training changes: the sharded policy, its optimiser and the reference policy."""

import gc
import math
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from olmo_core.config import DType
from olmo_core.optim import AdamWConfig
from olmo_core.train.train_module import TransformerTrainModule
from olmo_core.train.train_module.transformer.common import parallelize_model
from torch import Tensor
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from grpo_core.common.cpu_kernels import choose_cpu_kernels
from grpo_core.config import RunConfig
from grpo_core.config.algorithm import OptimizerConfig
from grpo_core.learner.conversion import load_pretrained
from grpo_core.learner.layout import layout_options
from grpo_core.learner.lone_rank import LoneRank
from grpo_core.learner.lora import switched_off
from grpo_core.learner.muon import MuonConfig
from grpo_core.learner.packing import PackedRow
from grpo_core.learner.policy import Policy
from grpo_core.learner.shards import load_shards, save_shards
from grpo_core.models.shape import ModelShape
from grpo_core.models.source import ModelSource
from grpo_core.planning.gpus import dtype_name
from grpo_core.planning.memory import plan_rows


class TrainState:
    """Needs the default process group. Every method is a collective."""

    def __init__(
        self, config: RunConfig, source: ModelSource, device: torch.device, shares_gpu: bool = False
    ) -> None:
        choose_cpu_kernels()
        self.config, self.device = config, device
        on_gpu = device.type == "cuda"
        compute = DType(dtype_name(config, on_gpu))
        self.dtype = compute.as_pt()
        hf, attention = source.hf_config(), config.learners.attention_backend
        layout = layout_options(config.learners, compute, device)
        adam: dict[str, Any] = {"betas": (0.9, 0.999), "eps": 1e-8}
        is_muon = config.optimizer.optimizer_type == "muon"
        frozen = config.optimizer.use_peft  # weights that never move need no float32 master
        gpu_bytes = _least_gpu_bytes(device) if on_gpu else None
        rows = plan_rows(ModelShape.of(hf.get_text_config()), config, gpu_bytes, shares_gpu)
        self.row_tokens = rows.tokens
        self._module = TransformerTrainModule(
            Policy(hf, compute if frozen else DType.float32, attention, config.optimizer),
            optim=MuonConfig(**adam, dtype=compute.value) if is_muon else AdamWConfig(**adam, fused=True),
            rank_microbatch_size=rows.tokens,
            max_sequence_length=rows.tokens,
            **layout,
        )
        self.policy: Policy = self._module.model
        self.policy.keeps_logits = rows.keeps_logits
        self.optimizer: torch.optim.Optimizer = self._module.optim
        load_pretrained(self.policy, source, config.run.seed)
        # Frozen weights need no cast, and would only be held twice.
        self._lone_rank = LoneRank(self.policy) if dist.get_world_size() == 1 and not frozen else None

        # A recurrent layer reads the row in order, so one response would see the one before.
        self.shares_prompts = config.learners.share_prompts and not self.policy.family.delta_net
        self.source, self._layout = source, layout
        self.reference: Policy | None = None
        if config.keeps_reference:
            self.load_reference()

    def load_reference(self) -> None:
        """A second copy of the starting model. Under LoRA the frozen weights are that already."""
        if self.reference is not None or self.policy.adapters:
            return
        config = self.config
        # Small moves would be rounded away in bfloat16; a reference that never moves loses nothing.
        dtype = DType.float32 if config.loss.ref_policy_update_freq else DType.from_pt(self.dtype)
        reference = Policy(self.source.hf_config(), dtype, config.learners.attention_backend)
        self.reference = parallelize_model(reference, world_mesh=self._module.world_mesh, **self._layout)
        load_pretrained(reference, self.source)

    def release_reference(self) -> None:
        self.reference = None
        gc.collect()  # FSDP's hooks form cycles

    def reference_logprobs(self, row: PackedRow, temperature: float) -> Tensor:
        with switched_off(self.policy.adapters):
            return (self.policy if self.reference is None else self.reference)(row, temperature)[0]

    def reshard(self) -> None:
        """After forward passes alone: it is the backward pass that would let go of gathered weights."""
        for unit in self.policy.fsdp_units():
            unit.reshard()

    def micro_batch(self, index: int, count: int) -> AbstractContextManager[None]:
        """Wraps a forward and backward pass, so that replicas exchange gradients only after the last."""
        if self._lone_rank:
            self._lone_rank.before_row(index, count)
        return self._module._train_microbatch_context(index, count)

    def apply_gradient(self, learning_rate: float, options: OptimizerConfig, loss: Tensor) -> float:
        """Returns the gradient's norm before clipping. Unless that is finite, the update is skipped."""
        norm = self._module._clip_grad_norm(options.max_grad_norm).item()
        if not math.isfinite(loss.item()):
            norm = math.nan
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

        def per_token(module: torch.nn.Module) -> float:
            return sum((6.0 if p.requires_grad else 4.0) * p.numel() for p in module.parameters())

        return per_token(self.policy.blocks) * row_tokens + per_token(self.policy.lm_head.w_out) * loss_tokens

    def save(self, url: str) -> None:
        state = self._adapter_state() if self.policy.adapters else self._module.state_dict_to_save()
        save_shards(state | self._reference_state(), url)

    def load(self, url: str) -> None:
        """From any number of ranks."""
        options, patience = self._module.state_dict_load_opts, self.config.cluster.storage_timeout
        if self.policy.adapters:
            load_shards(state := self._adapter_state(), url, patience=patience)
            set_optimizer_state_dict(self.policy, self.optimizer, state["optim"], options=options)
            return
        state = self._module._get_state_dict(options)
        load_shards(state | self._reference_state(), url, patience=patience)
        self._module.load_state_dict(state)

    def _adapter_state(self) -> dict[str, Any]:
        """All that changes under LoRA. Loading into these tensors fills the model's own."""
        options = self._module.state_dict_load_opts
        return {
            "model": {name: parameter.detach() for name, parameter in self.policy.trained().items()},
            "optim": get_optimizer_state_dict(self.policy, self.optimizer, options=options),
        }

    def _reference_state(self) -> dict[str, Any]:
        """A reference that never moves is the starting model, and needs no saving."""
        if self.reference is None or not self.config.loss.ref_policy_update_freq:
            return {}
        return {"reference": get_model_state_dict(self.reference)}


def _least_gpu_bytes(device: torch.device) -> int:
    """Over all ranks, since they must cut a step into the same rows."""
    size = torch.tensor(torch.cuda.get_device_properties(device).total_memory)
    dist.all_reduce(size, dist.ReduceOp.MIN)
    return int(size)
