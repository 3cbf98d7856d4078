"""The rules of recovery. Nothing here waits, or knows of Ray."""

from dataclasses import dataclass

from grpo_core.common.errors import RunError
from grpo_core.planning.memory import MEMORY_ADVICE


@dataclass
class Heartbeat:
    """Counts silent checks, not seconds, so that a watcher which was itself frozen blames nobody."""

    timeout: float
    _silent_checks: int = 0

    @property
    def interval(self) -> float:
        """Seconds between checks."""
        return min(self.timeout / 10, 2.0)

    def is_gone(self, answered: bool) -> bool:
        """Call once an `interval`."""
        self._silent_checks = 0 if answered else self._silent_checks + 1
        return self._silent_checks * self.interval >= self.timeout


class FailureTracker:
    """A failure may be bad luck. A second one of the same part before the run has moved on is not."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[int, str]] = {}

    def add(self, part: str, role: str, step: int, reason: str) -> None:
        """Raises RunError if the run is to stop."""
        last_step, first = self._last.get(part, (None, ""))
        self._last[part] = (step, reason)
        if last_step == step:
            lines = [f"Step {step} has lost {part} twice, so the run stops.", first, reason]
            # The kernel kills a process that takes too much memory, and says nothing to it.
            lines.append(f"If memory ran out: {MEMORY_ADVICE[role]}")
            raise RunError("\n  ".join(lines))
