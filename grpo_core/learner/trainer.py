"""One rank's share of a GRPO step: minibatches, packed rows, the loss and the updates."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from grpo_core.algorithm.custom import custom_function
from grpo_core.algorithm.loss import LossInputs, grpo_loss, loss_denominator
from grpo_core.algorithm.schedule import learning_rate
from grpo_core.config import RunConfig
from grpo_core.learner.attention import TILE
from grpo_core.learner.packing import PackedRow, collate, pack, row_length, rows_of_rank
from grpo_core.learner.state import TrainState
from grpo_core.learner.statistics import TokenMeans, gpu_metrics
from grpo_core.rollouts import Sample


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
        rate = learning_rate(step * updates_per_step, config.num_training_steps * updates_per_step, options)
        return {"lr": rate, "learner_loss_tokens": 0, "optim/skipped_updates": 0}
    parts = np.array_split(np.arange(len(samples)), options.num_mini_batches)
    minibatches = [_pack(state, [samples[i] for i in part]) for part in parts if len(part)]

    with torch.no_grad():
        for index, minibatch in enumerate(minibatches):
            for micro in minibatch.micro_batches:
                micro.ref_logprobs_T = state.reference_logprobs(micro.row, temperature)
                # The first minibatch needs no pass of its own: its first pass sees the old weights.
                if index > 0 and not config.loss.use_vllm_logprobs:
                    micro.old_logprobs_T, _ = state.policy(micro.row, temperature)

    means = TokenMeans(state.device)
    losses, norms = [], []
    for epoch in range(options.num_epochs):
        for index, minibatch in enumerate(minibatches):
            update = step * updates_per_step + epoch * options.num_mini_batches + index
            rate = learning_rate(update, config.num_training_steps * updates_per_step, options)
            losses.append(_accumulate_gradient(state, minibatch, config, means))
            dist.all_reduce(losses[-1])
            norms.append(state.apply_gradient(rate, options, losses[-1]))

    if (every := config.loss.ref_policy_update_freq) and (step + 1) % every == 0:
        state.move_reference(config.loss.alpha)

    mean_loss = torch.stack(losses).mean()
    metrics = means.over_all_ranks()
    seconds = time.perf_counter() - started
    loss_tokens = sum(minibatch.loss_tokens for minibatch in minibatches)
    row_tokens = sum(minibatch.row_tokens for minibatch in minibatches)
    flops = options.num_epochs * state.matmul_flops(row_tokens, loss_tokens)
    return metrics | {
        "lr": rate,
        "loss/total_avg": mean_loss.item() / state.config.learners.ranks_per_row,
        "optim/grad_norm": float(np.mean(norms)),
        "optim/skipped_updates": float(np.sum(~np.isfinite(norms))),
        "learner_loss_tokens": loss_tokens,
        "learner_row_tokens": row_tokens,
        "learner_tokens_per_second_step": loss_tokens / seconds,
        **gpu_metrics(state.device, flops / seconds / dist.get_world_size()),
    }


def _pack(state: TrainState, samples: Sequence[Sample]) -> _MiniBatch:
    on_gpu = state.device.type == "cuda"
    # A step stored before `response_length` was lowered still has to fit.
    longest = max(len(sample.prompt_P) + len(sample.response_T) for sample in samples)
    capacity = max(state.config.micro_batch_tokens(on_gpu), longest)
    rows = pack(samples, capacity, state.config.learners.share_prompts)
    together = state.config.learners.ranks_per_row  # neighbouring ranks, which split a row evenly
    micro_batches = []
    for row in rows_of_rank(rows, dist.get_rank() // together, dist.get_world_size() // together):
        length, unit = (capacity, math.lcm(TILE, together)) if on_gpu else (row_length(row) or 1, together)
        micro_batches.append(_MicroBatch(collate(row, length + -length % unit).to(state.device)))
    counts = [int(sample.loss_mask_T.sum()) for sample in samples]
    return _MiniBatch(micro_batches, sum(counts), sum(map(bool, counts)), sum(map(row_length, rows)))


def _accumulate_gradient(
    state: TrainState, minibatch: _MiniBatch, config: RunConfig, means: TokenMeans
) -> Tensor:
    """Returns the part of the minibatch's loss that lies in this rank's rows."""
    denominator = loss_denominator(minibatch.loss_tokens, config.loss, minibatch.loss_samples)
    reference = config.loss.custom_loss
    custom = custom_function("custom_loss", reference, state.config.run_url) if reference else None
    # FSDP averages over all ranks but the tensor-parallel ones, and we want the sum.
    averaged = dist.get_world_size() // state.config.learners.tensor_parallel_size
    total = torch.zeros((), device=state.device)
    for index, micro in enumerate(minibatch.micro_batches):
        row = micro.row
        with state.micro_batch(index, len(minibatch.micro_batches)):
            new_T, entropy_T = state.policy(row, config.sampling.temperature, config.loss.record_entropy)
            if micro.old_logprobs_T is None:
                micro.old_logprobs_T = new_T.detach()
            old_T, engine_T = micro.old_logprobs_T, row.engine_logprobs_T
            inputs = LossInputs(new_T, old_T, engine_T, micro.ref_logprobs_T, row.advantages_T, row.sample_T)
            loss = grpo_loss(inputs, denominator, config.loss, custom)
            (loss.value * averaged).backward()
        entropy = {"policy/entropy_avg": entropy_T} if config.loss.record_entropy else {}
        means.add(loss.terms | entropy, gap_T=(old_T - engine_T).abs())
        total += loss.value.detach()
    return total
