"""Checking a transformers model, spreading it over the ranks with FSDP2, and building its optimiser."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._dynamo import maybe_mark_dynamic
from torch._functorch import config as functorch_config
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig

from grpo_core.common.errors import InputError, RunError
from grpo_core.config.algorithm import OptimizerConfig
from grpo_core.config.hardware import LearnerConfig
from grpo_core.learner.attention import TILE
from grpo_core.learner.backends.interface import Policy, TrainBackend
from grpo_core.learner.backends.transformers.policy import Abilities, TransformersPolicy
from grpo_core.learner.backends.transformers.self_check import Verdict, probe_row, probe_samples, self_check
from grpo_core.learner.muon import ADAM, Muon, parameter_groups
from grpo_core.learner.updates import SHORTEST_ROW

# Mean nats a token. The tokens are random, and so their logprobs are far rougher than a sample's.
PACKING_TOLERANCE = {torch.float32: 0.02, torch.bfloat16: 0.5}
_PARTS = {"attention": "attention|mixer|deltanet", "feed_forward": "mlp|moe|feedforward"}  # by class name
_verdicts: dict[str, Verdict] = {}


def verdict_on(hf: PreTrainedConfig) -> Verdict:
    if (key := hf.to_json_string()) not in _verdicts:
        _verdicts[key] = self_check(hf)
    return _verdicts[key]


class TransformersBackend(TrainBackend):
    def build(self, dtype: torch.dtype = torch.float32, attention: str = "auto") -> Policy:
        return TransformersPolicy(self.hf, dtype, attention)

    def shard(
        self,
        policy: Policy,
        learners: LearnerConfig,
        options: OptimizerConfig,
        compute: torch.dtype,
        device: torch.device,
    ) -> torch.optim.Optimizer:
        verdicts = [verdict_on(self.hf) if dist.get_rank() == 0 else Verdict(None)]
        dist.broadcast_object_list(verdicts)  # the ranks must agree, even if their CPUs round differently
        if verdicts[0].abilities is None:
            raise InputError(f"The model cannot be trained: {verdicts[0].reason}.")
        self._abilities = verdicts[0].abilities
        self._learners, self._compute, self._device = learners, compute, device
        replicas = dist.get_world_size() // learners.shard_degree
        sides = {"replicate": replicas} if replicas > 1 else {}
        sides["shard"] = learners.shard_degree
        self._mesh = init_device_mesh(device.type, tuple(sides.values()), mesh_dim_names=tuple(sides))
        self.shard_reference(policy)
        if options.optimizer_type == "muon":
            return Muon(parameter_groups(policy), str(compute).removeprefix("torch."))
        return torch.optim.AdamW(policy.trained().values(), **ADAM, fused=True)

    def shard_reference(self, reference: Policy) -> None:
        assert isinstance(reference, TransformersPolicy)
        reference.adopt(self._abilities)
        # Casting the inputs would also round a row's advantages, and angles that a model keeps in float32.
        precision = MixedPrecisionPolicy(self._compute, torch.float32, cast_forward_inputs=False)
        # Only blocks that pack are known to hold no recurrent kernel, and to see rows of one shape.
        compiled = self._learners.compile_model and self._device.type == "cuda" and self._abilities.packs
        for block in reference.blocks:
            prepare_block(block, self._learners, compiled)
            fully_shard(block, mesh=self._mesh, mp_policy=precision)
        fully_shard(reference, mesh=self._mesh, mp_policy=precision)
        reference.allocate(self._device)

    @torch.no_grad()
    def check_loaded(self, policy: Policy) -> None:
        """The miniature ran on a CPU. This tries the real weights, with the kernels that will train them."""
        assert isinstance(policy, TransformersPolicy)
        if not self._abilities.packs:
            return
        samples = probe_samples(0)
        # On a GPU it is as long as later rows, so that one compiled graph serves them too.
        length = min(self._learners.pack_length or SHORTEST_ROW, SHORTEST_ROW) * (self._device.type == "cuda")
        row = probe_row(samples, self._abilities, max(length // TILE, 2) * TILE)
        packed_T, _ = policy(row.to(self._device), 1.0)
        policy.adopt(Abilities())
        with torch.compiler.set_stance("force_eager"):
            plain_T, _ = policy(probe_row(samples, Abilities()).to(self._device), 1.0)
        policy.adopt(self._abilities)
        for unit in policy.fsdp_units():
            unit.reshard()
        if not (gap := (packed_T - plain_T).abs().mean().item()) < PACKING_TOLERANCE[self._compute]:
            raise RunError(
                f"With the model's real weights, packed rows give logprobs {gap:.2g} a token away from those "
                "of its own attention. Try --attention_backend sdpa, --compile_model false or "
                "--model_dtype float32."
            )


def prepare_block(block: nn.Module, learners: LearnerConfig, compiled: bool) -> None:
    """Compiles it, and has it recomputed. No module is wrapped, so every weight keeps its name."""
    recomputed: list[Any] = []
    if compiled and learners.activation_memory_budget < 1:
        functorch_config.activation_memory_budget = learners.activation_memory_budget
    elif names := "|".join(_PARTS[part] for part in learners.gradient_checkpointing_modules):
        recomputed = [part for part in block.children() if re.search(names, type(part).__name__.lower())]
    elif learners.gradient_checkpointing:
        recomputed = [block]
    if compiled:
        block.forward = partial(_at_any_length, torch.compile(block.forward))
    for module in recomputed:
        module.forward = partial(checkpoint, module.forward, use_reentrant=False)


def _at_any_length(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Spares a first graph for one length. A block takes `hidden_1SD` first, then angles and positions."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    length = tensors[0].shape[-2]
    for tensor in tensors:
        if length in tensor.shape:
            maybe_mark_dynamic(tensor, tensor.shape.index(length))
    return forward(*args, **kwargs)
