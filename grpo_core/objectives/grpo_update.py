"""One rank's share of a GRPO step: minibatches, packed rows, the loss and the updates."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from grpo_core.algorithm.custom import custom_function
from grpo_core.algorithm.loss import LossInputs, grpo_loss, loss_denominator
from grpo_core.algorithm.schedule import learning_rate
from grpo_core.common.rollouts import Sample
from grpo_core.config import RunConfig
from grpo_core.config.naming import run_url
from grpo_core.learner.learner import Update
from grpo_core.learner.packing import PackedRow, row_length, whole_groups
from grpo_core.learner.rows import own_rows, quickest_rows, row_capacity
from grpo_core.learner.state import TrainState
from grpo_core.learner.statistics import TokenMeans
from grpo_core.learner.updates import (
    accumulate_gradient,
    speed_metrics,
    update_metrics,
)
from grpo_core.store.schema import SAMPLE_COLUMNS, trained_samples


@dataclass
class _MicroBatch:
    row: PackedRow
    ref_logprobs_T: Tensor | None = None
    old_logprobs_T: Tensor | None = None


@dataclass(frozen=True)
class _MiniBatch:
    micro_batches: list[_MicroBatch]
    """This rank's. The counts below are over all ranks."""
    loss_tokens: int
    loss_samples: int
    row_tokens: int


def train_step(
    state: TrainState, samples: Sequence[Sample], step: int, config: RunConfig
) -> dict[str, float]:
    """`config` gives the algorithm: the settings stored with the step. Packing follows `state.config`."""
    started = time.perf_counter()
    options, temperature = config.optimizer, config.sampling.temperature
    updates_per_step = options.num_epochs * options.num_mini_batches
    if not samples:  # new rewards can leave a replayed step with none
        rate = learning_rate(step * updates_per_step, config.sizes.steps * updates_per_step, options)
        return {"lr": rate, "learner_loss_tokens": 0, "optim/skipped_updates": 0}
    episodes = _episodes(samples)
    parts = np.array_split(np.arange(len(episodes)), options.num_mini_batches)
    minibatches = [_pack(state, [episodes[i] for i in part]) for part in parts if len(part)]

    with torch.no_grad():
        for index, minibatch in enumerate(minibatches):
            for micro in minibatch.micro_batches:
                if state.config.keeps_reference:
                    micro.ref_logprobs_T = state.reference_logprobs(micro.row, temperature)
                # The first minibatch needs no pass of its own: its first pass sees the old weights.
                if index > 0 and not config.loss.use_vllm_logprobs:
                    micro.old_logprobs_T, _ = state.policy(micro.row, temperature)

    means = TokenMeans(state.device)
    losses, norms = [], []
    for epoch in range(options.num_epochs):
        for index, minibatch in enumerate(minibatches):
            update = step * updates_per_step + epoch * options.num_mini_batches + index
            rate = learning_rate(update, config.sizes.steps * updates_per_step, options)
            losses.append(_accumulate_gradient(state, minibatch, config, means))
            norms.append(state.apply_gradient(rate, options, losses[-1]))

    if (every := config.loss.ref_policy_update_freq) and (step + 1) % every == 0:
        state.move_reference(config.loss.alpha)

    metrics = means.over_all_ranks() | update_metrics(losses, norms, rate)
    loss_tokens = sum(minibatch.loss_tokens for minibatch in minibatches)
    row_tokens = sum(minibatch.row_tokens for minibatch in minibatches)
    return metrics | speed_metrics(state, started, row_tokens, loss_tokens, options.num_epochs)


def warm_up(state: TrainState) -> None:
    """Compiles the forward and backward passes, for the longest and the shortest row. No weight changes."""
    temperature, with_entropy = state.config.sampling.temperature, state.config.loss.record_entropy
    longest = state.config.sizes.max_sample_length  # a model may have no positions past it
    for length in (state.rows.tokens if state.policy.can_pack else longest, 3):
        responses = np.array_split(np.zeros(length - 1, np.int32), -(-(length - 1) // (longest - 1)))
        blocks = [
            [Sample(0, x_T[:1], x_T, x_T.astype(np.float32), x_T == 0, 0.0)] for x_T in responses if len(x_T)
        ]
        _, row = own_rows(state, [blocks] * dist.get_world_size(), state.rows.tokens)[0]
        if state.config.keeps_reference:
            with torch.no_grad():
                state.reference_logprobs(row, temperature)
        accumulate_gradient(state, [row], lambda row: state.policy(row, temperature, with_entropy)[0].sum())
    state.optimizer.zero_grad()
    state.policy.take_metrics()
    torch.cuda.empty_cache()


def _episodes(samples: Sequence[Sample]) -> list[Sequence[Sample]]:
    """Each as its segments, which go into one minibatch and count as one sample."""
    starts = [index for index, sample in enumerate(samples) if not sample.segment_idx]
    return [samples[start:end] for start, end in pairwise([*starts, len(samples)])]


def _pack(state: TrainState, episodes: Sequence[Sequence[Sample]]) -> _MiniBatch:
    samples = [segment for episode in episodes for segment in episode]
    longest = max(len(sample.prompt_P) + len(sample.response_T) for sample in samples)
    capacity = row_capacity(state, longest, sum(map(row_length, whole_groups(samples, state.shares_prompts))))
    rows = quickest_rows(state, samples, capacity)
    micro_batches = [_MicroBatch(packed) for _, packed in own_rows(state, rows, capacity)]
    counts = [sum(int(segment.loss_mask_T.sum()) for segment in episode) for episode in episodes]
    return _MiniBatch(micro_batches, sum(counts), sum(map(bool, counts)), sum(map(row_length, rows)))


def _accumulate_gradient(
    state: TrainState, minibatch: _MiniBatch, config: RunConfig, means: TokenMeans
) -> Tensor:
    """Returns the minibatch's loss."""
    denominator = loss_denominator(minibatch.loss_tokens, config.loss, minibatch.loss_samples)
    reference = config.loss.custom_loss
    custom = custom_function("custom_loss", reference, run_url(state.config)) if reference else None

    def loss_of(micro: _MicroBatch) -> Tensor:
        row = micro.row
        new_T, entropy_T = state.policy(row, config.sampling.temperature, config.loss.record_entropy)
        if micro.old_logprobs_T is None:
            micro.old_logprobs_T = new_T.detach()
        old_T, engine_T = micro.old_logprobs_T, row.engine_logprobs_T
        inputs = LossInputs(
            new_T, old_T, engine_T, micro.ref_logprobs_T, row.advantages_T, row.sample_T, row.episode_length_T
        )
        loss = grpo_loss(inputs, denominator, config.loss, custom)
        entropy = {"policy/entropy_avg": entropy_T} if config.loss.record_entropy else {}
        means.add(loss.terms | entropy, gap_T=(old_T - engine_T).abs())
        return loss.value

    return accumulate_gradient(state, minibatch.micro_batches, loss_of)


UPDATE = Update(trained_samples, train_step, SAMPLE_COLUMNS, warm_up)
