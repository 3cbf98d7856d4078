"""A run's numbers by step, from its samples and its metrics, under the names that the report draws."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from grpo_core.analysis.scan import Scan
from grpo_core.analysis.stored_run import StoredRun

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
    "speed": "val/actor_tokens_per_second",
    **{
        f"time:{name}": f"time/{name}"
        for name in (*TIMES, "total", "score", "generation_waiting_for_trainer")
    },
}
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
    "learning_rate": "lr",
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


def curves_of(run: StoredRun, training: Scan, held_out: Scan) -> dict[str, Curve]:
    found: defaultdict[str, dict[int, float]] = defaultdict(dict)
    for step, numbers in training.steps.items():
        for name, value in numbers.items():
            found[name][step] = value
    for step, numbers in held_out.steps.items():
        for name in ("reward", "pass_1", "pass_k", "length"):
            found[f"eval_{name}"][step] = numbers[name]
    for name in sorted((name for name in found if name.startswith("part:")), key=len)[MAX_LINES:]:
        del found[name]
    if run.folder.require_record().holds_traces:  # traces hold neither versions nor rejected groups
        for name in ("lag", "lag_max", "trained", "tied_solved", "tied_unsolved", "masked", "error"):
            found.pop(name, None)

    for dataset in by_dataset(training.groups)["dataset"].to_pylist()[:MAX_LINES]:
        found[f"dataset:{dataset}"] = reward_by_step(training.groups, dataset)

    metrics = run.metrics()
    columns = _FROM_METRICS | (
        _of_episodes(metrics.column_names) if run.config.objective.samples else _SUPERVISED
    )
    for name, column in columns.items():
        if column in metrics.column_names:
            found[name] = dict(zip(metrics["step"].to_pylist(), metrics[column].to_pylist(), strict=True))

    return {name: curve for name, by_step in found.items() if len((curve := Curve.of(by_step)).steps)}


def _of_episodes(columns: Sequence[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for family, pattern in _EPISODES.items():
        matches = [match for column in sorted(columns) if (match := re.fullmatch(pattern, column))]
        found |= {f"{family}:{match[1]}": match[0] for match in matches[:MAX_LINES]}
    return found


def reward_by_step(groups: pa.Table, dataset: str) -> dict[int, float]:
    totals = _sums(groups.filter(pc.field("dataset") == dataset), "step", "reward", "scored")
    return {row["step"]: row["reward"] / row["scored"] for row in totals.to_pylist() if row["scored"]}


def by_dataset(groups: pa.Table) -> pa.Table:
    """Totals, with the largest data set first."""
    totals = _sums(
        groups, "dataset", "samples", "scored", "reward", "solved", "truncated", "trained", "tokens"
    )
    return totals.sort_by([("samples", "descending"), ("dataset", "ascending")])


def _sums(groups: pa.Table, key: str, *columns: str) -> pa.Table:
    totals = groups.group_by(key).aggregate([(column, "sum") for column in columns])
    return totals.rename_columns({f"{column}_sum": column for column in columns})
