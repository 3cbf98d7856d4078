"""Turning one prompt into one scored group, in the background."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from grpo_core.generation.engine import Request
from grpo_core.rollouts import Completion, Group, Prompt, Score, Slot

Generate = Callable[[Request], Awaitable[list[Completion]]]
ScoreGroup = Callable[[Prompt, Sequence[Completion]], Awaitable[list[Score]]]


@dataclass(frozen=True)
class PendingGroup:
    generated: asyncio.Task[tuple[list[Completion], float]]
    scored: asyncio.Task[Group]


class GroupProducer:
    """A group stays on one engine, so that its prompt is prefilled once, and is scored as soon as it ends."""

    def __init__(self, engines: Sequence[Generate], score: ScoreGroup) -> None:
        self._engines, self._score = engines, score
        self._loads = [0] * len(engines)  # groups, by engine
        self._idle_since: float | None = None  # until the first group, the engines are still loading
        self._idle_seconds = 0.0

    def start(self, slot: Slot, prompt: Prompt, request: Request) -> PendingGroup:
        generated = asyncio.create_task(self._generate(request))
        return PendingGroup(generated, asyncio.create_task(self._score_when_done(slot, prompt, generated)))

    def take_idle_seconds(self) -> float:
        """How long no engine had work, since this was last asked."""
        self._count_idle_time()
        seconds, self._idle_seconds = self._idle_seconds, 0.0
        return seconds

    async def _generate(self, request: Request) -> tuple[list[Completion], float]:
        index = self._loads.index(min(self._loads))
        self._count_idle_time()
        self._loads[index] += 1
        started = time.monotonic()
        try:
            return await self._engines[index](request), time.monotonic() - started
        finally:
            self._count_idle_time()
            self._loads[index] -= 1

    async def _score_when_done(
        self, slot: Slot, prompt: Prompt, generated: Awaitable[tuple[list[Completion], float]]
    ) -> Group:
        completions, seconds = await generated
        started = time.monotonic()
        scores = await self._score(prompt, completions)
        return Group(slot, prompt, tuple(completions), tuple(scores), seconds, time.monotonic() - started)

    def _count_idle_time(self) -> None:
        now = time.monotonic()
        if self._idle_since is not None and not any(self._loads):
            self._idle_seconds += now - self._idle_since
        self._idle_since = now
