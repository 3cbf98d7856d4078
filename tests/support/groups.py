"""Filtered groups with given rewards."""

import numpy as np

from grpo_core.algorithm.filters import filter_group
from grpo_core.common.rollouts import Completion, Group, Prompt, Score, Slot
from grpo_core.config.algorithm import FilterConfig

ONE = np.ones(1, np.int32)


def filtered(rewards, truncated=0, **options):
    reasons = ["length"] * truncated + ["stop"] * (len(rewards) - truncated)
    completions = tuple(Completion(ONE, ONE.astype(np.float32), ONE, reason) for reason in reasons)
    group = Group(Slot(0, 0), Prompt("id", ONE, (), ()), completions, tuple(map(Score, rewards)))
    return filter_group(group, FilterConfig(**options))
