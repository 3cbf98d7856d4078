"""Cutting a decode step's reading of the KV cache into pieces of similar size.

Neighbours in the batch that begin with the same blocks form a run, and the pieces of that prefix serve the
whole run. All shapes are fixed and nothing is read back from the device, so the result can feed a CUDA graph.
B counts requests, P pieces, and W is the width of a block table.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

PIECE_UNIT = 128  # tokens


class Pieces(NamedTuple):
    work_P4: Tensor
    """A piece's first request, how many it serves, and its start and end in tokens. The last are empty."""
    parts_B5: Tensor
    """A request's place in its run, its prefix's first piece and count of pieces, and those of its rest."""


def cut_pieces(table_BW: Tensor, lengths_B: Tensor, block_size: int, longest_run: int, about: int) -> Pieces:
    """Each request has one query, its last token, and padding has length 0. A piece is 1/`about` of all."""
    count, index_B = len(table_BW), torch.arange(len(table_BW), device=table_BW.device)
    shared_B, place_B = _runs(table_BW, lengths_B, block_size, longest_run)
    leaders_B, ones_B = index_B - place_B, torch.ones_like(index_B)

    # There are 2B spans to cut: a prefix for each request that leads a run, and then each request's rest.
    starts, ends = F.pad(shared_B, (count, 0)), torch.cat((shared_B * (place_B == 0), lengths_B))
    served = torch.cat((torch.zeros_like(index_B).scatter_add_(0, leaders_B, ones_B), ones_B))
    tokens = ends - starts
    size = (tokens.sum() // (about * PIECE_UNIT) + 1) * PIECE_UNIT
    counts = (tokens + (size - 1)) // size
    firsts = counts.cumsum(dim=0) - counts

    index_P = torch.arange(2 * count + about, device=table_BW.device)
    span_P = torch.searchsorted(firsts, index_P, right=True) - 1
    start_P = (starts - firsts * size)[span_P] + index_P * size
    work = (span_P % count, served[span_P], start_P, ends[span_P].minimum(start_P + size))
    parts = (place_B, firsts[leaders_B], counts[leaders_B], firsts[count:], counts[count:])
    return Pieces(torch.stack(work, dim=1).int(), torch.stack(parts, dim=1).int())


def _runs(table_BW: Tensor, lengths_B: Tensor, block_size: int, longest_run: int) -> tuple[Tensor, Tensor]:
    """For each request, the tokens that it shares with its run, and its place in that run."""
    index_B = torch.arange(len(table_BW), device=table_BW.device)
    before_query_B = (lengths_B - 1).clamp(min=0) // block_size  # whole blocks
    in_common = (table_BW[1:] == table_BW[:-1]).cumprod(dim=1).sum(dim=1)
    in_common = F.pad(in_common.minimum(before_query_B[1:]).minimum(before_query_B[:-1]), (2, 1))
    earlier_B, with_previous_B, with_next_B = in_common[:-2], in_common[1:-1], in_common[2:]
    # Two groups may share a system prompt. Joining them would give up the longer prefix of each.
    joins_B = (with_previous_B > 0) & (with_previous_B >= earlier_B.maximum(with_next_B))
    shared_B = torch.where(joins_B, with_previous_B, with_next_B * F.pad(joins_B[1:], (0, 1)))
    place_B = index_B - index_B.masked_fill(joins_B, 0).cummax(dim=0).values
    return shared_B * block_size, place_B % longest_run
