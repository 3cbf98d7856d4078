"""Group-relative advantages (arXiv:2402.03300)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from grpo_core.common.errors import RunError
from grpo_core.common.user_code import describe


@dataclass(frozen=True)
class GroupRewards:
    """What `custom_advantage` is given: a group's samples, less any that could not be scored."""

    rewards: NDArray[np.float64]
    lengths: NDArray[np.int64]
    """Tokens that the policy sampled."""


def all_equal(rewards_G: NDArray[np.float64]) -> bool:
    """Whether the scored samples tie. A deviation would not do: rounding can leave it just above 0."""
    return len(np.unique(rewards_G[~np.isnan(rewards_G)])) <= 1


def group_advantages(
    rewards_G: NDArray[np.float64], normalization: Literal["centered", "standard", "leave_one_out"]
) -> NDArray[np.float64]:
    """Each reward less its group's mean. A NaN reward gets 0 and stays out of the baseline."""
    if all_equal(rewards_G):
        return np.zeros_like(rewards_G)
    advantages_G = rewards_G - np.nanmean(rewards_G)
    if normalization == "standard":
        advantages_G /= np.nanstd(rewards_G) + 1e-8
    elif normalization == "leave_one_out":  # the mean of the others (arXiv:2402.14740)
        scored = np.count_nonzero(~np.isnan(rewards_G))
        advantages_G *= scored / (scored - 1)
    return np.nan_to_num(advantages_G)


def custom_advantages(function: Callable, group: GroupRewards) -> NDArray[np.float64]:
    """A NaN reward gets 0, as does a sample with no other to compare with."""
    advantages_G, scored_G = np.zeros_like(group.rewards), ~np.isnan(group.rewards)
    if (count := scored_G.sum()) < 2:
        return advantages_G
    try:
        given = np.asarray(function(GroupRewards(group.rewards[scored_G], group.lengths[scored_G])), float)
    except Exception as error:
        raise RunError(f"--custom_advantage failed: {describe(error)}") from error
    if given.shape != (count,) or not np.isfinite(given).all():
        raise RunError(
            f"--custom_advantage must return a finite number for each sample, but for the rewards "
            f"{group.rewards[scored_G]} it gave {given}."
        )
    advantages_G[scored_G] = given
    return advantages_G
