"""The loss of DPO. T counts a row's tokens in the loss, and N its pairs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from grpo_core.algorithm.preference import preference_losses, wpo_weights
from grpo_core.common.rollouts import Sample
from grpo_core.config import RunConfig
from grpo_core.learner.head import log_sum_of_squares
from grpo_core.learner.learner import Update
from grpo_core.learner.packing import PackedRow, Row
from grpo_core.learner.state import TrainState
from grpo_core.learner.updates import sum_by_sample, supervised_step
from grpo_core.store.examples import example_samples


def train_step(
    state: TrainState, samples: Sequence[Sample], step: int, config: RunConfig
) -> dict[str, float]:
    """The loss is a mean over the step's pairs."""
    is_weighted = config.supervised.loss_type == "wpo"
    extra = log_sum_of_squares if is_weighted else None

    def pair_losses(row: Row, packed: PackedRow) -> tuple[Tensor, dict[str, Tensor]]:
        logprobs_T, log_squares_T = state.policy(packed, 1.0, extra=extra)
        references = [sample.reference_logprob for block in row for sample in block]
        logprobs_N2, log_squares_N2, lengths_N2 = (
            sum_by_sample(values_T, packed, len(references)).view(-1, 2)
            for values_T in (logprobs_T, log_squares_T, torch.ones_like(logprobs_T))
        )
        reference_N2 = logprobs_N2.new_tensor(references).view(-1, 2)
        losses_N, terms = preference_losses(
            logprobs_N2, reference_N2, lengths_N2, config.supervised, config.beta
        )
        if is_weighted:
            terms["wpo/weight"] = wpo_weights(logprobs_N2, log_squares_N2, lengths_N2)
            losses_N = losses_N * terms["wpo/weight"]
        return losses_N.float(), terms

    return supervised_step(state, samples, step, config, pair_losses, len(samples) // 2)


UPDATE = Update(example_samples, train_step)
