"""The engines, or the scorers, that are alive, and the groups that wait for a place on one."""

import asyncio
import heapq
import itertools
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from grpo_core.common.errors import ProcessLost

T = TypeVar("T")

_arrivals = itertools.count()


@dataclass(eq=False)
class _Worker(Generic[T]):
    call: Callable[..., Awaitable[T]]
    load: int = 0
    is_lost: bool = False


class LoadBalancer(Generic[T]):
    """Gives the least loaded worker to whoever has waited longest. One that raises ProcessLost is dropped.

    A worker takes at most `share` groups that are not urgent. Otherwise, when many are being replaced, the
    first to come back would take all the work and leave the rest idle.
    """

    def __init__(self, *workers: Callable[..., Awaitable[T]], share: float = math.inf) -> None:
        self._workers, self._share = [_Worker(call) for call in workers], share
        self._waiting: list[tuple[bool, int, asyncio.Future[_Worker[T]]]] = []

    def add(self, call: Callable[..., Awaitable[T]]) -> None:
        self._workers.append(_Worker(call))
        self._dispatch()

    async def acquire(self, arrival: int, urgent: bool) -> _Worker[T]:
        assigned: asyncio.Future[_Worker[T]] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (not urgent, arrival, assigned))
        self._dispatch()
        # A worker is assigned even if the caller has been cancelled meanwhile, and is then released.
        try:
            return await asyncio.shield(assigned)
        except asyncio.CancelledError:
            assigned.add_done_callback(lambda _: self.release(assigned.result()))
            raise

    def release(self, worker: _Worker[T]) -> None:
        worker.load -= 1
        self._dispatch()

    def _dispatch(self) -> None:
        self._workers = [worker for worker in self._workers if not worker.is_lost]
        while self._workers and self._waiting:
            worker = min(self._workers, key=lambda worker: worker.load)
            can_wait, _, assigned = self._waiting[0]
            if can_wait and worker.load >= self._share:
                return
            heapq.heappop(self._waiting)
            worker.load += 1
            assigned.set_result(worker)


class StickyClient(Generic[T]):
    """One group's place on one worker. Should that die, its unfinished calls are made again on another."""

    def __init__(self, balancer: LoadBalancer[T], urgent: bool = False) -> None:
        self._balancer, self._urgent, self._arrival = balancer, urgent, next(_arrivals)
        self._worker: _Worker[T] | None = None
        self._choosing = asyncio.Lock()  # each episode of a group makes calls of its own

    async def __call__(self, *args: Any) -> T:
        while True:
            async with self._choosing:
                if self._worker is None or self._worker.is_lost:
                    self._worker = await self._balancer.acquire(self._arrival, self._urgent)
                worker = self._worker
            try:
                result = await worker.call(*args)
            except ProcessLost:
                worker.is_lost = True
            else:
                # An episode under way holds environments, for which groups on a worker may be waiting.
                self._urgent = True
                return result

    def close(self) -> None:
        if self._worker:
            self._balancer.release(self._worker)
