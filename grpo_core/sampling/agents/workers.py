"""The processes that run an agent, as the sampler sees them. One that dies or is stuck is replaced."""

import asyncio
import ctypes
import itertools
import os
import signal
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from multiprocessing import connection
from multiprocessing.sharedctypes import RawValue

from grpo_core.common.errors import RunError
from grpo_core.common.user_code import UserCode
from grpo_core.rewards.spawning import worker_context
from grpo_core.sampling.agents.worker import READY, Job, Outcome, serve

START_SECONDS = 600.0
ANSWER_SECONDS = 10.0
"""A process that takes longer to give up an episode is stuck in one."""
LEAST_LONE_WORKERS = 4

_numbers = itertools.count(READY + 1)


class WorkerLost(Exception):
    """The process that was running an episode is gone. The message says how."""

    def __init__(self, how: str, is_to_blame: bool | None) -> None:
        super().__init__(how)
        self.is_to_blame = is_to_blame
        """Whether it was this episode's doing. None: that is not known."""


class Worker:
    def __init__(self, code: UserCode) -> None:
        self.load, self.is_retired = 0, False
        self._loop, context = asyncio.get_running_loop(), worker_context()
        self._running = RawValue(ctypes.c_int64, READY)
        self._child, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(code, theirs, self._running))
        self._ready: asyncio.Future[Outcome] = self._loop.create_future()
        self._outcomes = {READY: self._ready}
        self._how_lost: str | None = None
        # Starting and sending block until the process reads, which one that is stuck never does.
        self._sender = ThreadPoolExecutor(1)
        threading.Thread(target=self._watch, args=(theirs,), name="agent", daemon=True).start()

    async def play(self, job: Job, idle: Callable[[], Awaitable[None]]) -> Outcome | None:
        """None if `idle` returned first. Raises WorkerLost."""
        await self._until_ready()
        number = next(_numbers)
        outcome = self._outcomes[number] = self._loop.create_future()
        timer = asyncio.ensure_future(idle())
        try:
            if self._how_lost:
                raise WorkerLost(self._how_lost, False)
            self._sender.submit(self._child.send, (number, job))
            await asyncio.wait([outcome, timer], return_when=asyncio.FIRST_COMPLETED)
            if outcome.done():
                return outcome.result()
            self.is_retired = True  # Only its end will stop a thread or a program that the episode left.
            self._sender.submit(self._child.send, (number, None))
            if not (await asyncio.wait([outcome], timeout=ANSWER_SECONDS))[0]:
                self.kill("blocked the event loop of its process")
            outcome.result()
            return None
        finally:
            timer.cancel()
            del self._outcomes[number]
            if outcome.cancel() and not self._how_lost:  # as when an evaluation is given up
                self._sender.submit(self._child.send, (number, None))

    def kill(self, how: str = "was stopped") -> None:
        if self._how_lost:
            return
        self._how_lost, self.is_retired = how, True
        self._end_processes()
        self._sender.shutdown(wait=False, cancel_futures=True)
        culprit = self._running.value
        for number, outcome in self._outcomes.items():
            if number == READY and not outcome.done():
                outcome.set_result(Outcome())
            elif not outcome.done():
                outcome.set_exception(WorkerLost(how, None if culprit == READY else culprit == number))

    async def _until_ready(self) -> None:
        if not self._ready.done() and not (await asyncio.wait([self._ready], timeout=START_SECONDS))[0]:
            self.kill(f"took over {START_SECONDS:g} s to load")
        if error := self._ready.result().error:
            raise RunError(f"--rollout does not load in a process of its own: {error}")

    def _end_processes(self) -> None:
        if self._process.pid:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()  # It may not have made its group yet.

    def _watch(self, theirs: connection.Connection) -> None:
        how = "could not be started"
        # The last error is that of an event loop which has been closed.
        with suppress(EOFError, OSError, RuntimeError), theirs:
            self._process.start()
            theirs.close()
            while not self._how_lost:
                if self._child.poll(1):
                    self._loop.call_soon_threadsafe(self._deliver, *self._child.recv())
                elif not self._process.is_alive():  # A process that it forked may hold the pipe open.
                    break
        if self._process.pid:
            self._process.join(1)
            how = f"killed its process, with status {self._process.exitcode}"
            self._end_processes()
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self.kill, how)

    def _deliver(self, number: int, outcome: Outcome) -> None:
        if (waiting := self._outcomes.get(number)) and not waiting.done():
            waiting.set_result(outcome)


class Workers:
    def __init__(self, code: UserCode, count: int) -> None:
        self._code, self._count = code, count
        self._shared = [Worker(code) for _ in range(count)]  # They load while the engines do.
        self._lone: list[Worker] = []
        self._lone_places = asyncio.Semaphore(max(count, LEAST_LONE_WORKERS))
        self._lone_episodes = 0  # that run or wait

    @asynccontextmanager
    async def shared(self) -> AsyncIterator[Worker]:
        self._shared = [worker for worker in self._shared if worker.load or not worker.is_retired]
        usable = [worker for worker in self._shared if not worker.is_retired]
        if len(usable) < self._count:
            usable.append(Worker(self._code))
            self._shared.append(usable[-1])
        async with self._using(min(usable, key=lambda worker: worker.load)) as worker:
            yield worker

    @asynccontextmanager
    async def lone(self) -> AsyncIterator[Worker]:
        """One that runs no other episode, so that its loss can only be this one's doing."""
        self._lone_episodes += 1
        try:
            async with self._lone_places:
                if not (free := [one for one in self._lone if not (one.load or one.is_retired)]):
                    free.append(Worker(self._code))
                    self._lone += free
                async with self._using(free[0]) as worker:
                    yield worker
        finally:
            self._lone_episodes -= 1
            while self._lone and not self._lone_episodes:
                self._lone.pop().kill()

    def close(self) -> None:
        for worker in (*self._shared, *self._lone):
            worker.kill()

    @staticmethod
    @asynccontextmanager
    async def _using(worker: Worker) -> AsyncIterator[Worker]:
        worker.load += 1
        try:
            yield worker
        finally:
            worker.load -= 1
            if worker.is_retired and not worker.load:
                worker.kill()
