"""One rank's share of a step on given samples, and their logprobs. T counts a row's tokens in the loss."""

import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from grpo_core.algorithm.schedule import learning_rate
from grpo_core.common.rollouts import Sample
from grpo_core.config import RunConfig
from grpo_core.learner.packing import PackedRow, Row, pack_groups, row_length, whole_groups
from grpo_core.learner.state import TrainState
from grpo_core.learner.statistics import TokenMeans
from grpo_core.learner.updates import (
    accumulate_gradient,
    own_rows,
    row_capacity,
    speed_metrics,
    update_metrics,
)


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
    rows, own = _pack(state, samples)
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
    for row, packed in _pack(state, samples)[1]:
        logprobs_T = state.reference_logprobs(packed, 1.0) if of_reference else state.policy(packed, 1.0)[0]
        indices = [index_of[sample] for block in row for sample in block]
        totals[indices] = sum_by_sample(logprobs_T, packed, len(indices))
    state.reshard()
    dist.all_reduce(totals)
    return totals.cpu().numpy() / state.config.learners.ranks_per_row


def _pack(state: TrainState, samples: Sequence[Sample]) -> tuple[list[Row], list[tuple[Row, PackedRow]]]:
    groups = whole_groups(samples, state.shares_prompts)
    capacity = row_capacity(state, max(map(row_length, groups)), sum(map(row_length, groups)))
    rows = pack_groups(groups, capacity)
    return rows, own_rows(state, rows, capacity)


def sum_by_sample(values_T: Tensor, row: PackedRow, samples: int) -> Tensor:
    """In float64, since DPO takes small differences between sums of thousands of tokens."""
    return values_T.new_zeros(samples, dtype=torch.float64).index_add(0, row.sample_T, values_T.double())
