"""Which samples of a group are trained on, and how many more groups a step needs."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from grpo_core.algorithm.advantages import GroupRewards, all_equal, custom_advantages, group_advantages
from grpo_core.algorithm.custom import custom_function
from grpo_core.algorithm.pass_at_k import share_of_full
from grpo_core.common.errors import RunError
from grpo_core.common.rollouts import Completion, FilteredGroup, Group, Score, Status
from grpo_core.config.algorithm import FilterConfig


def filter_group(group: Group, config: FilterConfig) -> FilteredGroup:
    """Advantages come from the whole group, before any sample is left out."""
    rewards_G = group.rewards_G
    no_signal = config.filter_zero_std_samples and all_equal(rewards_G)

    def status(completion: Completion, score: Score) -> Status:
        if score.reward is None:
            return Status.ERROR
        if no_signal:
            return Status.ZERO_STD
        if config.mask_truncated_completions and completion.finish_reason != "stop":
            return Status.TRUNCATED
        return Status.TRAINED

    if config.custom_advantage and not no_signal:
        function = custom_function("custom_advantage", config.custom_advantage)
        lengths_G = np.array([completion.sampled_tokens for completion in group.completions])
        advantages_G = custom_advantages(function, GroupRewards(rewards_G, lengths_G))
    else:
        advantages_G = group_advantages(rewards_G, config.advantage_normalization_type)
    return FilteredGroup(group, advantages_G, tuple(map(status, group.completions, group.scores)))


def is_tie(rewards_G: NDArray[np.float64]) -> bool:
    """Whether the rewards speak against sampling the prompt further. A lone one, among errors, does not."""
    return len(rewards_G[~np.isnan(rewards_G)]) > 1 and all_equal(rewards_G)


def groups_missing(groups: Sequence[FilteredGroup], wanted: int, config: FilterConfig) -> int:
    """Active sampling fills the step. Otherwise it may shrink, and is sampled again only if empty."""
    survivors = sum(group.survives for group in groups)
    return wanted - survivors if config.active_sampling or survivors == 0 else 0


def is_mastered(group: Group, full_score: float, config: FilterConfig) -> bool:
    """Whether to retire the group's prompt from later epochs."""
    if config.no_resampling_pass_rate is None:
        return False
    # A failed score makes the mean NaN, which retires nothing.
    shares_G = share_of_full(group.rewards_G, group.full_scores_G(full_score))
    return bool(np.mean(shares_G) >= config.no_resampling_pass_rate - 1e-9)


def check_error_share(groups: Sequence[Group], where: str, config: FilterConfig) -> None:
    """Past this share, what is left says more about the outage than about the policy."""
    scores = [score for group in groups for score in group.scores]
    errors = [score.error for score in scores if score.reward is None]
    if len(errors) > config.max_error_share * len(scores):
        raise RunError(
            f"In {where}, {len(errors)} of {len(scores)} samples could not be scored, which is more than "
            f"max_error_share allows. The first error: {errors[0]}"
        )
