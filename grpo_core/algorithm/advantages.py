"""Group-relative advantages (arXiv:2402.03300)."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray


def all_equal(rewards_G: NDArray[np.float64]) -> bool:
    """Whether the scored samples tie. A deviation would not do: rounding can leave it just above 0."""
    return len(np.unique(rewards_G[~np.isnan(rewards_G)])) <= 1


def group_advantages(
    rewards_G: NDArray[np.float64], normalization: Literal["centered", "standard"]
) -> NDArray[np.float64]:
    """Each reward less its group's mean. A NaN reward gets 0 and stays out of the baseline."""
    if all_equal(rewards_G):
        return np.zeros_like(rewards_G)
    advantages_G = rewards_G - np.nanmean(rewards_G)
    if normalization == "standard":
        advantages_G /= np.nanstd(rewards_G) + 1e-8
    return np.nan_to_num(advantages_G)
