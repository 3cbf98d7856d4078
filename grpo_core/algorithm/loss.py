"""The GRPO objective: loss = sum over tokens of (w g + beta k) / D.

g is the policy-gradient term, w corrects for the engine's logprobs differing from the learner's,
and k estimates the KL divergence from the reference. T counts the tokens in the loss, of any
number of samples; nothing here knows how they were packed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import assert_never

import torch
from torch import Tensor

from grpo_core.common.errors import RunError
from grpo_core.common.user_code import describe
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
    """Which sample each token belongs to, counted from 0 with no gaps. A sample is never cut in two."""
    episode_length_T: Tensor | None = None
    """Tokens in the loss in each token's episode, of which its sample may be one segment. None: it is all."""

    @property
    def lengths_T(self) -> Tensor:
        """Of each token's episode."""
        return sample_length(self.sample_T) if self.episode_length_T is None else self.episode_length_T


@dataclass(frozen=True)
class SampleLogprobs:
    """What `custom_loss` is given: the tokens of one sample that are in the loss."""

    new_logprobs: Tensor
    old_logprobs: Tensor
    engine_logprobs: Tensor
    ref_logprobs: Tensor | None
    advantage: Tensor
    """One number."""
    episode_tokens: int
    """In the loss, in all the episode's segments. It is this sample's length unless an agent made several."""


@dataclass(frozen=True)
class Loss:
    value: Tensor
    terms: dict[str, Tensor]
    """Per-token values, each named for the metric that is its mean."""


def grpo_loss(
    inputs: LossInputs, denominator: float, config: LossConfig, custom: Callable | None = None
) -> Loss:
    """`custom` is the function that `custom_loss` names."""
    new_T = inputs.new_logprobs_T
    old_T = inputs.engine_logprobs_T if config.use_vllm_logprobs else inputs.old_logprobs_T
    ratio_T = torch.exp(new_T - old_T)

    if custom is not None:
        policy_T = custom_objective(custom, inputs, old_T)
        clipped_T = torch.zeros_like(new_T, dtype=torch.bool)
    else:
        policy_T, clipped_T = policy_objective(inputs, old_T, ratio_T, config)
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
        penalty_T = (config.beta or 0.0) * estimates[config.kl_estimator]
        total_T = total_T + penalty_T
        terms |= {f"objective/kl{i}_avg": kl_T for i, kl_T in enumerate(estimates)}
        terms["loss/kl_avg"] = penalty_T

    if config.loss_denominator == "sample":
        total_T = total_T / inputs.lengths_T
    return Loss(total_T.sum() / denominator, {name: term.detach() for name, term in terms.items()})


def policy_objective(
    inputs: LossInputs, old_T: Tensor, ratio_T: Tensor, config: LossConfig
) -> tuple[Tensor, Tensor]:
    """g as `loss_fn` names it, and where it clipped."""
    match config.loss_fn:
        case "dapo":
            return clipped(ratio_T, inputs.advantages_T, config)
        case "cispo":
            return cispo(inputs.new_logprobs_T, ratio_T, inputs.advantages_T, config)
        case "gspo":
            whole_T = sample_ratio(inputs.new_logprobs_T - old_T, inputs.sample_T, config)
            return clipped(whole_T, inputs.advantages_T, config)
        case "rloo":
            whole_T = sample_ratio(inputs.new_logprobs_T - old_T, inputs.sample_T, config)
            # Each token repeats the product, so without this a short segment would weigh less.
            repeats_T = inputs.lengths_T / sample_length(inputs.sample_T)
            return clipped(whole_T, inputs.advantages_T * repeats_T, config)
        case _:
            assert_never(config.loss_fn)


def loss_denominator(tokens: int, config: LossConfig, samples: int = 1) -> float:
    """D. It counts the whole minibatch, so that a token's weight does not depend on the split."""
    if isinstance(config.loss_denominator, str):
        return max(tokens if config.loss_denominator == "token" else samples, 1)
    return config.loss_denominator


def clipped(ratio_T: Tensor, advantages_T: Tensor, config: LossConfig) -> tuple[Tensor, Tensor]:
    """PPO's clipped objective with separate bounds (arXiv:2503.14476), and where it clipped."""
    plain_T = -advantages_T * ratio_T
    bounded_T = -advantages_T * ratio_T.clamp(1 - config.clip_lower, 1 + config.clip_higher)
    clipped_T = bounded_T > plain_T
    return torch.where(clipped_T, bounded_T, plain_T), clipped_T


def cispo(new_T: Tensor, ratio_T: Tensor, advantages_T: Tensor, config: LossConfig) -> tuple[Tensor, Tensor]:
    """REINFORCE with a capped importance weight (arXiv:2506.13585), and where it was capped."""
    cap = 1 + config.clip_higher
    return -advantages_T * ratio_T.detach().clamp(max=cap) * new_T, ratio_T > cap


def sample_ratio(log_ratio_T: Tensor, sample_T: Tensor, config: LossConfig) -> Tensor:
    """One ratio a sample: its tokens' geometric mean (GSPO, arXiv:2507.18071), or their product (RLOO)."""
    mean_T = sample_mean(log_ratio_T, sample_T)
    whole_T = mean_T if config.loss_fn == "gspo" else mean_T * sample_length(sample_T)
    return torch.exp(whole_T.clamp(max=40))  # a long product can overflow, even where it is clipped


def custom_objective(function: Callable, inputs: LossInputs, old_T: Tensor) -> Tensor:
    """The function sees one sample at a time, so it cannot make the gradient depend on the packing."""
    parts = [inputs.new_logprobs_T[:0]]  # even an empty row needs its backward pass
    end, episode_tokens = 0, inputs.lengths_T.tolist()
    for length in inputs.sample_T.bincount().tolist():
        own, end = slice(end, end + length), end + length
        # Copies, since a later epoch reads the same tensors.
        logprobs = (inputs.new_logprobs_T, old_T, inputs.engine_logprobs_T)
        new, old, engine = (logprobs_T[own].clone() for logprobs_T in logprobs)
        ref = None if inputs.ref_logprobs_T is None else inputs.ref_logprobs_T[own].clone()
        advantage = inputs.advantages_T[own.start].clone()
        try:
            part = function(SampleLogprobs(new, old, engine, ref, advantage, episode_tokens[own.start]))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise RunError(f"--custom_loss failed: {describe(error)}") from error
        if not isinstance(part, Tensor) or part.shape != (length,):
            got = f"shape {tuple(part.shape)}" if isinstance(part, Tensor) else type(part).__name__
            raise RunError(
                f"--custom_loss must return a tensor of one value a token, ({length},), not {got}."
            )
        parts.append(part)
    return torch.cat(parts)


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
    return means.index_select(0, sample_T)  # indexing's gradient is summed in no fixed order on a CPU


def sample_length(sample_T: Tensor) -> Tensor:
    """For each token, how many tokens of its sample are in the loss."""
    return torch.zeros_like(sample_T).index_add(0, sample_T, torch.ones_like(sample_T))[sample_T]
