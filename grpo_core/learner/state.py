"""What training changes: the sharded policy, its optimiser and the reference policy."""

import gc
import math
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from grpo_core.common.cpu_kernels import choose_cpu_kernels
from grpo_core.config import RunConfig
from grpo_core.config.algorithm import OptimizerConfig
from grpo_core.learner.backends.catalogue import backend_for
from grpo_core.learner.backends.interface import Policy
from grpo_core.learner.conversion import load_pretrained
from grpo_core.learner.lora import switched_off
from grpo_core.learner.packing import PackedRow
from grpo_core.learner.shards import load_shards, save_shards
from grpo_core.models.source import ModelSource
from grpo_core.planning.plan import Plan


class TrainState:
    """Needs the default process group. Every method is a collective."""

    def __init__(self, config: RunConfig, source: ModelSource, device: torch.device, plan: Plan) -> None:
        choose_cpu_kernels()
        self.config, self.source, self.device, self.rows = config, source, device, plan.rows
        self.dtype: torch.dtype = getattr(torch, plan.dtype)
        self.backend = backend_for(source.hf_config(), config.learners)
        learners, options = config.learners, config.optimizer
        frozen = options.use_peft  # weights that never move need no float32 master
        self.policy = self.backend.build(self.dtype if frozen else torch.float32, learners.attention_backend)
        if frozen:
            self.policy.add_lora(options)
        self.optimizer = self.backend.shard(self.policy, learners, options, self.dtype, device)
        self.policy.keeps_logits = plan.rows.keeps_logits
        load_pretrained(self.policy, source, config.run.seed)
        self.backend.check_loaded(self.policy)
        # Frozen weights need no cast, and would only be held twice.
        self._masters = _skip_fsdp_copies(self.policy) if dist.get_world_size() == 1 and not frozen else []
        self.shares_prompts = learners.share_prompts and self.policy.can_share_prompts
        self.reference: Policy | None = None
        if config.keeps_reference:
            self.load_reference()

    def load_reference(self) -> None:
        """A second copy of the starting model. Under LoRA the frozen weights are that already."""
        if self.reference is not None or self.policy.adapters:
            return
        # Small moves would be rounded away in bfloat16; a reference that never moves loses nothing.
        dtype = torch.float32 if self.config.loss.ref_policy_update_freq else self.dtype
        self.reference = self.backend.build(dtype, self.config.learners.attention_backend)
        self.backend.shard_reference(self.reference)
        load_pretrained(self.reference, self.source)

    def release_reference(self) -> None:
        self.reference = None
        gc.collect()  # FSDP's hooks form cycles

    def reference_logprobs(self, row: PackedRow, temperature: float) -> Tensor:
        row = replace(row, routing_TLK=row.routing_TLK[:0])  # the engine's routing is not the reference's
        with switched_off(self.policy.adapters):
            return (self.policy if self.reference is None else self.reference)(row, temperature)[0]

    def reshard(self) -> None:
        """After forward passes alone: it is the backward pass that would let go of gathered weights."""
        for unit in self.policy.fsdp_units():
            unit.reshard()

    def begin_micro_batch(self, index: int, count: int) -> None:
        """Before each forward and backward pass, so that replicas exchange gradients only after the last."""
        root, is_last = cast(FSDPModule, self.policy), index == count - 1
        if self._masters:
            if index == 0:  # before any activation, or gradients would break up the memory that those free
                for master in self._masters:
                    master.grad = torch.zeros_like(master)
            root.set_reshard_after_backward(is_last)
        root.set_is_last_backward(is_last)
        if dist.get_world_size() // self.config.learners.shard_degree > 1:
            root.set_requires_all_reduce(is_last)

    def apply_gradient(self, learning_rate: float, options: OptimizerConfig, loss: Tensor) -> float:
        """Returns the gradient's norm before clipping. Unless that is finite, the update is skipped."""
        parameters = list(self.policy.parameters())
        for parameter in parameters:
            if (
                parameter.requires_grad and parameter.grad is None
            ):  # unused, but a checkpoint needs its moments
                parameter.grad = torch.zeros_like(parameter)
        total = torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        total = total.full_tensor() if isinstance(total, DTensor) else total
        torch.nn.utils.clip_grads_with_norm_(parameters, options.max_grad_norm, total)
        norm = total.item()
        if not math.isfinite(loss.item()):
            norm = math.nan
        if math.isfinite(norm):
            for group in self.optimizer.param_groups:
                group.update(lr=learning_rate, weight_decay=options.weight_decay)
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    @torch.no_grad()
    def move_reference(self, alpha: float) -> None:
        assert self.reference is not None
        for reference, policy in zip(self.reference.parameters(), self.policy.parameters(), strict=True):
            reference.lerp_(policy, alpha)

    def matmul_flops(self, row_tokens: int, loss_tokens: int) -> float:
        """Of one forward and backward pass through the weights; attention scores are not counted."""

        def per_token(*parameters: Tensor) -> float:
            used = [p.numel() * (self.policy.expert_share if p.ndim == 3 else 1) for p in parameters]
            return sum((6.0 if p.requires_grad else 4.0) * n for p, n in zip(parameters, used, strict=True))

        blocks, head = per_token(*self.policy.blocks.parameters()), per_token(self.policy.head_weight())
        return blocks * row_tokens + head * loss_tokens

    def save(self, url: str) -> None:
        options = StateDictOptions(flatten_optimizer_state_dict=True, cpu_offload=not self.policy.adapters)
        save_shards(self._state_dict(options), url)

    def load(self, url: str) -> None:
        """From any number of ranks."""
        options = StateDictOptions(flatten_optimizer_state_dict=True)
        state = self._state_dict(options)
        load_shards(state, url, patience=self.config.cluster.storage_timeout)
        if not self.policy.adapters:
            set_model_state_dict(self.policy, state["model"], options=options)
        set_optimizer_state_dict(self.policy, self.optimizer, state["optim"], options=options)
        gc.collect()
        torch.cuda.empty_cache()

    def _state_dict(self, options: StateDictOptions) -> dict[str, Any]:
        """All that training changes. Loading into an adapter's or the reference's tensors fills its own."""
        state: dict[str, Any] = {}
        if self.policy.adapters:
            state["model"] = {name: parameter.detach() for name, parameter in self.policy.trained().items()}
        else:
            state["model"] = get_model_state_dict(self.policy, options=options)
        state["optim"] = get_optimizer_state_dict(self.policy, self.optimizer, options=options)
        if self.reference is not None and self.config.loss.ref_policy_update_freq:
            state["reference"] = get_model_state_dict(self.reference)
        return state


def _skip_fsdp_copies(policy: Policy) -> list[torch.nn.Parameter]:
    """For a learner of one rank. Returns the master weights.

    For each row FSDP would cast every weight again, and copy every gradient twice on its way to the master's.
    Now the weights are cast once an update, and each gradient is added where it belongs.
    """
    masters, units = list(policy.trained().values()), policy.fsdp_units()
    cast(FSDPModule, policy).set_reshard_after_forward(False)
    for unit in units:
        unit.unshard()
    for master, copy in zip(masters, policy.trained().values(), strict=True):
        copy.register_post_accumulate_grad_hook(partial(_add_to_master, master))
    for unit in units:
        unit.reshard()
    return masters


def _add_to_master(master: Any, copy: Tensor) -> None:
    master.grad.to_local().add_(copy.grad)
    copy.grad = None  # so FSDP finds nothing to reduce
