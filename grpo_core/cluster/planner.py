"""The plan in force, which gets leaner if memory runs out in spite of it."""

import logging
import threading
from collections.abc import Callable

from grpo_core.planning.plan import Plan

logger = logging.getLogger("grpo")

MOST_SETBACKS = 16  # by then it is planning for a tenth of the memory


class Planner:
    """`plan_after` takes the number of setbacks. Actors read `plan` each time that they are started."""

    def __init__(self, plan_after: Callable[[int], Plan]) -> None:
        self._plan_after, self._setbacks, self._lock = plan_after, 0, threading.Lock()
        self.plan = plan_after(0)

    def take_leaner_way(self, reason: str) -> bool:
        """Returns whether there was one."""
        if self.plan.layout.on_gpu and "low on memory" in reason:
            return False  # the host ran out, and a leaner way would take more of it
        with self._lock:
            while self._setbacks < MOST_SETBACKS:
                self._setbacks += 1
                leaner = self._plan_after(self._setbacks)
                if _choices(leaner) != _choices(self.plan):
                    self.plan = leaner
                    logger.warning("Memory ran out, so the run goes on with %s. %s", leaner, reason)
                    return True
        return False


def _choices(plan: Plan) -> tuple[object, ...]:
    return plan.way, plan.rows, plan.engine
