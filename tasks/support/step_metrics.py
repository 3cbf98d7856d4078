"""Collects a step's timings and metrics, and tells the run folder, the trackers and the log."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from grpo_core.run.setup import RunSetup
from grpo_core.store.metrics import HELD_OUT_SIGNS, MetricsTable, best_version, read_rows
from grpo_core.tracking.time_left import duration, seconds_left
from grpo_core.tracking.trackers import Trackers
from grpo_core.tracking.warnings import LiveWarnings
from grpo_tasks.support.alerts import Alerts

logger = logging.getLogger("grpo")

_TASKS = ("generate", "score", "filter", "training", "weight_sync", "evaluate", "checkpoint", "export")


class StepMetrics:
    def __init__(self, setup: RunSetup, trackers: Trackers, alerts: Alerts, first_step: int) -> None:
        self._setup, self._trackers, self._alerts = setup, trackers, alerts
        self._table = MetricsTable(setup.folder.storage)
        rows = read_rows(setup.folder.storage)
        self._warnings = LiveWarnings(
            rows, setup.config, is_replay=bool(setup.origin and setup.origin.replay)
        )
        self._evaluations = [row for row in rows if HELD_OUT_SIGNS.keys() & row]
        self._step_seconds = [row["time/total"] for row in rows if "time/total" in row]
        self.step = first_step - 1  # what comes before the first step belongs to none
        self._pending: defaultdict[int, dict[str, float]] = defaultdict(
            lambda: {f"time/{task}": 0.0 for task in _TASKS}
        )
        self._trained_tokens = 0.0
        self._started = self._step_started = time.monotonic()

    def begin(self) -> None:
        self.step += 1
        if (stored := self._setup.stored_steps) and self._setup.objective.trains:
            line = "Resuming from a checkpoint of %d steps, with %d more stored to catch up on."
            logger.info(line, self.step, stored - self.step)
        self._started = self._step_started = time.monotonic()
        if self._setup.objective.trains:
            self._progress(self.step, "Training.", status="")

    @contextmanager
    def timed(self, task: str, step: int | None = None) -> Iterator[None]:
        """`step` is for work that runs ahead of the step being trained."""
        metrics, started = self._pending[self.step if step is None else step], time.monotonic()
        if task == "training":
            metrics["time/trainer_waiting_for_data"] = started - self._step_started
        try:
            yield
        finally:
            metrics[f"time/{task}"] += time.monotonic() - started

    def note(self, metrics: dict[str, float], step: int | None = None) -> None:
        self._pending[self.step if step is None else step].update(metrics)

    def has_evaluation(self, version: int) -> bool:
        row = self._table.row(version)
        return "eval/loss" in row or ("eval/stop_rate" in row and version in self._setup.folder.evaluations)

    def is_best(self, version: int) -> bool:
        """Also when catching up, so that a best checkpoint which a crash cut short is saved again."""
        return version == best_version(self._evaluations)

    def flush(self) -> None:
        """Store what is known of the step so far."""
        if "lr" in self._pending[self.step] and "time/total" not in self._table.row(self.step):
            self._table.record(self.step, self._pending[self.step])

    def record(self, step: int, metrics: dict[str, float]) -> None:
        self._table.record(step, metrics)
        self._trackers.log(step, metrics)
        self._warnings.add(step, metrics)
        if HELD_OUT_SIGNS.keys() & metrics:
            self._evaluations.append({"step": step, **metrics})

    def end_step(self) -> dict[str, float]:
        """Returns the step's metrics, with those of an evaluation that followed it.

        A step that is being caught up on keeps the stored metrics of its first time.
        """
        step, metrics, now = self.step, self._pending.pop(self.step), time.monotonic()
        seconds = now - self._step_started
        self.step, self._step_started = step + 1, now
        objective, is_new = self._setup.objective, step >= self._setup.stored_steps
        pauses = sum(metrics[f"time/{task}"] for task in ("evaluate", "checkpoint", "export"))
        metrics["time/total"] = seconds
        metrics[objective.speed_metric] = metrics[objective.tokens_metric] / (seconds - pauses)
        if objective.trains:
            self._trained_tokens += metrics["learner_loss_tokens"]
            metrics["learner_tokens_per_second_overall"] = self._trained_tokens / (now - self._started)
        if "time/total" not in self._table.row(step):
            self.record(step, metrics)
        if is_new:
            self._step_seconds.append(seconds)

        status = self._status(metrics) if is_new else "caught up from stored rollouts"
        total = self._setup.total_steps
        self._progress(step + 1, f"Step {step} ({step + 1}/{total}): {status} ({seconds:.1f} s)", status)
        if is_new and objective.trains:  # an old step would stop every resume
            for warning in self._warnings.new_at(step):
                self._alerts.warn(warning)
        evaluation = next((row for row in self._evaluations[-1:] if row["step"] == step + 1), {})
        return metrics | {name: value for name, value in evaluation.items() if name.startswith("eval/")}

    def _status(self, metrics: dict[str, float]) -> str:
        parts = [self._setup.objective.summary(metrics)]
        if "lr" in metrics:
            parts.append(f"lr {metrics['lr']:.2e}")
        if left := seconds_left(self._step_seconds, self._setup.total_steps - self.step):
            parts.append(f"{duration(left)} left")
        return ", ".join(parts)

    def _progress(self, done: int, line: str, status: str) -> None:
        logger.info(line, extra={"progress": (done, self._setup.total_steps, status)})
