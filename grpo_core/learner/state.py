"""What training changes: the policy, its optimiser and the reference policy.

Several ranks shard the weights with FSDP, which keeps them in float32 and casts them for each pass. One rank
holds them as it computes with them, and leaves the float32 masters to the optimiser.
"""

import gc
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from grpo_core.common.cpu_kernels import choose_cpu_kernels
from grpo_core.config import RunConfig
from grpo_core.config.algorithm import OptimizerConfig
from grpo_core.learner.adamw import AdamW, AdamW8bit
from grpo_core.learner.backends.catalogue import backend_for
from grpo_core.learner.backends.interface import Policy
from grpo_core.learner.blocks import Blocks
from grpo_core.learner.conversion import follow_source, load_pretrained
from grpo_core.learner.four_bit import four_bit_layers
from grpo_core.learner.gradient_sums import sum_within_products
from grpo_core.learner.host_memory import Parking
from grpo_core.learner.lora import switched_off
from grpo_core.learner.muon import Muon
from grpo_core.learner.optimizer import Optimizer, Rule, masters_of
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
        self.compiles = _compiles(config, device)
        self._way, self._is_sharded = plan.way, dist.get_world_size() > 1
        self.backend = backend_for(source.hf_config(), config.learners)
        options = config.optimizer
        self.policy = self._build(moves=not options.use_peft, lora=options if options.use_peft else None)
        self.policy.keeps_logits = plan.rows.keeps_logits
        rules = _rules(self.policy, options, self.dtype)
        self.optimizer = Optimizer(self.policy.trained(), rules, plan.way.offloads_optimizer)
        if self.policy.has_known_blocks:
            sum_within_products(self.policy.blocks)
        load_pretrained(self.policy, source, config.run.seed, self.optimizer.masters)
        self.backend.check_loaded(self.policy)
        self.shares_prompts = config.learners.share_prompts and self.policy.can_share_prompts
        self.reference: Policy | None = None
        self._reference_masters: dict[str, Tensor] = {}
        if config.keeps_reference:
            self.load_reference()
        self._parking = Parking(self._unchanging() if plan.way.parks_weights else [], device)

    def _build(self, moves: bool, lora: OptimizerConfig | None = None) -> Policy:
        """With memory, but no values. Weights that never move need no float32 master."""
        learners = self.config.learners
        dtype = torch.float32 if moves and self._is_sharded else self.dtype
        policy = self.backend.build(dtype, learners.attention_backend)
        if lora:
            policy.add_lora(lora)
            follow_source(policy, self.source)
        if not self._is_sharded:
            for parameter in policy.trained().values():
                parameter.data = parameter.data.to(self.dtype)
        self.backend.shard(policy, learners, self.dtype, self.device)
        compile_forward = policy.compile_forward if self.compiles else None
        policy.block_runner = Blocks(list(policy.blocks.children()), learners, self.rows, compile_forward)
        return policy

    def load_reference(self) -> None:
        """A second copy of the starting model. Under LoRA the frozen weights are that already."""
        if self.reference is not None or self.policy.adapters:
            return
        moves = bool(self.config.loss.ref_policy_update_freq)
        self.reference = self._build(moves)
        if moves:  # small moves would be rounded away in bfloat16
            self._reference_masters = masters_of(self.reference.trained(), self._way.offloads_optimizer)
        load_pretrained(self.reference, self.source, masters=self._reference_masters)

    def release_reference(self) -> None:
        self.reference = None
        gc.collect()  # its blocks' hooks form cycles

    def _unchanging(self) -> list[Tensor]:
        if self.policy.adapters:
            return [*(p for p in self.policy.parameters() if not p.requires_grad), *self.policy.buffers()]
        return [] if self.reference is None or self._reference_masters else [*self.reference.parameters()]

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """Around any pass. If learner and engine take turns, it ends by freeing all that it can."""
        self._parking.fetch()
        yield
        if self._way.takes_turns:
            self._parking.park()
            torch.cuda.empty_cache()

    def reference_logprobs(self, row: PackedRow, temperature: float) -> Tensor:
        row = replace(row, routing_TLK=row.routing_TLK[:0])  # the engine's routing is not the reference's
        with switched_off(self.policy.adapters):
            return (self.policy if self.reference is None else self.reference)(row, temperature)[0]

    def reshard(self) -> None:
        self.policy.reshard()
        if self.reference is not None:
            self.reference.reshard()

    def begin_micro_batch(self, index: int, count: int) -> None:
        """Before each forward and backward pass, so that replicas exchange gradients only after the last."""
        if self._is_sharded:
            root, is_last = cast(FSDPModule, self.policy), index == count - 1
            root.set_is_last_backward(is_last)
            if dist.get_world_size() // self.config.learners.shard_degree > 1:
                root.set_requires_all_reduce(is_last)

    def apply_gradient(self, learning_rate: float, options: OptimizerConfig, loss: Tensor) -> float:
        """Returns the gradient's norm before clipping. Unless that is finite, the update is skipped."""
        norm = self.optimizer.clip(options.max_grad_norm)
        if not math.isfinite(loss.item()):
            norm = math.nan
        if math.isfinite(norm):
            self.optimizer.step(learning_rate, options.weight_decay)
        self.optimizer.zero_grad()
        return norm

    @torch.no_grad()
    def move_reference(self, alpha: float) -> None:
        assert self.reference is not None
        self.reshard()
        for name, parameter in self.reference.trained().items():
            master = self._reference_masters[name]
            moved = master.to(self.device).lerp(self.optimizer.masters[name].to(self.device), alpha)
            master.copy_(moved)
            parameter.copy_(moved)

    def matmul_flops(self, row_tokens: int, loss_tokens: int) -> float:
        """Of one forward and backward pass through the weights; attention scores are not counted."""

        def per_token(*parameters: Tensor) -> float:
            used = [p.numel() * (self.policy.expert_share if p.ndim == 3 else 1) for p in parameters]
            return sum((6.0 if p.requires_grad else 4.0) * n for p, n in zip(parameters, used, strict=True))

        blocks, head = per_token(*self.policy.blocks.parameters()), per_token(self.policy.head_weight())
        blocks += sum(4.0 * m.in_features * m.out_features for _, m in four_bit_layers(self.policy))
        return blocks * row_tokens + head * loss_tokens

    def save(self, url: str) -> None:
        save_shards(self._state_dict(), url)

    @torch.no_grad()
    def load(self, url: str) -> None:
        """From any number of ranks."""
        load_shards(self._state_dict(), url, patience=self.config.cluster.storage_timeout)
        _copy_masters(self.policy, self.optimizer.masters)
        if self.reference is not None and self._reference_masters:
            _copy_masters(self.reference, self._reference_masters)

    def _state_dict(self) -> dict[str, Any]:
        """All that training changes, and no copy of it: loading into these tensors fills the masters."""
        self.reshard()
        state = {
            "model": _with_masters(self.policy, self.optimizer.masters),
            "optim": self.optimizer.state_dict(),
        }
        if self.reference is not None and self._reference_masters:
            state["reference"] = _with_masters(self.reference, self._reference_masters)
        return state


def _compiles(config: RunConfig, device: torch.device) -> bool:
    return config.learners.compile_model and device.type == "cuda"


def _rules(policy: Policy, options: OptimizerConfig, dtype: torch.dtype) -> dict[str, Rule]:
    """For each trained parameter. AdamW takes those that the optimiser of that name cannot."""
    trained, plain = policy.trained(), AdamW()
    if options.optimizer_type == "muon":
        muon, matrices = Muon(dtype), set(map(id, policy.matrices()))
        return {name: muon if id(parameter) in matrices else plain for name, parameter in trained.items()}
    for_matrices = AdamW8bit() if options.optimizer_type == "adamw_8bit" else plain
    return {name: for_matrices if parameter.ndim > 1 else plain for name, parameter in trained.items()}


def _copy_masters(policy: Policy, masters: Mapping[str, Tensor]) -> None:
    for name, parameter in policy.trained().items():
        parameter.copy_(masters[name])


def _with_masters(policy: Policy, masters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The model's state, with a tied head under both its names. Of a frozen model, only the adapters."""
    master_of = {id(parameter): masters[name] for name, parameter in policy.trained().items()}
    tensors = policy.state_dict(keep_vars=True).items()
    kept = {name: t for name, t in tensors if id(t) in master_of or not policy.adapters}
    return {name: master_of.get(id(tensor), tensor).detach() for name, tensor in kept.items()}
