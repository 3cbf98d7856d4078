"""What every objective's step shares: the backward passes and the update's metrics.

T counts a row's tokens in the loss.
"""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from grpo_core.algorithm.schedule import learning_rate
from grpo_core.common.rollouts import Sample
from grpo_core.config import RunConfig
from grpo_core.learner.packing import (
    PackedRow,
    Row,
    row_length,
)
from grpo_core.learner.rows import rows_of_whole_groups
from grpo_core.learner.state import TrainState
from grpo_core.learner.statistics import TokenMeans, gpu_metrics

Part = TypeVar("Part")


def accumulate_gradient(
    state: TrainState, parts: Sequence[Part], loss_of: Callable[[Part], Tensor]
) -> Tensor:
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


def supervised_step(
    state: TrainState,
    samples: Sequence[Sample],
    step: int,
    config: RunConfig,
    losses_of: Callable[[Row, PackedRow], tuple[Tensor, dict[str, Tensor]]],
    denominator: int,
) -> dict[str, float]:
    """One update. `losses_of` gives a row's losses, and the terms to report beside them."""
    started, means = time.perf_counter(), TokenMeans(state.device)
    rows, own = rows_of_whole_groups(state, samples)
    loss_tokens = sum(int(sample.loss_mask_T.sum()) for sample in samples)

    def loss_of(part: tuple[Row, PackedRow]) -> Tensor:
        losses, terms = losses_of(*part)
        means.add(terms)
        return losses.sum() / denominator

    loss = accumulate_gradient(state, own, loss_of)
    rate = learning_rate(step, config.sizes.steps, config.optimizer)
    norm = state.apply_gradient(rate, config.optimizer, loss)
    metrics = means.over_all_ranks() | update_metrics([loss], [norm], rate)
    return metrics | speed_metrics(state, started, sum(map(row_length, rows)), loss_tokens)


@torch.no_grad()
def sample_logprobs(state: TrainState, samples: Sequence[Sample], of_reference: bool) -> NDArray[np.float64]:
    """For each sample, the sum over its tokens in the loss. Every rank gets them all."""
    index_of = {sample: index for index, sample in enumerate(samples)}
    totals = torch.zeros(len(samples), dtype=torch.float64, device=state.device)
    for row, packed in rows_of_whole_groups(state, samples)[1]:
        logprobs_T = state.reference_logprobs(packed, 1.0) if of_reference else state.policy(packed, 1.0)[0]
        indices = [index_of[sample] for block in row for sample in block]
        totals[indices] = sum_by_sample(logprobs_T, packed, len(indices))
    state.reshard()
    dist.all_reduce(totals)
    return totals.cpu().numpy() / state.config.learners.ranks_per_row


def sum_by_sample(values_T: Tensor, row: PackedRow, samples: int) -> Tensor:
    """In float64, since DPO takes small differences between sums of thousands of tokens."""
    return values_T.new_zeros(samples, dtype=torch.float64).index_add(0, row.sample_T, values_T.double())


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
        **state.policy.take_metrics(),
        **gpu_metrics(state.device, flops / seconds / dist.get_world_size()),
    }
