"""Trying each collective that training uses, on values whose result is known exactly."""

import time

import torch
import torch.distributed as dist
from torch import Tensor

from grpo_core.common.errors import RunError

_VALUES = 2**22  # enough for NCCL to choose the algorithms that it would for a block's weights


def check_collectives(device: torch.device) -> float:
    """On every rank of the default group. Returns an all-reduce's speed in bytes a second."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    share = _VALUES // ranks
    # Small whole numbers, whose sums float32 holds exactly in any order.
    pattern = (torch.arange(share * ranks, device=device) % 251).float()
    senders = torch.arange(ranks, device=device).repeat_interleave(share)
    own, total = pattern + rank, pattern * ranks + sum(range(ranks))

    def expect(name: str, found: Tensor, expected: Tensor) -> None:
        if wrong := int((found != expected).sum()):
            raise RunError(f"On rank {rank}, {name} gave {wrong:,} wrong values of {len(found):,}.")

    whole, part = torch.empty_like(own), own.new_empty(share)
    dist.all_gather_into_tensor(whole, own.chunk(ranks)[rank])
    expect("all-gather", whole, pattern + senders)
    dist.reduce_scatter_tensor(part, own)
    expect("reduce-scatter", part, total.chunk(ranks)[rank])
    dist.all_to_all_single(whole, own)
    expect("all-to-all", whole, pattern.chunk(ranks)[rank].repeat(ranks) + senders)
    for _ in range(2):  # the first may have connections to make
        summed, started = own.clone(), time.perf_counter()
        dist.all_reduce(summed)
        expect("all-reduce", summed, total)
    return summed.nbytes / (time.perf_counter() - started)
