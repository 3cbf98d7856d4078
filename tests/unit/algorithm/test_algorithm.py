"""Filters, advantages and schedules, beyond the golden values."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.groups import filtered

from grpo_core import InputError
from grpo_core.algorithm.advantages import group_advantages
from grpo_core.algorithm.schedule import learning_rate
from grpo_core.config.algorithm import OptimizerConfig
from grpo_core.config.loading import load_config


@pytest.mark.parametrize("truncated", [0, 1, 3, 4])
def test_truncated_samples_leave_the_loss_but_not_their_groups_baseline(truncated):
    group = filtered([0, 2, 4, 10], truncated, mask_truncated_completions=True)
    assert group.advantages_G.tolist() == [-4, -2, 0, 6]
    assert group.statuses == ("truncated",) * truncated + ("trained",) * (4 - truncated)
    assert group.survives == (truncated < 4)
    assert filtered([0, 2, 4, 10], truncated).statuses == ("trained",) * 4


def test_rounding_neither_inflates_advantages_nor_hides_a_tie():
    standard = {"advantage_normalization_type": "standard"}
    assert np.abs(filtered([0.35] * 7 + [0.95], **standard).advantages_G).max() == pytest.approx(7**0.5)
    tie = filtered([0.35] * 8, **standard)
    assert not tie.advantages_G.any()
    assert set(tie.statuses) == {"zero_std"}
    assert set(filtered([0.35] * 8, filter_zero_std_samples=False).statuses) == {"trained"}


def test_a_group_with_one_scored_sample_has_no_signal():
    group = filtered([None, 3.0, None], advantage_normalization_type="standard")
    assert group.statuses == ("error", "zero_std", "error")
    assert group.advantages_G.tolist() == [0, 0, 0]


@given(st.lists(st.floats(-100, 100) | st.just(np.nan), min_size=1, max_size=16))
def test_standard_advantages_are_finite_bounded_and_sum_to_zero(rewards):
    advantages = group_advantages(np.array(rewards), "standard")
    assert np.abs(advantages).max() <= len(rewards) ** 0.5
    assert advantages.sum() == pytest.approx(0, abs=1e-4)


@given(st.lists(st.floats(-100, 100), min_size=2, max_size=16))
def test_leave_one_out_compares_each_sample_with_the_other_scored_ones(rewards):
    group = filtered([None, *rewards], advantage_normalization_type="leave_one_out")
    expected = [reward - np.delete(rewards, i).mean() for i, reward in enumerate(rewards)]
    assert group.advantages_G == pytest.approx([0, *expected], abs=1e-9)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.8682, 0.55, 0.2318]),
    ],
)
def test_schedules_warm_up_and_then_fall(kind, expected):
    config = OptimizerConfig(learning_rate=1, lr_scheduler_type=kind, warmup_ratio=0.34)
    assert [learning_rate(update, 6, config) for update in range(6)] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--vllm_top_p 0.8", "renormalise"),
        ("--num_samples_per_prompt_rollout 1", "advantage 0"),
        ("--custom_loss mine.py --loss_fn gspo", "takes the place of loss_fn"),
        ("--custom_advantage mine.py --advantage_normalization_type standard", "takes the place of"),
    ],
)
def test_settings_that_would_silently_spoil_learning_are_refused(flags, reason):
    with pytest.raises(InputError, match=reason):
        load_config(None, flags.split())
