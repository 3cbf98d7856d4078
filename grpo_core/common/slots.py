"""Limits on concurrent work that can tell how much waits for them."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager


class Backlog:
    """The calls to something that serves `size` of them at a time, and the samples that they are for."""

    def __init__(self, size: int) -> None:
        self._size, self._calls, self._samples = size, 0, 0

    @contextmanager
    def counting(self, samples: int = 1) -> Iterator[None]:
        self._add(1, samples)
        try:
            yield
        finally:
            self._add(-1, -samples)

    @property
    def waiting_share(self) -> float:
        return max(self._calls - self._size, 0) / max(self._calls, 1)

    @property
    def waiting(self) -> int:
        """Samples."""
        return round(self._samples * self.waiting_share)

    def _add(self, calls: int, samples: int) -> None:
        self._calls += calls
        self._samples += samples


class Slots(Backlog):
    """A semaphore, to be used with `async with`."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._semaphore = asyncio.Semaphore(size)

    async def __aenter__(self) -> None:
        with self.counting():
            await self._semaphore.acquire()
        self._add(1, 1)

    async def __aexit__(self, *error: object) -> None:
        self._add(-1, -1)
        self._semaphore.release()
