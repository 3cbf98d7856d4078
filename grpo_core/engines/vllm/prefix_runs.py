"""Finding the neighbours in a decode batch that begin with the same blocks of the KV cache.

All shapes are fixed and nothing is read back from the device, so the result can feed a CUDA graph.
B counts requests and W is the width of a block table.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_RUN = 32  # requests; the attention kernel needs a fixed bound


class PrefixRuns(NamedTuple):
    """The first three describe B runs, of which the last are empty. The other two describe B requests."""

    query_starts: Tensor
    """Where each run's queries begin, and then where the last ends: B + 1 entries."""
    prefix_lengths_B: Tensor
    prefix_table_BW: Tensor
    suffix_lengths_B: Tensor
    suffix_table_BW: Tensor


def find_prefix_runs(
    table_BW: Tensor, lengths_B: Tensor, query_starts: Tensor, block_size: int
) -> PrefixRuns:
    """Each request has one query, its last token. Padding has none, and length 0."""
    count, width = table_BW.shape
    index_B = torch.arange(count, device=table_BW.device)

    before_query_B = (lengths_B - 1).clamp(min=0) // block_size  # whole blocks
    in_common = (table_BW[1:] == table_BW[:-1]).cumprod(dim=1).sum(dim=1)
    in_common = F.pad(in_common.minimum(before_query_B[1:]).minimum(before_query_B[:-1]), (2, 1))
    earlier_B, with_previous_B, with_next_B = in_common[:-2], in_common[1:-1], in_common[2:]
    # Two groups may share a system prompt. Joining them would give up the longer prefix of each.
    joins_B = (with_previous_B > 0) & (with_previous_B >= earlier_B.maximum(with_next_B))
    shared_B = torch.where(joins_B, with_previous_B, with_next_B * F.pad(joins_B[1:], (0, 1)))

    place_in_run_B = index_B - index_B.masked_fill(joins_B, 0).cummax(dim=0).values
    firsts_B = index_B.masked_fill(place_in_run_B % MAX_RUN != 0, count).sort().values
    leaders_B = firsts_B.clamp(max=count - 1)
    columns_BW = (shared_B[:, None] + torch.arange(width, device=table_BW.device)).clamp(max=width - 1)
    return PrefixRuns(
        query_starts[F.pad(firsts_B, (0, 1), value=count)],
        (shared_B[leaders_B] * block_size).int(),
        table_BW[leaders_B],
        (lengths_B - shared_B * block_size).int(),
        table_BW.gather(1, columns_BW),
    )
