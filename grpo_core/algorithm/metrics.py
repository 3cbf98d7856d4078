"""What a step's or an evaluation's groups looked like, under open-instruct's metric names."""

from collections.abc import Sequence

import numpy as np

from grpo_core.algorithm.advantages import all_equal
from grpo_core.algorithm.pass_at_k import is_correct, pass_at_k_metrics, share_of_full
from grpo_core.common.rollouts import FilteredGroup, Group, Status
from grpo_core.config.rewards import RewardConfig
from grpo_core.config.run_config import Sizes
from grpo_core.envs.record import episode_metrics
from grpo_core.rewards.metrics import cost_metrics, reward_metrics


def batch_metrics(
    filtered: Sequence[FilteredGroup], step: int, sizes: Sizes, rewards: RewardConfig
) -> dict[str, float]:
    """Unless its name says otherwise, a metric covers the groups that survived. Those of tools cover all."""
    full_score = rewards.full_score
    sampled = [one.group for one in filtered]
    kept = [one.group for one in filtered if one.survives]
    rejected = [one.group for one in filtered if not one.survives]
    zero = sum(bool((group.rewards_G == 0).all()) for group in rejected)
    solved = sum(bool(_solved([group], full_score).all()) for group in rejected)
    statuses = [status for one in filtered for status in one.statuses]
    advantages = np.concatenate([one.advantages_G for one in filtered if one.survives])
    oldest = np.array([group.oldest_version for group in kept])
    metrics = _sample_metrics(kept, full_score, prefix="val/") | {
        "episode": (step + 1) * sizes.samples_per_step,
        "scores": np.nanmean(_rewards(kept)),
        "unfiltered_scores": np.nanmean(_rewards(sampled)),
        "real_batch_size_ratio": statuses.count(Status.TRAINED) / sizes.samples_per_step,
        "model_step_min": oldest.min(),
        "model_step_max": oldest.max(),
        "model_step_mean": oldest.mean(),
        "num_steps_off_policy": step - oldest.mean(),
        "val/advantages_mean": advantages.mean(),
        "val/advantages_min": advantages.min(),
        "val/advantages_max": advantages.max(),
        "val/num_step_tokens": sum(map(_prompt_tokens, kept)) + _lengths(kept).sum(),
        "batch/generated_tokens": sum(one.sampled_tokens for group in sampled for one in group.completions),
        "batch/filtered_prompts": len(rejected),
        "batch/filtered_prompts_zero": zero,
        "batch/filtered_prompts_solved": solved,
        "batch/filtered_prompts_nonzero": len(rejected) - zero - solved,
        "batch/filtered_prompts_pct": 100 * len(rejected) / len(sampled),
        "batch/tied_share": np.mean([all_equal(group.rewards_G) for group in sampled]),
        "batch/percent_solved_mean": np.nanmean(
            share_of_full(_rewards(kept), _full_scores(kept, full_score))
        ),
        "batch/error_rate": statuses.count(Status.ERROR) / len(statuses),
        "time/group_generation_mean": np.mean([group.generation_seconds for group in sampled]),
        "time/group_generation_max": max(group.generation_seconds for group in sampled),
    }
    metrics |= cost_metrics(score for group in sampled for score in group.scores)
    return {name: float(value) for name, value in metrics.items()} | _episode_metrics(sampled)


def evaluation_metrics(groups: Sequence[Group], full_score: float) -> dict[str, float]:
    """With samples that could not be scored, pass@1 has bounds: as if all were wrong, and all right."""
    rewards_PN = np.stack([group.rewards_G for group in groups])
    failed_PN, correct_PN = np.isnan(rewards_PN), _solved(groups, full_score).reshape(rewards_PN.shape)
    metrics = _sample_metrics(groups, full_score, prefix="") | {"error_rate": failed_PN.mean()}
    if failed_PN.any():
        metrics |= {"pass_at_1_low": correct_PN.mean(), "pass_at_1_high": (correct_PN | failed_PN).mean()}
    if not np.isnan(rewards_PN).all():
        metrics["scores"] = np.nanmean(rewards_PN)
        means_P = np.nanmean(rewards_PN[~failed_PN.all(axis=1)], axis=1)
        metrics["scores_stderr"] = means_P.std() / np.sqrt(max(len(means_P) - 1, 1))
    metrics |= _episode_metrics(groups)
    metrics |= cost_metrics(score for group in groups for score in group.scores)
    passes = pass_at_k_metrics(correct_PN, ~failed_PN)
    return {f"eval/{name}": float(value) for name, value in metrics.items()} | passes


def _sample_metrics(groups: Sequence[Group], full_score: float, prefix: str) -> dict[str, float]:
    lengths, solved = _lengths(groups), _solved(groups, full_score)
    metrics = {
        "sequence_lengths": lengths.mean(),
        "sequence_lengths_min": lengths.min(),
        "sequence_lengths_max": lengths.max(),
        "stop_rate": np.mean([one.finish_reason == "stop" for group in groups for one in group.completions]),
    }
    for name, chosen in (("solved", solved), ("unsolved", ~solved)):
        if chosen.any():
            metrics[f"sequence_lengths_{name}"] = lengths[chosen].mean()
    rewards = reward_metrics([score for group in groups for score in group.scores])
    return {prefix + name: value for name, value in metrics.items()} | rewards


def _episode_metrics(groups: Sequence[Group]) -> dict[str, float]:
    return episode_metrics(one.tool_info for group in groups for one in group.completions)


def _rewards(groups: Sequence[Group]) -> np.ndarray:
    return np.concatenate([group.rewards_G for group in groups])


def _full_scores(groups: Sequence[Group], default: float) -> np.ndarray:
    return np.concatenate([group.full_scores_G(default) for group in groups])


def _solved(groups: Sequence[Group], full_score: float) -> np.ndarray:
    return is_correct(_rewards(groups), _full_scores(groups, full_score))


def _lengths(groups: Sequence[Group]) -> np.ndarray:
    samples = [one for group in groups for one in group.completions]
    return np.array([sum(len(segment.tokens_T) for segment in one.segments) for one in samples])


def _prompt_tokens(group: Group) -> int:
    return sum(len(segment.follows(group.prompt)) for one in group.completions for segment in one.segments)
