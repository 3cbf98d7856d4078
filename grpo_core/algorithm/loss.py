"""The GRPO objective: loss = sum over tokens of (w g + beta k) / D.

g is the policy-gradient term, w corrects for the engine's logprobs differing from the learner's,
and k estimates the KL divergence from the reference. T counts the tokens in the loss, of any
number of samples; nothing here knows how they were packed.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from grpo_core.config.algorithm import LossConfig


@dataclass(frozen=True)
class LossInputs:
    new_logprobs_T: Tensor
    """Of the policy now. The only input with a gradient."""
    old_logprobs_T: Tensor
    """Of the policy at the start of the step."""
    engine_logprobs_T: Tensor
    """As sampled."""
    ref_logprobs_T: Tensor | None
    advantages_T: Tensor
    sample_T: Tensor
    """Which sample each token belongs to, counted from 0 with no gaps."""


@dataclass(frozen=True)
class Loss:
    value: Tensor
    terms: dict[str, Tensor]
    """Per-token values, each named for the metric that is its mean."""


def grpo_loss(inputs: LossInputs, denominator: float, config: LossConfig) -> Loss:
    new_T = inputs.new_logprobs_T
    old_T = inputs.engine_logprobs_T if config.use_vllm_logprobs else inputs.old_logprobs_T
    ratio_T = torch.exp(new_T - old_T)

    objective = dapo if config.loss_fn == "dapo" else cispo
    policy_T, clipped_T = objective(new_T, ratio_T, inputs.advantages_T, config)
    weight_T, terms = (
        rho_weights(inputs, config) if config.use_rho_correction else (torch.ones_like(new_T), {})
    )
    total_T = weight_T * policy_T
    terms |= {
        "loss/policy_avg": total_T,
        "policy/clipfrac_avg": clipped_T & (weight_T != 0),
        "val/ratio": ratio_T,
    }

    if inputs.ref_logprobs_T is not None:
        estimates = kl_estimates(new_T, inputs.ref_logprobs_T, ratio_T)
        penalty_T = config.beta * estimates[config.kl_estimator]
        total_T = total_T + penalty_T
        terms |= {f"objective/kl{i}_avg": kl_T for i, kl_T in enumerate(estimates)}
        terms["loss/kl_avg"] = penalty_T

    return Loss(total_T.sum() / denominator, {name: term.detach() for name, term in terms.items()})


def loss_denominator(tokens_in_minibatch: int, config: LossConfig) -> float:
    """D. It counts the whole minibatch, so that a token's weight does not depend on the split."""
    return max(tokens_in_minibatch, 1) if config.loss_denominator == "token" else config.loss_denominator


def dapo(new_T: Tensor, ratio_T: Tensor, advantages_T: Tensor, config: LossConfig) -> tuple[Tensor, Tensor]:
    """PPO's clipped objective with separate bounds (arXiv:2503.14476), and where it clipped."""
    plain_T = -advantages_T * ratio_T
    bounded_T = -advantages_T * ratio_T.clamp(1 - config.clip_lower, 1 + config.clip_higher)
    clipped_T = bounded_T > plain_T
    return torch.where(clipped_T, bounded_T, plain_T), clipped_T


def cispo(new_T: Tensor, ratio_T: Tensor, advantages_T: Tensor, config: LossConfig) -> tuple[Tensor, Tensor]:
    """REINFORCE with a capped importance weight (arXiv:2506.13585), and where it was capped."""
    cap = 1 + config.clip_higher
    return -advantages_T * ratio_T.detach().clamp(max=cap) * new_T, ratio_T > cap


def kl_estimates(new_T: Tensor, ref_T: Tensor, ratio_T: Tensor) -> tuple[Tensor, ...]:
    """The four estimators, in the order of `kl_estimator`."""
    x_T = (new_T - ref_T).clamp(-40, 40)
    return x_T, x_T**2 / 2, torch.expm1(-x_T) + x_T, ratio_T * x_T


def rho_weights(inputs: LossInputs, config: LossConfig) -> tuple[Tensor, dict[str, Tensor]]:
    """w: the importance of each token, sampled by the engine, to the old policy; and its metrics."""
    gap_T = (inputs.old_logprobs_T - inputs.engine_logprobs_T).clamp(-10, 10)
    rho_T = torch.exp(sample_mean(gap_T, inputs.sample_T) if config.rho_mask_sequence_level else gap_T)

    tested_T, droppable_T = rho_T, torch.ones_like(gap_T, dtype=torch.bool)
    if config.rho_mask_tv_divergence:
        tested_T = sample_mean(torch.expm1(gap_T).abs(), inputs.sample_T)
        droppable_T = gap_T * inputs.advantages_T > 0  # the update would widen the gap
    low_T = droppable_T & (tested_T < config.rho_mask_lower_bound)
    high_T = droppable_T & (tested_T > (config.rho_mask_upper_bound or torch.inf))

    clamped_T = rho_T.clamp(config.rho_clamp_lower_bound, config.rho_clamp_upper_bound or torch.inf)
    weight_T = clamped_T.masked_fill(low_T | high_T, 0)
    return weight_T, {
        "val/rho_weight": weight_T,
        "val/rho_drop_frac": low_T | high_T,
        "val/rho_drop_low_frac": low_T,
        "val/rho_drop_high_frac": high_T,
        "val/rho_clipfrac": clamped_T != rho_T,
    }


def sample_mean(values_T: Tensor, sample_T: Tensor) -> Tensor:
    """For each token, the mean over the tokens of its sample."""
    means = torch.zeros_like(values_T).scatter_reduce(0, sample_T, values_T, "mean", include_self=False)
    return means[sample_T]
