"""Checking a transformers model, and spreading it over the ranks with FSDP2."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import PreTrainedConfig

from grpo_core.common.errors import InputError, RunError
from grpo_core.config.hardware import LearnerConfig
from grpo_core.learner.attention import TILE
from grpo_core.learner.backends.interface import Policy, TrainBackend
from grpo_core.learner.backends.transformers.policy import Abilities, TransformersPolicy
from grpo_core.learner.backends.transformers.self_check import Verdict, probe_row, probe_samples, self_check
from grpo_core.learner.rows import SHORTEST_ROW

# Mean nats a token. The tokens are random, and so their logprobs are far rougher than a sample's.
PACKING_TOLERANCE = {torch.float32: 0.02, torch.bfloat16: 0.5}
_verdicts: dict[str, Verdict] = {}


def verdict_on(hf: PreTrainedConfig) -> Verdict:
    if (key := hf.to_json_string()) not in _verdicts:
        _verdicts[key] = self_check(hf)
    return _verdicts[key]


class TransformersBackend(TrainBackend):
    def build(self, dtype: torch.dtype = torch.float32, attention: str = "auto") -> Policy:
        return TransformersPolicy(self.hf, dtype, attention)

    def shard(
        self, policy: Policy, learners: LearnerConfig, compute: torch.dtype, device: torch.device
    ) -> None:
        assert isinstance(policy, TransformersPolicy)
        verdicts = [verdict_on(self.hf) if dist.get_rank() == 0 else Verdict(None)]
        if dist.get_world_size() > 1:  # the ranks must agree, even if their CPUs round differently
            dist.broadcast_object_list(verdicts)
        if verdicts[0].abilities is None:
            raise InputError(f"The model cannot be trained: {verdicts[0].reason}.")
        self._abilities = verdicts[0].abilities
        self._learners, self._compute, self._device = learners, compute, device
        policy.adopt(self._abilities)
        if dist.get_world_size() > 1:
            replicas = dist.get_world_size() // learners.shard_degree
            sides = ({"replicate": replicas} if replicas > 1 else {}) | {"shard": learners.shard_degree}
            mesh = init_device_mesh(device.type, tuple(sides.values()), mesh_dim_names=tuple(sides))
            # Casting the inputs would also round a row's advantages, and angles that are kept in float32.
            precision = MixedPrecisionPolicy(compute, torch.float32, cast_forward_inputs=False)
            for unit in (*policy.blocks, policy):
                fully_shard(unit, mesh=mesh, mp_policy=precision)
        policy.allocate(device)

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
        policy.reshard()
        if not (gap := (packed_T - plain_T).abs().mean().item()) < PACKING_TOLERANCE[self._compute]:
            raise RunError(
                f"With the model's real weights, packed rows give logprobs {gap:.2g} a token away from those "
                "of its own attention. Try --attention_backend sdpa, --compile_model false or "
                "--model_dtype float32."
            )
