"""What tasks pass to each other: one handle on the run, and small references to its steps."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from contextvars import copy_context
from dataclasses import dataclass

from grpo_core.cluster.team import Team, start_team
from grpo_core.run.setup import RunSetup
from grpo_core.tracking.trackers import open_trackers
from grpo_tasks.journal import Journal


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

    def __init__(self, setup: RunSetup, team: Team, journal: Journal) -> None:
        self.setup, self.config, self.team, self.journal = setup, setup.config, team, journal
        self._collector = ThreadPoolExecutor(1, "collect")

    def map_one_ahead(self, collect: Callable[[int], Batch], steps: Iterable[int]) -> Iterator[Batch]:
        """Like `map`, but each call starts, on another thread, before the previous result is handed out."""
        previous = None
        for step in steps:
            ready = previous.result() if previous else None
            previous = self._collector.submit(copy_context().run, collect, step)  # Prefect's run is in there
            if ready:
                yield ready
        if previous:
            yield previous.result()

    def close(self) -> None:
        """The other thread must be gone before Ray is: a call after `ray.shutdown` starts a new cluster."""
        self.team.stop_sampling()
        self._collector.shutdown()

    def is_final(self, weights: Weights) -> bool:
        return weights.version == self.config.num_training_steps

    def is_due(self, every: int, weights: Weights) -> bool:
        """Every so many steps, and after the last."""
        return every > 0 and (weights.version % every == 0 or self.is_final(weights))

    def needs_evaluation(self, weights: Weights) -> bool:
        options = self.config.evaluation
        due = self.is_due(options.local_eval_every, weights) if weights.version else options.eval_on_step_0
        return (
            due and bool(self.setup.inputs.eval_prompts) and not self.journal.has_evaluation(weights.version)
        )


@contextmanager
def start_run(setup: RunSetup) -> Iterator[Run]:
    with (
        open_trackers(setup.config, setup.folder.url) as trackers,
        start_team(setup) as team,
        closing(Run(setup, team, Journal(setup, trackers))) as run,
    ):
        yield run
