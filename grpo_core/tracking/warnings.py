"""Trouble that raises no error, and shows only in the metrics of step after step.

The terminal, the alerts and the report all use these rules. docs/runs.md lists their thresholds.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grpo_core.common.errors import RunError
from grpo_core.config import RunConfig

MAX_SKIPPED_STEPS = 10
RECENT_STEPS = 5
QUIET_STEPS = 50  # before a warning that has gone away may be given again
HARMLESS_GAP = 0.1  # nats a token. bfloat16 kernels alone give 0.01 to 0.05.
GAP = "debug/vllm_vs_local_logprob_diff_mean"
_SKIPPED = "optim/skipped_updates"
_TOOL_FAILURES = re.compile(r"tools/(?!aggregate/|malformed/)(.+)/failure_rate")
_WATCHED = {
    GAP,
    _SKIPPED,
    "unfiltered_scores",
    "loss/total_avg",
    "num_steps_off_policy",
    "val/advantages_max",
}
_WATCHED |= {"eval/scores", "eval/scores_stderr", "eval/loss"}
_WATCHED |= {"batch/tied_share", "batch/filtered_prompts_pct", "batch/error_rate"}


@dataclass(frozen=True)
class RunWarning:
    title: str
    text: str
    metric: str
    """The one that shows it."""
    step: int
    """Where to look."""
    level: int = 0
    """It rises as the same trouble grows."""


def is_watched(metric: str) -> bool:
    return metric in _WATCHED or bool(_TOOL_FAILURES.fullmatch(metric))


class _History:
    """The finite values of each metric that a rule reads, by step."""

    def __init__(self, rows: Iterable[Mapping[str, Any]]) -> None:
        self.by_name: defaultdict[str, dict[int, float]] = defaultdict(dict)
        for row in rows:
            self.add(row["step"], row)

    def add(self, step: int, metrics: Mapping[str, float | None]) -> None:
        for name, value in metrics.items():
            if value is not None and is_watched(name) and math.isfinite(value):
                self.by_name[name][step] = value

    def __getitem__(self, name: str) -> tuple[list[int], NDArray[np.float64]]:
        by_step = self.by_name.get(name, {})
        steps = sorted(by_step)
        return steps, np.array([by_step[step] for step in steps], np.float64)


def warnings_of(
    rows: Iterable[Mapping[str, Any]], config: RunConfig, is_replay: bool = False
) -> list[RunWarning]:
    """What is wrong as of the last row. Each row has a `step`, and may have None for a metric."""
    return _judge(_History(rows), config, is_replay)


class LiveWarnings:
    """Gives each warning when it first holds, and again if it grows."""

    def __init__(self, rows: Iterable[Mapping[str, Any]], config: RunConfig, is_replay: bool = False) -> None:
        self._history, self._config, self._is_replay = _History(rows), config, is_replay
        self._given: dict[str, tuple[int, int]] = {}  # by title: its highest level, and when it last held
        self._skipped_in_a_row = 0

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        self._history.add(step, metrics)

    def current(self) -> list[RunWarning]:
        return _judge(self._history, self._config, self._is_replay)

    def new_at(self, step: int) -> list[RunWarning]:
        """Call it once for each new step. Raises RunError if the run has stopped learning."""
        was_skipped = self._history.by_name[_SKIPPED].get(step)
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if was_skipped else 0
        if self._skipped_in_a_row == MAX_SKIPPED_STEPS:
            raise RunError(
                f"Steps {step - MAX_SKIPPED_STEPS + 1} to {step} all had a loss or gradient that was not "
                "finite. The policy has probably diverged, and needs a lower --learning_rate. "
                "A GRPO run can go back with `grpo train --from RUN --step N`."
            )
        if step % (1 + step // 2000):  # the rules read the whole history, which must not slow a long run
            return []
        self._given = {title: given for title, given in self._given.items() if step - given[1] <= QUIET_STEPS}
        new = []
        for warning in self.current():
            level, _ = self._given.get(warning.title, (-1, step))
            new += [warning] * (warning.level > level)
            self._given[warning.title] = max(level, warning.level), step
        return new


def _judge(history: _History, config: RunConfig, is_replay: bool) -> list[RunWarning]:
    if not config.objective.samples:
        return [*_diverging_loss(history), *_held_out_loss(history), *_skipped_updates(history)]
    return [
        *_falling_reward(history),
        *_held_out_reward(history),
        *(() if config.filters.custom_advantage else _ties(history)),
        *_failing_tools(history),
        *_failing_scores(history),
        *_gap(history, is_replay),
        *_skipped_updates(history),
    ]


def _fall(values_N: NDArray[np.float64]) -> tuple[int, float, float] | None:
    """The middle and mean of the highest stretch, and the mean of the last, if noise cannot explain that."""
    if len(values_N) < 10:
        return None
    width = min(max(len(values_N) // 5, 3), 20)
    means_M = np.convolve(values_N, np.full(width, 1 / width), "valid")
    # From one step to the next a trend adds little, so the differences measure the noise. The largest is
    # left out, since it may be the collapse itself.
    noise = np.sqrt(np.sort(np.diff(values_N) ** 2)[:-1].mean() / width)
    peak = int(means_M.argmax())
    # The highest of many stretches is high by chance, and a live run is tested at every step.
    return (
        (peak + width // 2, means_M[peak], means_M[-1]) if means_M[peak] - means_M[-1] > 5 * noise else None
    )


def _falling_reward(history: _History) -> Iterator[RunWarning]:
    steps, rewards_N = history["unfiltered_scores"]
    if not (fall := _fall(rewards_N)):
        return
    index, peak, last = fall
    if peak - last > abs(peak) / 10:
        title = "The reward has collapsed" if peak - last > abs(peak) / 2 else "The reward is falling"
        text = (
            f"It was {peak:.3g} around step {steps[index]}, and is now {last:.3g}. "
            f"Go back with `grpo train --from RUN --step {steps[index]}`, and a lower --learning_rate."
        )
        yield RunWarning(title, text, "unfiltered_scores", steps[index])


def _diverging_loss(history: _History) -> Iterator[RunWarning]:
    steps, losses_N = history["loss/total_avg"]
    if fall := _fall(-losses_N):
        index, lowest, last = fall[0], -fall[1], -fall[2]
    elif len(losses_N) >= 4 and (last := losses_N[-2:].min()) > 2 * (lowest := losses_N[:2].max()):
        index = 0  # so steep that it passes for noise, or too soon to measure that
    else:
        return
    if last > 1.25 * lowest + 0.1:
        text = (
            f"It was {lowest:.3g} around step {steps[index]}, and is now {last:.3g}. Lower --learning_rate."
        )
        yield RunWarning("The loss is diverging", text, "loss/total_avg", steps[index])


def _held_out_reward(history: _History) -> Iterator[RunWarning]:
    versions, rewards_V = history["eval/scores"]
    if len(versions) < 2:
        return
    at, best, last = versions[rewards_V.argmax()], rewards_V.max(), rewards_V[-1]
    errors = history.by_name["eval/scores_stderr"]
    noise = math.hypot(errors.get(at, 0), errors.get(versions[-1], 0))
    if best - last > max(abs(best) / 10, 2 * noise):
        text = f"It was {best:.3g} after {at} steps, and is {last:.3g} after {versions[-1]}."
        text += " `grpo export RUN --step best` gives the best checkpoint." * bool(at)
        yield RunWarning("The held-out reward has fallen from its best", text, "eval/scores", at)
        return
    steps, training_N = history["unfiltered_scores"]
    between_N = training_N[np.searchsorted(steps, versions[0]) : np.searchsorted(steps, versions[-1])]
    if last <= rewards_V[0] and (rise := _fall(-between_N)):
        text = (
            f"The training reward rose from {-rise[1]:.3g} to {-rise[2]:.3g}, while the held-out reward went "
            f"from {rewards_V[0]:.3g} to {last:.3g}. Look for memorised answers or a gamed reward."
        )
        yield RunWarning("Held-out prompts do not improve", text, "eval/scores", versions[-1])


def _held_out_loss(history: _History) -> Iterator[RunWarning]:
    versions, losses_V = history["eval/loss"]
    if versions and losses_V[-1] > 1.05 * losses_V.min():
        at = versions[losses_V.argmin()]
        text = (
            f"It was {losses_V.min():.3g} after {at} steps, and is {losses_V[-1]:.3g} after {versions[-1]}. "
            "Train less, or on more data."
        )
        yield RunWarning("The held-out loss is rising", text, "eval/loss", at)


def _ties(history: _History) -> Iterator[RunWarning]:
    steps, shares_N = history[metric := "batch/tied_share"]
    if not steps:  # format 1 counted only the groups that were filtered out
        steps, percents_N = history[metric := "batch/filtered_prompts_pct"]
        largest = history.by_name["val/advantages_max"]
        shares_N = np.where([largest.get(step) == 0 for step in steps], 1, percents_N / 100)
    if len(steps) >= 3 and shares_N[-3:].min() == 1:
        title, share, since = "Every group ties", 1.0, steps[-3]
    elif len(steps) >= 10 and (share := shares_N[-10:].mean()) > 0.75:
        title, since = "Most groups tie", steps[-10]
    else:
        return
    text = (
        f"Since step {since}, the samples have had equal rewards in {share:.0%} of groups, which teach "
        "nothing. If they all fail, check the reward and --response_length. If they all pass, use harder "
        "prompts."
    )
    yield RunWarning(title, text, metric, since)


def _failing_tools(history: _History) -> Iterator[RunWarning]:
    for match in filter(None, map(_TOOL_FAILURES.fullmatch, sorted(history.by_name))):
        steps, rates_N = history[match[0]]
        if rates_N[-RECENT_STEPS:].min() == 1:
            since = steps[np.flatnonzero(rates_N < 1).max(initial=-1) + 1]
            text = f"Since step {since}, no call has succeeded. If its own code raised, train.log says where."
            yield RunWarning(f"The tool {match[1]} always fails", text, match[0], since)


def _failing_scores(history: _History) -> Iterator[RunWarning]:
    steps, rates_N = history["batch/error_rate"]
    if len(steps) >= RECENT_STEPS and (share := rates_N.mean()) > 0.01:
        text = f"{share:.1%} of samples have no reward. The error column of rollouts says why."
        yield RunWarning("Scoring often fails", text, "batch/error_rate", steps[rates_N.argmax()])


def _gap(history: _History, is_replay: bool) -> Iterator[RunWarning]:
    steps, gaps_N = history[GAP]
    if len(steps) < RECENT_STEPS or (gap := np.median(gaps_N[-RECENT_STEPS:])) <= HARMLESS_GAP:
        return
    if is_replay:
        cause = "The replay has drifted from the policy that sampled its rollouts, which now teach it less."
    elif (lag := history.by_name["num_steps_off_policy"].get(steps[-1], 0)) >= 0.5:
        cause = (
            f"The samples are {lag:.1f} steps old, so the policy is probably moving too fast for that: "
            "lower --learning_rate or --async_steps."
        )
    else:
        cause = (
            "Both have the same weights, so they compute them differently: try --model_dtype float32, "
            "--vllm_enforce_eager or --engine builtin to find out which is wrong."
        )
    text = f"At step {steps[-1]}, engine and learner logprobs differ by {gap:.2f} a token. {cause}"
    doublings = int(math.log2(gap / HARMLESS_GAP))
    yield RunWarning("The learner is far from the policy that sampled", text, GAP, steps[-1], doublings)


def _skipped_updates(history: _History) -> Iterator[RunWarning]:
    steps, counts_N = history[_SKIPPED]
    if count := int(counts_N.sum()):
        last = steps[np.flatnonzero(counts_N)[-1]]
        text = f"{count} had a loss or gradient that was not finite, most recently in step {last}."
        yield RunWarning("Updates were skipped", text, _SKIPPED, last, level=count.bit_length())
