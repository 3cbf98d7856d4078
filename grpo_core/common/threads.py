"""Running a blocking call so that its caller can stop waiting for it."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextvars import copy_context
from typing import TypeVar

T = TypeVar("T")


def in_background(name: str, action: Callable[[], T]) -> Future[T]:
    """On a daemon thread: some of Ray's and NCCL's calls have no time limit, and may be left behind."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(action())
        except BaseException as error:
            result.set_exception(error)

    # The context says which flow run a message belongs to.
    threading.Thread(target=copy_context().run, args=(run,), name=name, daemon=True).start()
    return result


def run_coroutine(coroutine: Coroutine[None, None, T]) -> T:
    """Waits for it on another thread, because a notebook's own event loop may be running on this one."""
    return in_background("coroutine", lambda: asyncio.run(coroutine)).result()
