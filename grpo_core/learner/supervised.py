"""One rank's share of an SFT or DPO step, and the logprobs of given samples.

T counts a row's tokens in the loss, N its pairs, and K a teacher's tokens at one position.
"""

import time
from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from grpo_core.algorithm.preference import preference_losses, wpo_weights
from grpo_core.algorithm.schedule import learning_rate
from grpo_core.config import RunConfig
from grpo_core.learner.head_extras import log_sum_of_squares, teacher_lead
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
from grpo_core.rollouts import Sample


def supervised_step(
    state: TrainState, samples: Sequence[Sample], step: int, config: RunConfig
) -> dict[str, float]:
    """One update. The loss is a mean over the step's tokens in SFT, and over its pairs in DPO."""
    started, means = time.perf_counter(), TokenMeans(state.device)
    rows, own = _pack(state, samples)
    loss_tokens = sum(int(sample.loss_mask_T.sum()) for sample in samples)
    has_teacher = any(sample.teacher for sample in samples)

    def loss_of(part: tuple[Row, PackedRow]) -> Tensor:
        if config.objective == "dpo":
            losses, terms = _pair_losses(state, *part, config)
        else:
            losses, terms = _token_losses(state, part[1], config, has_teacher)
        means.add(terms)
        return losses.sum() / (len(samples) // 2 if config.objective == "dpo" else loss_tokens)

    loss = accumulate_gradient(state, own, loss_of)
    rate = learning_rate(step, config.num_training_steps, config.optimizer)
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
        totals[indices] = _by_sample(logprobs_T, packed, len(indices))
    state.reshard()
    dist.all_reduce(totals)
    return totals.cpu().numpy() / state.config.learners.ranks_per_row


def _pack(state: TrainState, samples: Sequence[Sample]) -> tuple[list[Row], list[tuple[Row, PackedRow]]]:
    groups = whole_groups(samples, state.shares_prompts)
    capacity = row_capacity(state, max(map(row_length, groups)), sum(map(row_length, groups)))
    rows = pack_groups(groups, capacity)
    return rows, own_rows(state, rows, capacity)


def _token_losses(
    state: TrainState, row: PackedRow, config: RunConfig, has_teacher: bool
) -> tuple[Tensor, dict[str, Tensor]]:
    logprobs_T, lead_T = state.policy(row, 1.0, extra=teacher_lead if has_teacher else None)
    terms = {"loss/cross_entropy": -logprobs_T.detach()}
    if not has_teacher:
        return -logprobs_T, terms
    # A token that has no teacher has no probabilities and no lead, which makes this its cross-entropy.
    probs_TK, weight = row.teacher_probs_TK, config.supervised.distill_weight
    kl_T = torch.xlogy(probs_TK, probs_TK).sum(dim=1) - (logprobs_T + lead_T)
    return weight * kl_T - (1 - weight) * logprobs_T, terms | {"loss/teacher_kl": kl_T.detach()}


def _pair_losses(
    state: TrainState, row: Row, packed: PackedRow, config: RunConfig
) -> tuple[Tensor, dict[str, Tensor]]:
    is_weighted = config.supervised.loss_type == "wpo"
    logprobs_T, log_squares_T = state.policy(packed, 1.0, extra=log_sum_of_squares if is_weighted else None)
    references = [sample.reference_logprob for block in row for sample in block]
    logprobs_N2, log_squares_N2, lengths_N2 = (
        _by_sample(values_T, packed, len(references)).view(-1, 2)
        for values_T in (logprobs_T, log_squares_T, torch.ones_like(logprobs_T))
    )
    reference_N2 = logprobs_N2.new_tensor(references).view(-1, 2)
    losses_N, terms = preference_losses(logprobs_N2, reference_N2, lengths_N2, config)
    if is_weighted:
        terms["wpo/weight"] = wpo_weights(logprobs_N2, log_squares_N2, lengths_N2)
        losses_N = losses_N * terms["wpo/weight"]
    return losses_N.float(), terms


def _by_sample(values_T: Tensor, row: PackedRow, samples: int) -> Tensor:
    """In float64, since DPO takes small differences between sums of thousands of tokens."""
    return values_T.new_zeros(samples, dtype=torch.float64).index_add(0, row.sample_T, values_T.double())
