"""A thread between training and one tracker, so that nothing the tracker does can reach training."""

import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from tenacity import RetryCallState, stop_never

from grpo_core.common.retries import RetryPolicy

log = logging.getLogger("grpo")

MAX_BACKLOG = 10_000
"""Records kept for a tracker that is down. Past this, the oldest go."""
MAX_RETRY_SECONDS = 600.0


@dataclass(frozen=True)
class Record:
    step: int
    metrics: dict[str, float]
    wall_time: float


class Tracker:
    """`write` and `finish` run on its `TrackerThread`, and may block or raise."""

    name: str

    def write(self, records: Sequence[Record]) -> None:
        """Connect if need be, and send the records. There are none in the first call."""

    def finish(self, failed: bool) -> None:
        """Send what is still buffered, and mark the run as ended."""

    def release(self) -> None:
        """Free what is held, at once, whatever its `TrackerThread` is doing."""


class TrackerThread:
    def __init__(self, tracker: Tracker, retry_seconds: float = 10.0) -> None:
        self._tracker = tracker
        self._retries = RetryPolicy.doubling(retry_seconds, MAX_RETRY_SECONDS)
        self._backlog: deque[Record] = deque(maxlen=MAX_BACKLOG)
        self._changed = threading.Condition()
        self._closing = self._failed = self._abandoned = False
        self._thread = threading.Thread(target=self._run, name=f"tracker-{tracker.name}", daemon=True)
        self._thread.start()

    def put(self, record: Record) -> None:
        with self._changed:
            self._backlog.append(record)
            self._changed.notify()

    def close(self, failed: bool) -> None:
        """Ask for a last write. `join` waits for it."""
        with self._changed:
            self._closing, self._failed = True, failed
            self._changed.notify()

    def join(self, deadline: float) -> None:
        """Wait until `deadline`, on the monotonic clock, then give the tracker up."""
        try:
            self._thread.join(max(0.0, deadline - time.monotonic()))
            if self._thread.is_alive():
                self._warn("did not finish in time, and may lack the last steps")
        finally:
            self._abandoned = True
            self._tracker.release()

    def _run(self) -> None:
        while self._retries.call(
            self._write, stop=stop_never, sleep=self._pause, before_sleep=self._warn_once
        ):
            with self._changed:
                self._changed.wait_for(lambda: self._closing or self._backlog)

    def _write(self) -> bool:
        """Returns whether more writes may follow. The last one is not tried again."""
        if self._abandoned:
            return False
        with self._changed:
            records, closing = list(self._backlog), self._closing
            self._backlog.clear()
        try:
            self._tracker.write(records)
            if closing:
                self._tracker.finish(self._failed)
        except Exception as error:
            if not closing:
                with self._changed:
                    self._backlog = deque([*records, *self._backlog], maxlen=MAX_BACKLOG)
                raise
            if not self._abandoned:
                self._warn(f"failed ({error})")
        return not closing

    def _pause(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._closing, seconds)

    def _warn_once(self, state: RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome and not self._abandoned:
            self._warn(f"failed ({state.outcome.exception()}), and will be tried again")

    def _warn(self, problem: str) -> None:
        log.warning("%s %s. Every metric is still in the run folder.", self._tracker.name, problem)
