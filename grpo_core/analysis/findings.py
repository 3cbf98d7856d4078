"""The warnings that take a run's samples to see. Those that its metrics show are in `tracking.warnings`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from grpo_core.analysis.curves import Curve

MIN_STEPS = 10
"""For a trend."""


@dataclass(frozen=True)
class Finding:
    title: str
    text: str
    chart: str = ""
    """The curve that shows it, if any does."""
    step: int | None = None
    """Where to start reading."""


FEWER_TIES = Finding(
    "Easy and hard prompts are sampled less",
    "The run skips prompts that tie. Its reward curve allows for that. "
    "The other training curves cover only the stored samples, so judge progress on held-out prompts.",
    "pass_1",
)


def findings_of(curves: Mapping[str, Curve], reward_changes: Sequence[int]) -> list[Finding]:
    found = [*_trends(curves), *_levels(curves)]
    if reward_changes:
        steps = ", ".join(map(str, reward_changes[:10]))
        text = (
            f"Their settings or code changed at step {steps}, so earlier rewards may not compare with later."
        )
        found.append(Finding("The rewards changed during the run", text, "reward", reward_changes[0]))
    return found


def _moved(curves: Mapping[str, Curve], name: str) -> tuple[float, float]:
    """The means of the first and last fifth. NaN, which passes no test, unless they differ beyond noise."""
    if name in curves and len(curves[name].values) >= MIN_STEPS:
        first, last = curves[name].ends()
        # From one step to the next a trend adds little, so the differences measure the noise.
        noise = np.sqrt(np.mean(np.diff(curves[name].values) ** 2) / len(first))
        if abs(last.mean() - first.mean()) > 3 * noise:
            return first.mean(), last.mean()
    return np.nan, np.nan


def _lately(curves: Mapping[str, Curve], name: str) -> float:
    return curves[name].ends()[1].mean() if name in curves else np.nan


def _trends(curves: Mapping[str, Curve]) -> Iterator[Finding]:
    first, last = _moved(curves, "truncated")
    if last > first + 0.05:
        text = f"The share of responses cut off by the length limit went from {first:.0%} to {last:.0%}."
        yield Finding(
            "Truncation is rising", f"{text} Look for loops, or raise response_length.", "truncated"
        )
    elif (last := _lately(curves, "truncated")) > 0.25:
        text = f"Lately {last:.0%} hit the length limit. Raise response_length, or check the stop tokens."
        yield Finding("Many responses are cut off", text, "truncated")

    name = "entropy" if "entropy" in curves else "surprisal"
    first, last = _moved(curves, name)
    if last > first * 2 + 0.1:
        text = (
            f"It went from {first:.2f} to {last:.2f} nats a token. Check whether late responses are coherent."
        )
        yield Finding("Entropy is climbing", text, name)

    collapses = list(_collapses(curves, name))
    # Responses that are right are bound to be alike, and no setting would mend that.
    if collapses and (solved := _lately(curves, "pass_1")) > 0.8:
        text = f"Lately {solved:.0%} are solved, in much the same words. To learn more, use harder prompts."
        yield Finding("The training prompts have become easy", text, "pass_1")
    else:
        yield from collapses


def _collapses(curves: Mapping[str, Curve], entropy: str) -> Iterator[Finding]:
    first, last = _moved(curves, "diversity")
    if last < first / 2:
        text = f"A group's responses are growing alike: their diversity fell from {first:.2f} to {last:.2f}."
        yield Finding("Diversity is collapsing", f"{text} Equal responses teach nothing.", "diversity")

    first, last = _moved(curves, entropy)
    if last < first / 4:
        text = f"It went from {first:.2f} to {last:.2f} nats a token."
        advice = "To keep exploring, raise clip_higher or beta, or lower learning_rate."
        yield Finding("Entropy is collapsing", f"{text} {advice}", entropy)


def _levels(curves: Mapping[str, Curve]) -> Iterator[Finding]:
    values = curves["length_correlation"].values if "length_correlation" in curves else np.empty(0)
    if len(values) >= MIN_STEPS and abs(mean := values[len(values) // 2 :].mean()) > 0.4:
        text = (
            f"Within a group, {'longer' if mean > 0 else 'shorter'} responses score higher: the correlation "
            f"is {mean:+.2f} over the second half of the run. Check that you mean to reward that."
        )
        yield Finding("The reward tracks length", text, "length_correlation")

    if "pass_k" in curves and not curves["pass_k"].values.any():
        text = (
            "The pass rates and the prompts' verdicts count only the full score, so go by the reward instead."
        )
        yield Finding("No sample has the full score", text, "pass_1")
