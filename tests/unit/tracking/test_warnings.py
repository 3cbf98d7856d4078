"""The rules that read a run's metrics: what they catch, and that noise alone does not set them off."""

import numpy as np
import pytest

from grpo_core import RunConfig, RunError
from grpo_core.tracking.time_left import duration, seconds_left
from grpo_core.tracking.warnings import GAP, MAX_SKIPPED_STEPS, QUIET_STEPS, LiveWarnings, warnings_of

GRPO, SFT = RunConfig(), RunConfig().with_settings({"objective": "sft"})
REWARD, LOSS = "unfiltered_scores", "loss/total_avg"


def rows_of(curves):
    """A curve is a list by step, or a dict."""
    curves = {name: one if isinstance(one, dict) else dict(enumerate(one)) for name, one in curves.items()}
    steps = sorted(set().union(*curves.values()))
    return [{"step": step} | {name: one.get(step) for name, one in curves.items()} for step in steps]


def said_live(curves, config=GRPO):
    live, said = LiveWarnings((), config), []
    for row in rows_of(curves):
        live.add(row["step"], row)
        said += [(row["step"], warning) for warning in live.new_at(row["step"])]
    return said


def noisy(*stretches, noise=0.03, seed=0):
    values = np.concatenate(stretches)
    return (values + np.random.default_rng(seed).normal(0, noise, len(values))).tolist()


RISE = np.linspace(0.2, 0.8, 30)


@pytest.mark.parametrize(
    ("config", "curves", "titles"),
    [
        (GRPO, {REWARD: noisy(RISE, [0.8] * 30)}, []),
        (GRPO, {REWARD: noisy(RISE, [0.8] * 20, [0.2] * 10)}, ["The reward has collapsed"]),
        (GRPO, {REWARD: [0.8] * 8 + [0.2] * 3}, ["The reward has collapsed"]),
        (GRPO, {REWARD: noisy(np.linspace(0.8, 0.55, 60))}, ["The reward is falling"]),
        (GRPO, {REWARD: noisy(RISE, [0.2] * 10, RISE, [0.8] * 20)}, []),
        (GRPO, {REWARD: noisy([-1.0] * 20, [-3.0] * 10)}, ["The reward has collapsed"]),
        (
            GRPO,
            {"eval/scores": {0: 0.2, 50: 0.8, 99: 0.22}},
            ["The held-out reward has fallen from its best"],
        ),
        (GRPO, {"eval/scores": {0: 0.2, 50: 0.8, 99: 0.78}}, []),
        (GRPO, {"eval/scores": {0: 0.1, 50: 0.06}, "eval/scores_stderr": {0: 0.05, 50: 0.04}}, []),
        (GRPO, {REWARD: noisy(RISE), "eval/scores": {0: 0.2, 30: 0.2}}, ["Held-out prompts do not improve"]),
        (GRPO, {REWARD: noisy(RISE), "eval/scores": {0: 0.2}}, []),
        (GRPO, {"batch/tied_share": [0.2, 1, 1, 1]}, ["Every group ties"]),
        (GRPO, {"batch/tied_share": [0.9] * 10}, ["Most groups tie"]),
        (GRPO, {"batch/tied_share": [0.5] * 10 + [1]}, []),
        (GRPO, {"batch/filtered_prompts_pct": [0] * 3, "val/advantages_max": [0] * 3}, ["Every group ties"]),
        (GRPO, {"tools/buy/failure_rate": {0: 1, 7: 1}}, ["The tool buy always fails"]),
        (GRPO, {"tools/buy/failure_rate": [0.5, 1, 1], "tools/malformed/failure_rate": [1] * 9}, []),
        (GRPO, {"batch/error_rate": [0, 0.1, 0, 0, 0]}, ["Scoring often fails"]),
        (GRPO, {LOSS: np.linspace(1.9, 9.9, 40).tolist()}, []),  # a policy's loss says nothing of the kind
        (SFT, {LOSS: noisy(np.linspace(1.9, 9.9, 40))}, ["The loss is diverging"]),
        (SFT, {LOSS: [1.9, 2.0, 6.0, 9.9]}, ["The loss is diverging"]),
        (SFT, {LOSS: noisy(np.linspace(5, 1, 40), np.linspace(1, 3, 20))}, ["The loss is diverging"]),
        (SFT, {LOSS: [*noisy(np.linspace(5, 1, 40), noise=0.3), float("nan")]}, []),
        (SFT, {"eval/loss": {0: 2.0, 10: 1.0, 20: 1.2}}, ["The held-out loss is rising"]),
    ],
)
def test_what_a_runs_curves_are_found_to_show(config, curves, titles):
    found = warnings_of(rows_of(curves), config)
    assert [warning.title for warning in found] == titles
    assert all(warning.metric in curves for warning in found)


def test_a_collapse_is_told_once_within_a_few_steps_and_says_where_to_go_back_to():
    said = said_live({REWARD: noisy(RISE, [0.8] * 70, [0.2] * 40)})
    assert [warning.title for _, warning in said] == ["The reward is falling", "The reward has collapsed"]
    step, warning = said[0]
    assert 100 < step <= 105 and 30 <= warning.step < 100 and f"--step {warning.step}`" in warning.text


@pytest.mark.parametrize("seed", range(10))
def test_noise_alone_gives_no_warning_at_any_step(seed):
    rewards = np.random.default_rng(seed).binomial(16, 0.2, 200) / 16
    assert said_live({REWARD: rewards.tolist()}) == []


def test_a_warning_is_given_again_only_after_it_has_long_been_gone():
    failures = [1] * 9 + [0] + [1] * 9 + [0] * (QUIET_STEPS + 1) + [1] * 5
    assert [step for step, _ in said_live({"tools/buy/failure_rate": failures})] == [0, len(failures) - 1]


def test_skipped_updates_are_reported_and_a_long_stretch_of_them_stops_the_run():
    nearly = [1] * (MAX_SKIPPED_STEPS - 1)
    said = said_live({"optim/skipped_updates": [*nearly, 0, *nearly]})
    assert [warning.text.split()[0] for _, warning in said] == ["1", "2", "4", "8", "16"]
    with pytest.raises(RunError, match=r"Steps 10 to 19 .* not finite"):
        said_live({"optim/skipped_updates": [*nearly, 0, *nearly, 1]})


@pytest.mark.parametrize(("lag", "cause"), [(0, "same weights"), (4, "--async_steps")])
def test_a_growing_logprob_gap_is_reported_with_its_likely_cause_each_time_it_doubles(lag, cause):
    gaps = [0.02] * 5 + [3.0] + [0.02] * 5 + [0.15] * 9 + [0.19] * 9 + [0.35] * 9
    said = [warning.text for _, warning in said_live({GAP: gaps, "num_steps_off_policy": [lag] * len(gaps)})]
    assert [("0.15" in text, "0.35" in text) for text in said] == [(True, False), (False, True)]
    assert all(cause in text for text in said)


def test_the_time_left_follows_the_latest_steps_and_forgets_the_first():
    assert seconds_left([], 10) is None and seconds_left([60], 10) == 600
    assert seconds_left([60, 2, 4], 10) == 30 and seconds_left([1] * 500 + [3] * 50, 10) == 30
    assert list(map(duration, (5, 600, 3599, 3 * 86400))) == ["5 s", "10 min", "1 h 0 min", "3 d 0 h"]
