"""Stopping on request: Ctrl-C, SIGTERM, or Cancel in Prefect."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from prefect.client.orchestration import get_client
from prefect.context import FlowRunContext

from grpo_core.cluster.waiting import in_background

CANCEL_CHECK_SECONDS = 5.0


@contextmanager
def before_stopping(last_act: Callable[[], None]) -> Iterator[None]:
    """Runs `last_act` if the block is ended by a signal."""
    ending = threading.Event()
    in_background("cancel", lambda: _stop_when_cancelled(ending))
    try:
        yield
    except Exception:
        raise
    except BaseException:
        ending.set()
        if threading.current_thread() is threading.main_thread():
            # A second one must not cut the clean-up short. Prefect puts the old handler back.
            signal.signal(signal.SIGTERM, lambda *_: None)
        last_act()
        raise
    finally:
        ending.set()


def _stop_when_cancelled(ending: threading.Event) -> None:
    """Only a worker passes Cancel on, and one that has lived through a server outage no longer does."""
    context = FlowRunContext.get()
    while context and context.flow_run and not ending.wait(CANCEL_CHECK_SECONDS):
        with suppress(Exception), get_client(sync_client=True) as client:  # an outage is no reason to stop
            state = client.read_flow_run(context.flow_run.id).state
            if state and (state.is_cancelling() or state.is_cancelled()) and not ending.is_set():
                os.kill(os.getpid(), signal.SIGTERM)
                return
