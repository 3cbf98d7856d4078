"""Collects a step's timings and metrics, and tells the run folder, the trackers and the log."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from grpo_core.run.setup import RunSetup
from grpo_core.store.metrics import MetricsTable
from grpo_core.tracking.trackers import Trackers

logger = logging.getLogger("grpo")

_WAITS = ("time/generate", "time/score", "time/filter")
_TIMES = (*_WAITS, "time/training", "time/weight_sync", "time/evaluate", "time/checkpoint", "time/export")


class Journal:
    def __init__(self, setup: RunSetup, trackers: Trackers) -> None:
        self._setup, self._trackers = setup, trackers
        self._table = MetricsTable(setup.folder.storage)
        self._step: dict[str, float] = {}
        self._sampled_tokens = self._trained_tokens = 0.0
        self._started = self._step_started = time.monotonic()

    def begin_training(self) -> None:
        self._started = time.monotonic()
        self._progress(self._setup.checkpointed_steps, "Training.", status="")

    def begin_step(self) -> None:
        self._step = dict.fromkeys(_TIMES, 0.0)
        self._step_started = time.monotonic()

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self._add(f"time/{name}", time.monotonic() - started)

    def note_training(self, metrics: dict[str, float]) -> None:
        self._step.update(metrics)

    def note_sync(self, sampled_tokens: int) -> None:
        """`sampled_tokens` counts from the start of the engines."""
        self._add("engine_tokens", sampled_tokens - self._sampled_tokens)
        self._sampled_tokens = sampled_tokens

    def has_evaluation(self, version: int) -> bool:
        return "eval/stop_rate" in self._table.row(version)

    def record(self, step: int, metrics: dict[str, float]) -> None:
        self._table.record(step, metrics)
        self._trackers.log(step, metrics)

    def end_step(self, step: int) -> None:
        """A step that is being caught up on keeps the metrics of its first time."""
        now, metrics = time.monotonic(), self._step
        seconds = now - self._step_started
        self._trained_tokens += metrics["learner_loss_tokens"]
        speed = metrics["batch/generated_tokens"] / seconds
        metrics["time/total"] = seconds
        metrics["time/trainer_waiting_for_data"] = sum(metrics[name] for name in _WAITS)
        metrics["val/actor_tokens_per_second"] = speed
        metrics["learner_tokens_per_second_overall"] = self._trained_tokens / (now - self._started)
        if "time/total" not in self._table.row(step):
            self.record(step, metrics)

        status = f"reward {metrics['unfiltered_scores']:.2f}, {speed:,.0f} tokens/s"
        if step < self._setup.stored_steps:
            status = "caught up from stored rollouts"
        total = self._setup.config.num_training_steps
        self._progress(step + 1, f"Step {step} ({step + 1}/{total}): {status} ({seconds:.1f} s)", status)
        if metrics["optim/skipped_updates"]:
            logger.warning("Step %d skipped an update, because its gradient was not finite.", step)

    def _add(self, name: str, amount: float) -> None:
        self._step[name] = self._step.get(name, 0.0) + amount

    def _progress(self, done: int, line: str, status: str) -> None:
        logger.info(line, extra={"progress": (done, self._setup.config.num_training_steps, status)})
