"""A pool of processes in which a call that overruns is killed.

A thread or a signal would not do: neither can stop C code, and signals work on the main thread only.
"""

import asyncio
import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, TypeVar

import psutil
from pebble import ProcessPool

from grpo_core.rewards.spawning import WorkerProcess, worker_context

T = TypeVar("T")

_START_SECONDS = 600.0
_ORPHAN_GRACE_SECONDS = 5.0
_FROZEN_SECONDS = 5.0


class WorkerPool:
    """Starts on first use, if not before. Each worker runs `warm_up` first, outside any call's time limit."""

    def __init__(self, size: int, warm_up: Callable[[], None]) -> None:
        self._size = size
        self._warm_up = warm_up
        self._pool: ProcessPool | None = None
        # Calls wait here, so that pebble holds only those that a worker is about to take.
        self._slots = ThreadPoolExecutor(size, thread_name_prefix="reward")
        self._lock = threading.Lock()
        self._closed = False
        self._running: set[Future] = set()

    async def call(self, seconds: float, function: Callable[..., T], *args: Any) -> T:
        """Raises TimeoutError if the call runs for over `seconds`, and another error if its worker dies."""
        return await asyncio.wrap_future(self._slots.submit(self._call, seconds, function, args))

    def start(self) -> None:
        """Spares the first call some of its wait."""
        self._slots.submit(self._call, _START_SECONDS, int, ())

    def close(self) -> None:
        self._slots.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._closed = True
            self._stop()

    def _call(self, seconds: float, function: Callable[..., T], args: tuple) -> T:
        with self._lock:
            if self._closed:
                raise RuntimeError("the scorer is closed")
            # pebble gives up for good when an idle worker is killed, as by the kernel when memory is short.
            if self._pool is None or not self._pool.active:
                self._stop()
                self._pool = ProcessPool(self._size, 0, _start_worker, [self._warm_up], worker_context())
            future = self._pool.schedule(_run, [seconds, function, args], timeout=seconds)
            self._running.add(future)
        try:
            deadline = time.monotonic() + _START_SECONDS + seconds
            while not wait([future], _FROZEN_SECONDS).done and time.monotonic() < deadline:
                _kill_frozen_workers()
            return future.result(0)
        except TimeoutError:
            if future.cancel():
                raise RuntimeError(f"no reward worker started within {_START_SECONDS:.0f} s") from None
            raise
        finally:
            self._running.discard(future)

    def _stop(self) -> None:
        if self._pool is not None:
            self._pool.stop()
            self._pool.join()
            self._pool = None
        for future in list(self._running):
            if not future.done():
                future.set_exception(RuntimeError("the reward workers stopped"))


def _kill_frozen_workers() -> None:
    """One that is stopped while idle may hold the queue, where no call's time limit would reach it."""
    for child in multiprocessing.active_children():
        with suppress(psutil.Error):
            status = psutil.Process(child.pid).status()
            if isinstance(child, WorkerProcess) and status == psutil.STATUS_STOPPED:
                child.kill()


def _start_worker(warm_up: Callable[[], None]) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # pebble's own handler would wait for C code to return.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    os.dup2(2, 1)  # What a reward prints must not land in the output of `grpo score`.
    sys.stdout = sys.stderr
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    warm_up()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(seconds: float, function: Callable[..., T], args: tuple) -> T:
    # A call that holds the GIL keeps `_exit_with_parent` from running. This watchdog needs no GIL.
    faulthandler.dump_traceback_later(seconds + _ORPHAN_GRACE_SECONDS, exit=True)
    try:
        return function(*args)
    finally:
        faulthandler.cancel_dump_traceback_later()
