"""Send a run's metrics to the trackers that its settings ask for."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec

from grpo_core.common.errors import InputError, RunStopped
from grpo_core.config import RunConfig
from grpo_core.config.outputs import TrackingConfig
from grpo_core.tracking.hub import hub_problems
from grpo_core.tracking.tensorboard_events import TensorBoard
from grpo_core.tracking.tracker_thread import Record, Tracker, TrackerThread
from grpo_core.tracking.wandb_client import WeightsAndBiases

log = logging.getLogger("grpo")

CLOSE_SECONDS = 60.0


class Trackers:
    def __init__(self, trackers: Sequence[Tracker]) -> None:
        self._threads = [TrackerThread(tracker) for tracker in trackers]

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Never blocks or raises. A step may be logged more than once, and in any order."""
        numbers = {}
        for name, value in metrics.items():
            try:
                numbers[name] = float(value)
            except Exception:
                log.warning("The metric %s is not a number, so trackers do not get it", name)
        for thread in self._threads:
            thread.put(Record(int(step), numbers, time.time()))

    def close(self, failed: bool, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            thread.close(failed)
        for thread in self._threads:
            thread.join(deadline)


@contextmanager
def open_trackers(
    config: RunConfig, run_url: str, *, close_seconds: float = CLOSE_SECONDS
) -> Iterator[Trackers]:
    """Trackers connect in the background. Leaving the block waits `close_seconds` for them at most."""
    wanted: list[Tracker] = []
    if config.tracking.with_tracking:
        wanted.append(WeightsAndBiases(config, run_url))
    if config.tracking.with_tensorboard:
        wanted.append(TensorBoard(config, run_url))
    trackers, failed = Trackers(wanted), False
    try:
        yield trackers
    except Exception as error:  # Ctrl-C and the like are no failure either
        failed = not isinstance(error, RunStopped)
        raise
    finally:
        trackers.close(failed, close_seconds)


def tracking_problems(tracking: TrackingConfig) -> list[str]:
    """What this machine lacks for the tracking settings. Uses no network."""
    extras = {"with_tracking": "wandb", "with_tensorboard": "tensorboard"}
    missing = [
        f"--{switch} needs the {extra} extra: pip install 'grpo-flow[{extra}]'"
        for switch, extra in extras.items()
        if getattr(tracking, switch) and find_spec(extra) is None
    ]
    return missing + (hub_problems(tracking) if tracking.push_to_hub else [])


def check_tracking(tracking: TrackingConfig) -> None:
    """Raise InputError at start-up for what would otherwise fail after hours of training."""
    if problems := tracking_problems(tracking):
        raise InputError("\n".join(problems))
