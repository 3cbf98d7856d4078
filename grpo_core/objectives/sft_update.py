"""The loss of SFT. T counts a row's tokens in the loss, and K a teacher's tokens at one position."""

from collections.abc import Sequence

import torch
from torch import Tensor

from grpo_core.common.rollouts import Sample
from grpo_core.config import RunConfig
from grpo_core.learner.head import teacher_logprob_gap
from grpo_core.learner.learner import Update
from grpo_core.learner.packing import PackedRow, Row
from grpo_core.learner.state import TrainState
from grpo_core.learner.updates import supervised_step
from grpo_core.store.examples import example_samples


def train_step(
    state: TrainState, samples: Sequence[Sample], step: int, config: RunConfig
) -> dict[str, float]:
    """The loss is a mean over the step's tokens."""
    has_teacher = any(sample.teacher for sample in samples)
    tokens = sum(int(sample.loss_mask_T.sum()) for sample in samples)
    weight = config.supervised.distill_weight

    def token_losses(_: Row, row: PackedRow) -> tuple[Tensor, dict[str, Tensor]]:
        logprobs_T, gap_T = state.policy(row, 1.0, extra=teacher_logprob_gap if has_teacher else None)
        terms = {"loss/cross_entropy": -logprobs_T.detach()}
        if not has_teacher:
            return -logprobs_T, terms
        # A token that has no teacher has no probabilities and no gap, which makes this its cross-entropy.
        probs_TK = row.teacher_probs_TK
        kl_T = torch.xlogy(probs_TK, probs_TK).sum(dim=1) - (logprobs_T + gap_T)
        return weight * kl_T - (1 - weight) * logprobs_T, terms | {"loss/teacher_kl": kl_T.detach()}

    return supervised_step(state, samples, step, config, token_losses, tokens)


UPDATE = Update(example_samples, train_step)
