"""Limits on concurrent work that can tell how much waits for them."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager


class Backlog:
    """Counts the work given to something that does `size` pieces of it at a time."""

    def __init__(self, size: int) -> None:
        self._size, self._pieces = size, 0

    @contextmanager
    def counting(self, pieces: int = 1) -> Iterator[None]:
        self._pieces += pieces
        try:
            yield
        finally:
            self._pieces -= pieces

    @property
    def waiting(self) -> int:
        return max(self._pieces - self._size, 0)

    @property
    def waiting_share(self) -> float:
        return self.waiting / max(self._pieces, 1)


class Slots(Backlog):
    """A semaphore, to be used with `async with`."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._semaphore = asyncio.Semaphore(size)

    async def __aenter__(self) -> None:
        with self.counting():
            await self._semaphore.acquire()
        self._pieces += 1

    async def __aexit__(self, *error: object) -> None:
        self._pieces -= 1
        self._semaphore.release()
