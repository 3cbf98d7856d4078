"""A thread for one instance of a user's tool, so that code which blocks stops nothing else."""

import asyncio
import ctypes
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any


class _Interrupt(BaseException):
    """Not an Exception, so that a tool's own handlers let it through."""


class ToolThread:
    """Runs jobs in order. Async ones get an event loop of the thread's own, since they too may block."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future] | None] = SimpleQueue()
        # A daemon, unlike an executor's thread, so that a call which never returns cannot hold up the exit.
        self._thread = threading.Thread(target=self._serve, name="tool", daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], Any]) -> Future:
        future: Future = Future()
        self._jobs.put((job, future))
        return future

    def interrupt(self) -> None:
        """Ends the running job at its next line of Python. An endless loop would otherwise take a core."""
        if self._thread.is_alive():
            ident = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(_Interrupt))

    def stop(self) -> None:
        """After the jobs already submitted."""
        self._jobs.put(None)

    def _serve(self) -> None:
        runner = asyncio.Runner()  # It opens no loop until a job needs one.
        with suppress(_Interrupt):
            while item := self._jobs.get():
                if item[1].set_running_or_notify_cancel():
                    self._run(*item, runner)
        with suppress(_Interrupt):
            runner.close()

    def _run(self, job: Callable[[], Any], future: Future, runner: asyncio.Runner) -> None:
        try:
            result = job()
            if inspect.isawaitable(result):
                # The caller gives up first. This limit only frees the thread.
                result = runner.run(asyncio.wait_for(result, self._seconds + 1))
        except BaseException as error:
            # On the caller's loop, `sys.exit()` would end the process, and StopIteration cannot be raised.
            passes = isinstance(error, Exception) and not isinstance(error, StopIteration)
            future.set_exception(error if passes else RuntimeError(repr(error)))
        else:
            future.set_result(result)
