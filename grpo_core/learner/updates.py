"""What every objective's step shares: this rank's rows, the backward passes, and the update's metrics."""

import math
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from grpo_core.learner.attention import TILE
from grpo_core.learner.packing import PackedRow, Row, collate, row_length, rows_of_rank
from grpo_core.learner.state import TrainState
from grpo_core.learner.statistics import gpu_metrics

T = TypeVar("T")

SHORTEST_ROW = 4096  # tokens, on a GPU. The compiler would make several more graphs for shorter rows.


def row_capacity(state: TrainState, longest: int, total: int) -> int:
    """For `total` tokens, whose `longest` sample must fit even if the length limit has since been lowered."""
    # A small step is cut short enough to give every rank a row.
    ranks = dist.get_world_size() // state.config.learners.ranks_per_row
    return max(min(state.rows.tokens, total // ranks + longest), state.rows.least_tokens, longest)


def own_rows(state: TrainState, rows: Sequence[Row], capacity: int) -> list[tuple[Row, PackedRow]]:
    """This rank's share, each also laid out on its device."""
    together = state.config.learners.ranks_per_row  # neighbouring ranks, which split a row evenly
    own = []
    for row in rows_of_rank(rows, dist.get_rank() // together, dist.get_world_size() // together):
        if state.device.type != "cuda":
            length, unit = row_length(row) or 1, together
        elif state.policy.takes_any_length:
            length, unit = max(row_length(row), min(SHORTEST_ROW, capacity)), TILE
        else:
            length, unit = capacity, math.lcm(TILE, together)
        own.append((row, collate(row, length + -length % unit).to(state.device)))
    return own


def accumulate_gradient(state: TrainState, parts: Sequence[T], loss_of: Callable[[T], Tensor]) -> Tensor:
    """Of the sum of the parts' losses over all ranks, which it returns."""
    # FSDP averages over all ranks but the tensor-parallel ones, and we want the sum.
    averaged = dist.get_world_size() // state.config.learners.tensor_parallel_size
    total = torch.zeros((), device=state.device)
    for index, part in enumerate(parts):
        state.begin_micro_batch(index, len(parts))
        loss = loss_of(part)
        (loss * averaged).backward()
        total += loss.detach()
    dist.all_reduce(total)
    return total / state.config.learners.ranks_per_row


def update_metrics(losses: Sequence[Tensor], norms: Sequence[float], rate: float) -> dict[str, float]:
    return {
        "lr": rate,
        "loss/total_avg": torch.stack([*losses]).mean().item(),
        "optim/grad_norm": float(np.mean(norms)),
        "optim/skipped_updates": float(np.sum(~np.isfinite(norms))),
    }


def speed_metrics(
    state: TrainState, started: float, row_tokens: int, loss_tokens: int, passes: int = 1
) -> dict[str, float]:
    """`started` is from `time.perf_counter`. The counts are over all ranks."""
    seconds = time.perf_counter() - started
    flops = passes * state.matmul_flops(row_tokens, loss_tokens)
    return {
        "learner_loss_tokens": loss_tokens,
        "learner_row_tokens": row_tokens,
        "learner_tokens_per_second_step": loss_tokens / seconds,
        **gpu_metrics(state.device, flops / seconds / dist.get_world_size()),
    }
