"""Taking turns on a GPU that cannot hold the learner and the engine at once.

An engine goes to sleep as soon as it has started, and only a weight sync wakes it. So it never samples with
old weights, and nothing else needs to know whether it is awake.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from grpo_core.cluster.actor_group import WorkerGroup
from grpo_core.cluster.planner import Planner
from grpo_core.common.errors import ProcessLost


class Turns:
    """Where both fit, a turn waits for nothing and does nothing."""

    engines: Callable[[], list[WorkerGroup]]
    """Those that are ready."""

    def __init__(self, planner: Planner, drain: bool) -> None:
        self._planner, self._drain, self._lock = planner, drain, threading.Lock()

    @contextmanager
    def of_the_learner(self) -> Iterator[None]:
        """To start or to train. It leaves the GPU as empty as it can by itself."""
        with self.of_the_engines():
            for engine in self.engines():
                with suppress(ProcessLost):  # a dead one holds no memory
                    self.send_to_sleep(engine)
            yield

    @contextmanager
    def of_the_engines(self) -> Iterator[None]:
        """To start, or to wake for a sync."""
        if self._planner.plan.way.takes_turns:
            with self._lock:
                yield
        else:
            yield

    def send_to_sleep(self, engine: WorkerGroup) -> None:
        if self._planner.plan.way.takes_turns:
            engine.wait_or_replace(f"the sleep of {engine.name}", engine.submit("sleep", self._drain))
