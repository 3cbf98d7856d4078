"""A run's numbers by step, from its samples and its metrics, under the names that the page draws."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from grpo_core.analysis.scan import StepTotals
from grpo_core.analysis.stored_run import Split, StoredRun

MAX_LINES = 10
"""Of data sets, and of the reward's parts."""
TIMES = ("trainer_waiting_for_data", "training", "weight_sync", "evaluate", "checkpoint", "export")
"""The parts of a step that follow one another. Generation and scoring show as the trainer's wait."""
_FROM_METRICS = {
    "entropy": "policy/entropy_avg",
    "kl": "objective/kl2_avg",
    "gap": "debug/vllm_vs_local_logprob_diff_mean",
    "grad_norm": "optim/grad_norm",
    "skipped": "optim/skipped_updates",
    "clipped": "policy/clipfrac_avg",
    "learning_rate": "lr",
    **{f"agent_{name}": f"agent/{name}" for name in ("calls", "segments", "failure_rate")},
    "speed": "val/actor_tokens_per_second",
    **{
        f"time:{name}": f"time/{name}"
        for name in (*TIMES, "total", "score", "generation_waiting_for_trainer")
    },
}
_FROM_SAMPLES = (
    *((start, "reward") for start in ("scores", "unfiltered_scores", "eval/scores")),
    ("eval/pass_at", "pass_1"),
    ("batch/", "tied_solved"),
)
"""How the names of some metrics start, and the curve that is worked out from the samples in their place."""
_EPISODES = {
    "env": "env/(.+)",
    "eval_env": "eval/env/(.+)",
    "calls": "tools/(?!aggregate/)(.+)/avg_calls_per_rollout",
    "failures": "tools/(?!aggregate/|malformed/)(.+)/failure_rate",
    "call_seconds": "tools/(?!aggregate/|malformed/)(.+)/avg_runtime",
}
_SUPERVISED = {
    "loss": "loss/total_avg",
    "eval_loss": "eval/loss",
    "cross_entropy": "loss/cross_entropy",
    "teacher_kl": "loss/teacher_kl",
    "top_k_mass": "teacher/top_k_mass",
    "eval_accuracy": "eval/accuracy",
    "training_speed": "tokens_per_second",
    **{name: f"rewards/{name}" for name in ("accuracy", "chosen", "rejected")},
}


@dataclass(frozen=True, eq=False)
class Curve:
    steps: NDArray[np.float64]
    values: NDArray[np.float64]

    @classmethod
    def of(cls, by_step: Mapping[int, float | None]) -> Self:
        """Leaves out the steps that have no finite value."""
        steps, values = np.array(sorted(by_step.items()), np.float64).reshape(-1, 2).T
        return cls(steps[np.isfinite(values)], values[np.isfinite(values)])

    def ends(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The values of the first and the last fifth."""
        count = max(len(self.values) // 5, 1)
        return self.values[:count], self.values[-count:]

    def points(self, most: int) -> list[list[float]]:
        """Steps and values, each averaged over neighbours if there are too many."""
        starts = np.linspace(0, len(self.steps), min(most, len(self.steps)), endpoint=False).astype(int)
        sizes = np.diff(starts, append=len(self.steps))
        steps, values = (np.add.reduceat(axis, starts) / sizes for axis in (self.steps, self.values))
        return [steps.round().astype(int).tolist(), [float(f"{value:.4g}") for value in values]]


def curves_of(
    run: StoredRun, totals: Mapping[Split, Mapping[int, StepTotals]], metrics: pa.Table
) -> dict[str, Curve]:
    found: defaultdict[str, dict[int, float]] = defaultdict(dict)
    for step, one in totals["training"].items():
        for name, value in one.numbers.items():
            found[name][step] = value
    for step, one in totals["held-out"].items():
        for name in ("reward", "pass_1", "pass_k", "length"):
            found[f"eval_{name}"][step] = one.numbers[name]
    for name in sorted((name for name in found if name.startswith("part:")), key=len)[MAX_LINES:]:
        del found[name]
    if run.record.holds_traces:  # traces hold neither versions nor rejected groups
        for name in ("lag", "lag_max", "tied_solved", "tied_unsolved", "masked", "error"):
            found.pop(name, None)

    curves = {name: Curve.of(by_step) for name, by_step in found.items()}
    steps = metrics["step"].to_pylist()
    for name, column in _metric_columns(run, metrics.column_names).items():
        curves[name] = Curve.of(dict(zip(steps, metrics[column].to_pylist(), strict=True)))
    return {name: curve for name, curve in curves.items() if len(curve.steps)}


def is_drawn(metric: str) -> bool:
    is_named = metric in _FROM_METRICS.values() or metric in _SUPERVISED.values()
    return is_named or any(re.fullmatch(pattern, metric) for pattern in _EPISODES.values())


def curve_showing(run: StoredRun, metric: str) -> str:
    """The name of the curve that is nearest in meaning to a metric, or "" if none is."""
    names = [name for name, column in _metric_columns(run, [metric]).items() if column == metric]
    return next(iter(names), next((name for start, name in _FROM_SAMPLES if metric.startswith(start)), ""))


def _metric_columns(run: StoredRun, columns: Sequence[str]) -> dict[str, str]:
    """Those of `columns` that are drawn, by the name of their curve."""
    found = _FROM_METRICS | ({} if run.config.objective.samples else _SUPERVISED)
    for family, pattern in _EPISODES.items():
        matches = [match for column in sorted(columns) if (match := re.fullmatch(pattern, column))]
        found |= {f"{family}:{match[1]}": match[0] for match in matches[:MAX_LINES]}
    return {name: column for name, column in found.items() if column in columns}
