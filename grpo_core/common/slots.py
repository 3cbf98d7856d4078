"""Limits on concurrent work that can tell how much waits for them."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager


class Backlog:
    """The calls to something that serves `size` of them at a time, and the samples that they are for."""

    def __init__(self, size: int) -> None:
        self._size, self._calls, self._samples = size, 0, 0

    @contextmanager
    def counting(self, samples: int = 1) -> Iterator[None]:
        self._calls += 1
        self._samples += samples
        try:
            yield
        finally:
            self._calls -= 1
            self._samples -= samples

    @property
    def waiting_share(self) -> float:
        return max(self._calls - self._size, 0) / max(self._calls, 1)

    @property
    def waiting(self) -> int:
        """Samples."""
        return round(self._samples * self.waiting_share)


class Slots(Backlog):
    """A semaphore that counts its callers."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._semaphore = asyncio.Semaphore(size)

    @asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        with self.counting():
            async with self._semaphore:
                yield
