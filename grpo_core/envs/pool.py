"""The instances of one tool: made when first needed, reused, and never more than the pool's size."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from grpo_core.common.slots import Slots
from grpo_core.envs.definition import LoadedTool, Tool
from grpo_core.envs.instance import Instance, RateLimiter


class Pool:
    def __init__(self, tool: Tool, size: int, seconds: float, calls_per_second: float | None = None) -> None:
        self.tool, self.loaded, self._seconds = tool, LoadedTool(tool), seconds
        self.limiter = RateLimiter(calls_per_second)
        self._places = Slots(size)
        self._opening = asyncio.Lock()
        self._idle: list[Instance] = []
        self._all: set[Instance] = set()

    @property
    def waiting(self) -> int:
        """Episodes, for an instance or for the rate limit."""
        return self._places.waiting + self.limiter.turns.waiting

    @asynccontextmanager
    async def lease(self) -> AsyncIterator[Instance]:
        async with self._places.take():
            if self.loaded.is_shared:
                async with self._opening:
                    shared = next(iter(self._all), None) or await self._open()
                yield shared
                return
            instance = self._idle.pop() if self._idle else await self._open()
            try:
                yield instance
            finally:
                # Without `reset`, only a new instance is free of what the last episode left.
                if instance.is_broken or (self.loaded.has_state and not self.loaded.reset):
                    self._all.discard(instance)
                    await instance.close()
                else:
                    self._idle.append(instance)

    async def close(self) -> None:
        instances, self._all, self._idle = self._all, set(), []
        await asyncio.gather(*(instance.close() for instance in instances))

    async def _open(self) -> Instance:
        instance = Instance(self.tool, self.loaded, self._seconds, self.limiter)
        try:
            await instance.open()
        except BaseException:
            await instance.close()
            raise
        self._all.add(instance)
        return instance
