"""What tasks pass to each other: one handle on the run, and small references to its steps."""

import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from grpo_core.cluster.team import Team, start_team
from grpo_core.run.setup import RunSetup
from grpo_core.store.metrics import MetricsTable
from grpo_core.tracking.trackers import Trackers, open_trackers

logger = logging.getLogger("grpo")


@dataclass(frozen=True)
class Batch:
    """A step's groups so far. With none missing, the step is committed."""

    step: int
    rounds: int = 0
    missing: int = 0


@dataclass(frozen=True)
class Weights:
    """The policy after `version` steps."""

    version: int


class Run:
    """Not a dataclass, because Prefect would walk through all of its fields at every task."""

    def __init__(self, setup: RunSetup, team: Team, trackers: Trackers) -> None:
        self.setup, self.config, self.team = setup, setup.config, team
        self._trackers = trackers
        self._table = MetricsTable(setup.folder.storage)
        self._step_metrics: dict[str, float] = {}
        self._seconds: Counter[str] = Counter()
        self._started = self._step_started = time.monotonic()
        self._tokens = 0.0

    def is_due(self, every: int, weights: Weights) -> bool:
        """Every so many steps, and after the last."""
        version = weights.version
        return (
            every > 0 and version > 0 and (version % every == 0 or version == self.config.num_training_steps)
        )

    def needs_evaluation(self, weights: Weights) -> bool:
        options = self.config.evaluation
        due = self.is_due(options.local_eval_every, weights) if weights.version else options.eval_on_step_0
        return (
            due
            and bool(self.setup.inputs.eval_prompts)
            and "eval/stop_rate" not in self._table.row(weights.version)
        )

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self._seconds[f"time/{name}"] += time.monotonic() - started  # type: ignore[assignment]

    def note(self, metrics: dict[str, float]) -> None:
        """Hold the step's metrics until it ends."""
        self._step_metrics = metrics

    def record(self, step: int, metrics: dict[str, float]) -> None:
        self._table.record(step, metrics)
        self._trackers.log(step, metrics)

    def end_step(self, step: int) -> None:
        """A step that is being caught up on keeps the metrics of its first time."""
        now = time.monotonic()
        seconds, self._step_started = now - self._step_started, now
        self._tokens += self._step_metrics["learner_loss_tokens"]
        metrics = self._step_metrics | self._seconds
        metrics |= {
            "time/total": seconds,
            "time/trainer_waiting_for_data": sum(
                self._seconds[f"time/{t}"] for t in ("generate", "score", "filter")
            ),
            "val/actor_tokens_per_second": metrics["batch/generated_tokens"] / seconds,
            "learner_tokens_per_second_overall": self._tokens / (now - self._started),
        }
        self._seconds.clear()
        if "time/total" not in self._table.row(step):
            self.record(step, metrics)
        done, total = step + 1, self.config.num_training_steps
        status = f"reward {metrics['unfiltered_scores']:.2f}, {metrics['val/actor_tokens_per_second']:,.0f} tokens/s"
        if step < self.setup.stored_steps:
            status = "caught up from stored rollouts"
        logger.info(
            "Step %d of %d: %s (%.1f s)",
            done,
            total,
            status,
            seconds,
            extra={"progress": (done, total, status)},
        )


@contextmanager
def start_run(setup: RunSetup) -> Iterator[Run]:
    with open_trackers(setup.config, setup.folder.url) as trackers, start_team(setup) as team:
        progress = (setup.checkpointed_steps, setup.config.num_training_steps, "")
        logger.info("Training for %d steps.", progress[1] - progress[0], extra={"progress": progress})
        yield Run(setup, team, trackers)
