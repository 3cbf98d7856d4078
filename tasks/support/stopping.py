"""Stopping a run on request: by `grpo stop`, by a callback, or by Cancel in Prefect."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from prefect.exceptions import TerminationSignal

from grpo_core.common.errors import RunStopped, StorageError
from grpo_core.common.threads import in_background
from grpo_core.store.lease import Lease, StopRequest

POLL_SECONDS = 2.0

StepCallback = Callable[[int, dict[str, float]], str | None]
_callback = ContextVar[StepCallback | None]("the callback after each step", default=None)


@contextmanager
def after_each_step(callback: StepCallback) -> Iterator[None]:
    """A flow that is called in the block gives it each new step's metrics. It may return a reason to stop."""
    token = _callback.set(callback)
    try:
        yield
    finally:
        _callback.reset(token)


class Stop:
    """The loop looks at `reason` after each step. A stop that cannot wait for that interrupts the flow."""

    def __init__(self) -> None:
        self.reason: str | None = None
        self.steps_have_begun = False
        # Only there does Prefect turn SIGTERM into an exception.
        self._may_interrupt = threading.current_thread() is threading.main_thread()

    def ask(self, request: StopRequest) -> None:
        """From any thread."""
        self.reason = self.reason or request.reason
        if self._may_interrupt and (request.now or not self.steps_have_begun):
            self._may_interrupt = False
            os.kill(os.getpid(), signal.SIGTERM)

    def ask_callback(self, step: int, metrics: dict[str, float]) -> None:
        if (callback := _callback.get()) and (reason := callback(step, metrics)):
            self.ask(StopRequest(reason))

    def protect_clean_up(self) -> None:
        """Once the run is on its way out, no signal may cut that short."""
        self._may_interrupt = False
        if threading.current_thread() is threading.main_thread():
            signal.signal(
                signal.SIGTERM, lambda *_: None
            )  # Prefect puts the old handler back as the flow ends

    @contextmanager
    def as_error(self) -> Iterator[None]:
        """An interruption that was asked for leaves the block as RunStopped."""
        try:
            yield
        except TerminationSignal:
            if self.reason:
                raise RunStopped(self.reason) from None
            raise

    @contextmanager
    def heeding(self, lease: Lease) -> Iterator[None]:
        """Watches the run folder for `grpo stop`."""
        ending = threading.Event()

        def watch() -> None:
            while not ending.wait(POLL_SECONDS):
                with suppress(StorageError):
                    if (request := lease.stop_request()) and not ending.is_set():
                        self.ask(request)

        in_background("stop requests", watch)
        try:
            with self.as_error():
                yield
        finally:
            ending.set()
