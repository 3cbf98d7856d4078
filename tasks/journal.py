"""Collects a step's timings and metrics, and tells the run folder, the trackers and the log."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from grpo_core.run.setup import RunSetup
from grpo_core.run.symptoms import GAP, Symptoms
from grpo_core.store.metrics import MetricsTable
from grpo_core.tracking.trackers import Trackers

logger = logging.getLogger("grpo")

_TASKS = ("generate", "score", "filter", "training", "weight_sync", "evaluate", "checkpoint", "export")


class Journal:
    def __init__(self, setup: RunSetup, trackers: Trackers, first_step: int) -> None:
        self._setup, self._trackers = setup, trackers
        self._table = MetricsTable(setup.folder.storage)
        self._symptoms = Symptoms(is_replay=setup.is_replay)
        self._step = first_step - 1  # what comes before the first step belongs to none
        self._pending: defaultdict[int, dict[str, float]] = defaultdict(
            lambda: {f"time/{task}": 0.0 for task in _TASKS}
        )
        self._trained_tokens = 0.0
        self._started = self._step_started = time.monotonic()

    def begin_training(self) -> None:
        self._step += 1
        if stored := self._setup.stored_steps:
            line = "Resuming from a checkpoint of %d steps, with %d more stored to catch up on."
            logger.info(line, self._step, stored - self._step)
        self._started = self._step_started = time.monotonic()
        self._progress(self._step, "Training.", status="")

    @contextmanager
    def timed(self, task: str, step: int | None = None) -> Iterator[None]:
        """`step` is for work that runs ahead of the step being trained."""
        metrics, started = self._pending[self._step if step is None else step], time.monotonic()
        if task == "training":
            metrics["time/trainer_waiting_for_data"] = started - self._step_started
        try:
            yield
        finally:
            metrics[f"time/{task}"] += time.monotonic() - started

    def note(self, metrics: dict[str, float]) -> None:
        self._pending[self._step].update(metrics)

    def has_evaluation(self, version: int) -> bool:
        row = self._table.row(version)
        return "eval/loss" in row or ("eval/stop_rate" in row and version in self._setup.folder.evaluations)

    def flush(self) -> None:
        """Store what is known of the step so far."""
        if "lr" in self._pending[self._step] and "time/total" not in self._table.row(self._step):
            self._table.record(self._step, self._pending[self._step])

    def record(self, step: int, metrics: dict[str, float]) -> None:
        self._table.record(step, metrics)
        self._trackers.log(step, metrics)

    def end_step(self) -> None:
        """A step that is being caught up on keeps the metrics of its first time."""
        step, metrics, now = self._step, self._pending.pop(self._step), time.monotonic()
        seconds = now - self._step_started
        self._step, self._step_started = step + 1, now
        self._trained_tokens += metrics["learner_loss_tokens"]
        pauses = sum(metrics[f"time/{task}"] for task in ("evaluate", "checkpoint", "export"))
        is_grpo = self._setup.config.is_grpo
        speed = metrics["batch/generated_tokens" if is_grpo else "batch/tokens"] / (seconds - pauses)
        metrics["time/total"] = seconds
        metrics["val/actor_tokens_per_second" if is_grpo else "tokens_per_second"] = speed
        metrics["learner_tokens_per_second_overall"] = self._trained_tokens / (now - self._started)
        if "time/total" not in self._table.row(step):
            self.record(step, metrics)

        status = (
            f"reward {metrics['unfiltered_scores']:.2f}"
            if is_grpo
            else f"loss {metrics['loss/total_avg']:.3f}"
        )
        status += f", {speed:,.0f} tokens/s"
        if self._setup.is_replay:
            status += f", logprob gap {metrics.get(GAP, 0):.3f}"
        if step < self._setup.stored_steps:
            status = "caught up from stored rollouts"
        total = self._setup.total_steps
        self._progress(step + 1, f"Step {step} ({step + 1}/{total}): {status} ({seconds:.1f} s)", status)
        if step >= self._setup.stored_steps:  # or the same step would stop every resume
            for warning in self._symptoms.check(step, metrics):
                logger.warning(warning)

    def _progress(self, done: int, line: str, status: str) -> None:
        logger.info(line, extra={"progress": (done, self._setup.total_steps, status)})
