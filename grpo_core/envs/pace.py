"""Keeps the calls of one tool, from all episodes, within a service's rate limit."""

import asyncio
import time


class Pace:
    def __init__(self, calls_per_second: float | None = None) -> None:
        self._gap_seconds = 1 / calls_per_second if calls_per_second else 0.0
        self._turn, self._next = asyncio.Lock(), 0.0

    async def wait(self) -> None:
        """Callers go in the order that they came, and one that is cancelled uses up no call."""
        if self._gap_seconds:
            async with self._turn:
                await asyncio.sleep(self._next - time.monotonic())
                self._next = time.monotonic() + self._gap_seconds
