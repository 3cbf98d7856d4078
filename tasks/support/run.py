"""What tasks pass to each other: one handle on the run, and small references to its steps."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from prefect.exceptions import Pause, TerminationSignal

from grpo_core.cluster.workers import Workers, start_workers
from grpo_core.common.errors import RunStopped
from grpo_core.common.threads import in_background
from grpo_core.run.claim import claim_run
from grpo_core.run.setup import RunSetup
from grpo_core.store.folder import export_name
from grpo_core.tracking.trackers import open_trackers
from grpo_tasks.support.alerts import Alerts
from grpo_tasks.support.early import early_head_start
from grpo_tasks.support.step_metrics import StepMetrics
from grpo_tasks.support.stopping import Stop

logger = logging.getLogger("grpo")

LAST_CHECKPOINT_SECONDS = 15  # Prefect kills a cancelled run after 30, and the actors have yet to be ended


@dataclass(frozen=True)
class Batch:
    """A step's groups so far. With none missing, the step is committed."""

    step: int
    rounds: int = 0
    missing: int = 0
    solved: str | None = None
    """If the step cannot be filled because the policy gets its prompts right: how that is known."""


@dataclass(frozen=True)
class Weights:
    """The policy after `version` steps."""

    version: int


class Run:
    """Not a dataclass, because Prefect would walk through all of its fields at every task."""

    def __init__(self, setup: RunSetup, workers: Workers, metrics: StepMetrics, stop: Stop) -> None:
        self.setup, self.config, self.objective = setup, setup.config, setup.objective
        self.workers, self.metrics, self.stop = workers, metrics, stop
        self.saves_checkpoints = self.objective.trains and self.config.checkpoints.checkpoint_state_freq > 0
        self.solved: str | None = None
        """Why the weights are final before the last step."""
        self._last_checkpoint_time = time.monotonic()

    def map_one_ahead(self, collect: Callable[[int], Batch], steps: Iterable[int]) -> Iterator[Batch]:
        """Like `map`, but each call starts, on another thread, before the previous result is handed out."""
        previous = None
        for step in steps:
            ready = previous.result() if previous else None
            previous = in_background("collect", partial(collect, step))
            if ready:
                yield ready
        if previous:
            yield previous.result()

    def checkpoint(self, version: int, wait: bool) -> None:
        self.metrics.flush()  # a resume from this checkpoint will not come back to the step
        self.workers.learners.checkpoint(version, wait)
        self._last_checkpoint_time = time.monotonic()

    def checkpoint_if_it_fits(self) -> None:
        """For a run that has been interrupted."""
        learners = self.workers.learners

        def save() -> None:
            if (step := learners.step_in_training) is not None:
                self.metrics.note(learners.train(step))  # joins the call that was interrupted
            self.checkpoint(learners.version, wait=True)

        if learners.manager.ready and self.saves_checkpoints:
            logger.info("Stopping, after a checkpoint if that takes under %d s.", LAST_CHECKPOINT_SECONDS)
            saving = in_background("last checkpoint", save)
            if futures.wait([saving], LAST_CHECKPOINT_SECONDS).not_done or saving.exception():
                logger.info("There is no new checkpoint. A resume catches up from the stored steps.")

    def is_final(self, weights: Weights) -> bool:
        return bool(self.solved) or weights.version == self.setup.total_steps

    def is_due(self, every: int, weights: Weights) -> bool:
        """Every so many steps, and after the last."""
        return every > 0 and (weights.version % every == 0 or self.is_final(weights))

    def needs_checkpoint(self, weights: Weights) -> bool:
        options, minutes = self.config.checkpoints, (time.monotonic() - self._last_checkpoint_time) / 60
        is_late = 0 < options.checkpoint_state_minutes <= minutes
        is_best = options.keep_best_checkpoint and self.metrics.is_best(weights.version)
        is_due = self.is_due(options.checkpoint_state_freq, weights)
        return self.saves_checkpoints and (is_due or is_late or is_best)

    def needs_sync(self, weights: Weights) -> bool:
        """While catching up, and after the last step, the engines need weights only to evaluate."""
        will_sample = weights.version >= self.setup.stored_steps and not self.is_final(weights)
        are_wanted = will_sample or self.needs_evaluation(weights)
        return self.objective.generates and self.objective.trains and are_wanted

    def needs_export(self, weights: Weights) -> bool:
        """Short of the end. It may have been made already, before a crash."""
        due = self.is_due(self.config.checkpoints.save_freq, weights) and not self.is_final(weights)
        done = f"{export_name(weights.version)}/config.json"
        has_trained = self.objective.trains and weights.version > 0
        return due and has_trained and not self.setup.folder.storage.exists(done)

    def needs_evaluation(self, weights: Weights) -> bool:
        every = self.config.evaluation.local_eval_every
        due = self.is_due(every, weights) if weights.version else self.objective.evaluates_at_start()
        held_out = self.setup.inputs.eval_prompts or self.setup.inputs.eval_examples
        return due and bool(held_out) and not self.metrics.has_evaluation(weights.version)


@contextmanager
def start_run(setup: RunSetup, alerts: Alerts, stop: Stop) -> Iterator[Run]:
    """Takes the run's lease, and starts its actors."""
    with (
        claim_run(setup) as (setup, lease),
        stop.heeding(lease),
        open_trackers(setup.config, setup.folder.url) as trackers,
        start_workers(setup, lease.lost, head_start=early_head_start(setup)) as workers,
    ):
        metrics = StepMetrics(setup, trackers, alerts, first_step=workers.learners.version)
        run = Run(setup, workers, metrics, stop)
        try:
            with alerts.of_stalls(lambda: max(metrics.step, 0)):
                yield run
        except (KeyboardInterrupt, TerminationSignal, Pause):
            stop.protect_clean_up()
            run.checkpoint_if_it_fits()
            raise
        except RunStopped:
            stop.protect_clean_up()
            raise
