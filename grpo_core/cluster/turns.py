"""Taking turns on a GPU that cannot hold the learner and the engine at once.

An engine goes to sleep as soon as it has started, and only a weight sync wakes it. So it never samples with
old weights, and nothing else needs to know whether it is awake.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from grpo_core.cluster.actor_group import WorkerGroup
from grpo_core.cluster.planner import Planner
from grpo_core.common.errors import ProcessLost


class Turns:
    """Where both fit, a turn waits for nothing and does nothing."""

    engines: Callable[[], list[WorkerGroup]]
    """Those that are ready."""

    def __init__(self, planner: Planner, drain: bool) -> None:
        self._planner, self._drain = planner, drain
        self._locks = [threading.Lock() for _ in range(planner.plan.layout.engines)]  # one for each GPU

    @contextmanager
    def of_the_learner(self) -> Iterator[None]:
        """To start or to train. It leaves the GPU as empty as it can by itself."""
        with self.of_the_engines():
            self.send_to_sleep(self.engines())
            yield

    @contextmanager
    def of_the_engines(self, only: int | None = None) -> Iterator[None]:
        """For all to wake for a sync, or for `only` one to start."""
        with ExitStack() as held:
            for index, lock in enumerate(self._locks if self._planner.plan.way.takes_turns else ()):
                if only in (None, index):
                    held.enter_context(lock)
            yield

    def send_to_sleep(self, engines: list[WorkerGroup]) -> None:
        if self._planner.plan.way.takes_turns:
            calls = {engine: engine.submit("sleep", self._drain) for engine in engines}
            for engine, refs in calls.items():
                with suppress(ProcessLost):  # a dead one holds no memory
                    engine.wait_or_replace(f"the sleep of {engine.name}", refs)
