"""The engines, or the scorers, that are alive."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from grpo_core.errors import ProcessLost

T = TypeVar("T")


@dataclass(eq=False)
class _Worker(Generic[T]):
    call: Callable[..., Awaitable[T]]
    load: int = 0
    is_lost: bool = False


class Roster(Generic[T]):
    """A worker whose call raises ProcessLost is struck off. With none left, calls wait for the next."""

    def __init__(self, *workers: Callable[..., Awaitable[T]]) -> None:
        self._workers = [_Worker(call) for call in workers]
        self._joined = asyncio.Event()

    def add(self, call: Callable[..., Awaitable[T]]) -> None:
        self._workers.append(_Worker(call))
        self._joined.set()

    async def least_loaded(self) -> _Worker[T]:
        while not (alive := [worker for worker in self._workers if not worker.is_lost]):
            self._joined.clear()
            await self._joined.wait()
        self._workers = alive
        return min(alive, key=lambda worker: worker.load)


class Seat(Generic[T]):
    """One group's place on one worker. Should that die, its unfinished calls are made again on another."""

    def __init__(self, roster: Roster[T]) -> None:
        self._roster = roster
        self._worker: _Worker[T] | None = None

    async def __call__(self, *args: Any) -> T:
        while True:
            if self._worker is None or self._worker.is_lost:
                chosen = await self._roster.least_loaded()
                if self._worker is None or self._worker.is_lost:  # another of our calls may have chosen
                    self._worker = chosen
                    chosen.load += 1
            worker = self._worker
            try:
                return await worker.call(*args)
            except ProcessLost:
                worker.is_lost = True

    def close(self) -> None:
        if self._worker:
            self._worker.load -= 1
