"""Sequence parallelism (Ulysses, arXiv:2309.14509): each rank of a group holds one shard of a row.

For attention they trade, so that each has the whole row for some of the heads. S counts a row's tokens and
L a shard's; T counts the tokens in the loss, H heads, K a head's width and R ranks. OLMo-core's own
exchanges are not used, because torch refuses to compile them.
"""

import math
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single_autograd

from grpo_core.learner.packing import PackedRow


def split_heads(x_1LHK: Tensor, group: dist.ProcessGroup) -> Tensor:
    """The whole row, for this rank's share of the heads."""
    ranks, heads = group.size(), x_1LHK.shape[2]
    if heads % ranks:  # too few key heads to go round
        x_1LHK = x_1LHK.repeat_interleave(math.lcm(heads, ranks) // heads, dim=2)
    x_RLHK = x_1LHK[0].unflatten(1, (ranks, -1)).transpose(0, 1)
    return _exchange(x_RLHK, group).flatten(0, 1)[None]


def split_tokens(x_1SHK: Tensor, group: dist.ProcessGroup) -> Tensor:
    """This rank's shard again, with every head."""
    x_RLHK = _exchange(x_1SHK[0].unflatten(0, (group.size(), -1)), group)
    return x_RLHK.transpose(0, 1).flatten(1, 2)[None]


def _exchange(x_RLHK: Tensor, group: dist.ProcessGroup) -> Tensor:
    return all_to_all_single_autograd(x_RLHK.contiguous(), None, None, group)


@dataclass(frozen=True)
class SequenceShard:
    """This rank's part of a row, and of its targets."""

    row: PackedRow
    """Only what the embedding, the rotations and the head read is cut down."""
    own_T: Tensor
    group: dist.ProcessGroup

    @classmethod
    def of(cls, row: PackedRow, group: dist.ProcessGroup) -> "SequenceShard":
        length = len(row.tokens_S) // group.size()
        start = group.rank() * length
        own_T = (row.predictors_T >= start) & (row.predictors_T < start + length)
        part = replace(
            row,
            tokens_S=row.tokens_S[start : start + length],
            positions_S=row.positions_S[start : start + length],
            predictors_T=row.predictors_T[own_T] - start,
            targets_T=row.targets_T[own_T],
            teacher_tokens_TK=row.teacher_tokens_TK[own_T],
            teacher_probs_TK=row.teacher_probs_TK[own_T],
        )
        return cls(part, own_T, group)

    def joined(self, values: Tensor) -> Tensor:
        """A value for every target of the row, since a loss may need whole samples.

        Each rank then computes the same loss, and sends the gradient into its own shard only.
        """
        own_T = values.new_zeros(len(self.own_T)).masked_scatter(self.own_T, values)
        whole_T = own_T.detach().clone()
        dist.all_reduce(whole_T, group=self.group)
        return torch.where(self.own_T, own_T, whole_T)
