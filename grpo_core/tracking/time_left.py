"""How long a run has to go."""

from collections.abc import Sequence
from statistics import fmean

RECENT_STEPS = 50


def seconds_left(step_seconds: Sequence[float], steps_left: int) -> float | None:
    """At the pace of the latest steps. The first also compiles, so it counts only while it is alone."""
    recent = step_seconds[max(len(step_seconds) - RECENT_STEPS, 1) :] or step_seconds
    return fmean(recent) * max(steps_left, 0) if recent else None


def duration(seconds: float) -> str:
    hours, minutes = divmod(round(seconds / 60), 60)
    if seconds < 90:
        return f"{seconds:.0f} s"
    if hours >= 48:
        return f"{hours // 24} d {hours % 24} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
