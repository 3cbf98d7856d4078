"""Muon (arXiv:2502.16982), for matrices in any layout.

torch.optim.Muon knows nothing of shards. OLMo-core's needs `dion`, and refuses tensor parallelism.
"""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from grpo_core.learner.host_memory import zeros_like
from grpo_core.learner.optimizer import Slot
from grpo_core.learner.sharded_tensors import local, whole

MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


class Muon:
    counts_updates = False

    def __init__(self, dtype: torch.dtype) -> None:
        """`dtype` is that of the orthogonalisation."""
        self._dtype = dtype

    def first_moments(self, parameter: Tensor, on_host: bool) -> dict[str, Tensor]:
        return {"momentum": zeros_like(parameter, torch.float32, on_host)}

    def batches(self, slots: Sequence[Slot], most_values: float) -> Iterator[list[Slot]]:
        ranks = dist.get_world_size()
        return (list(slots[start : start + ranks]) for start in range(0, len(slots), ranks))

    def update(self, slots: Sequence[Slot], earlier_updates: int, rate: float, decay: float) -> None:
        """Each rank orthogonalises one whole matrix, and sends it to the rest."""
        own = None
        for rank, slot in enumerate(slots):
            momentum = local(slot.moments["momentum"]).lerp_(local(slot.gradient), 1 - MOMENTUM)
            local(slot.gradient).lerp_(momentum, MOMENTUM)  # Nesterov's
            direction = whole(slot.gradient.to(self._dtype))
            own = direction if rank == dist.get_rank() else own
        own = None if own is None else orthogonalise(own).contiguous()
        for rank, slot in enumerate(slots):
            matrix = slot.gradient
            if own is not None and rank == dist.get_rank():
                update = own
            else:
                update = torch.empty(matrix.shape, dtype=self._dtype, device=matrix.device)
            if isinstance(matrix, DTensor):
                dist.broadcast(update, rank)
                update = distribute_tensor(update, matrix.device_mesh, matrix.placements, src_data_rank=None)
            # Scaled to the usual size of AdamW's updates, so that one learning rate serves both.
            size = rate * 0.2 * max(matrix.shape[-2:]) ** 0.5
            local(slot.master).mul_(1 - rate * decay).add_(local(update), alpha=-size)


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
