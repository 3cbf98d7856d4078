"""Muon (arXiv:2502.16982) for the blocks' matrices, and AdamW for every other parameter, on any layout.

torch.optim.Muon takes matrices only, and knows nothing of shards. OLMo-core's needs the `dion` package, and
refuses tensor parallelism.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import distribute_tensor
from torch.optim.adamw import adamw

from grpo_core.learner.backends.interface import Policy

ADAM: dict[str, Any] = {"betas": (0.9, 0.999), "eps": 1e-8}  # also of a run without Muon
MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


class Muon(torch.optim.Optimizer):
    """Its state is sharded like the parameters, so a checkpoint loads on any number of ranks."""

    def __init__(self, groups: list[dict[str, Any]], dtype: str) -> None:
        """`dtype` is that of the orthogonalisation."""
        super().__init__(groups, {"lr": 0.0, "weight_decay": 0.0})
        self._dtype = getattr(torch, dtype)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        matrices, *others = self.param_groups
        ranks = dist.get_world_size()
        for start in range(0, len(matrices["params"]), ranks):
            self._step_matrices(
                matrices["params"][start : start + ranks], matrices["lr"], matrices["weight_decay"]
            )
        for group in others:
            self._step_others(group["params"], group["lr"], group["weight_decay"])

    def _step_matrices(self, matrices: Sequence[Any], rate: float, decay: float) -> None:
        """Each rank orthogonalises one whole matrix, and sends it to the rest."""
        own = None
        for rank, matrix in enumerate(matrices):
            if not (state := self.state[matrix]):
                state["momentum"] = torch.zeros_like(matrix)
            momentum = state["momentum"].lerp_(matrix.grad, 1 - MOMENTUM)
            whole = matrix.grad.lerp(momentum, MOMENTUM).to(self._dtype).full_tensor()  # Nesterov's
            own = whole if rank == dist.get_rank() else own
        own = None if own is None else orthogonalise(own).contiguous()
        for rank, matrix in enumerate(matrices):
            if own is not None and rank == dist.get_rank():
                whole = own
            else:
                whole = torch.empty(matrix.shape, dtype=self._dtype, device=matrix.device)
            dist.broadcast(whole, rank)
            update = distribute_tensor(whole, matrix.device_mesh, matrix.placements, src_data_rank=None)
            # Scaled to the usual size of AdamW's updates, so that one learning rate serves both.
            matrix.mul_(1 - rate * decay).add_(update, alpha=-rate * 0.2 * max(matrix.shape[-2:]) ** 0.5)

    def _step_others(self, parameters: list[Any], rate: float, decay: float) -> None:
        for parameter in parameters:
            if not (state := self.state[parameter]):
                state["step"] = torch.zeros((), device=parameter.device)
                state["exp_avg"], state["exp_avg_sq"] = (
                    torch.zeros_like(parameter),
                    torch.zeros_like(parameter),
                )
        means, squares, steps = (
            [self.state[p][key] for p in parameters] for key in ("exp_avg", "exp_avg_sq", "step")
        )
        options: dict[str, Any] = {"beta1": ADAM["betas"][0], "beta2": ADAM["betas"][1], "eps": ADAM["eps"]}
        options |= {"lr": rate, "weight_decay": decay, "fused": True, "amsgrad": False, "maximize": False}
        adamw(parameters, [p.grad for p in parameters], means, squares, [], steps, **options)


def orthogonalise(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring the singular values near 1."""
    if matrix.ndim == 3:  # a stack of experts
        return torch.stack([orthogonalise(one) for one in matrix])
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    a, b, c = _NEWTON_SCHULZ
    x = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def parameter_groups(policy: Policy) -> list[dict[str, Any]]:
    """The blocks' matrices, and then any other parameters."""
    in_blocks = set(map(id, policy.matrices()))
    trained = policy.trained().values()
    groups = [p for p in trained if id(p) in in_blocks], [p for p in trained if id(p) not in in_blocks]
    return [{"params": group} for group in groups if group]
