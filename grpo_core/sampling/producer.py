"""Turning one prompt into one scored group, in the background."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from dataclasses import dataclass

from grpo_core.common.rollouts import Completion, Group, Prompt, Score, Slot
from grpo_core.engines.interface import Request
from grpo_core.rewards.metrics import cost_of
from grpo_core.sampling.episode import Generate
from grpo_core.sampling.load_balancer import LoadBalancer, StickyClient

Rollout = Callable[[Generate, Prompt, Request], Awaitable[list[Completion]]]
ScoreGroup = Callable[[Prompt, Sequence[Completion], str | None, bool], Awaitable[list[Score]]]


@dataclass(frozen=True)
class PendingGroup:
    generated: asyncio.Task[tuple[list[Completion], float]]
    scored: asyncio.Task[Group]


class GroupProducer:
    """A group stays on one engine, so that its prompt is prefilled once, and is scored as soon as it ends.

    An engine or a scorer is any function that does its work. In a run, `SamplerActor` in cluster/actors.py
    adds one for each `EngineActor.generate` and `ScorerActor.score`, and gives the `rollout`.
    """

    def __init__(
        self,
        engines: Sequence[Generate] = (),
        *scorers: ScoreGroup,
        rollout: Rollout | None = None,
        groups_per_engine: float = math.inf,
    ) -> None:
        self.engines, self.scorers = LoadBalancer(*engines, share=groups_per_engine), LoadBalancer(*scorers)
        self._rollout = rollout or (lambda generate, prompt, request: generate(request))
        self.dollars = 0.0  # what the judges have cost the run, in stored work or not
        self._running = 0  # groups
        self._idle_since: float | None = None  # until the first group, the engines are still loading
        self._idle_seconds = 0.0

    def start(
        self, slot: Slot, prompt: Prompt, request: Request, memory: str | None = None, evolve: bool = False
    ) -> PendingGroup:
        """`memory` is what the rewards last remembered of this prompt, and `evolve` lets them add to it."""
        generated = asyncio.create_task(self._generate(prompt, request))
        scored = asyncio.create_task(self._score(slot, prompt, generated, memory, evolve))
        return PendingGroup(generated, scored)

    async def _generate(self, prompt: Prompt, request: Request) -> tuple[list[Completion], float]:
        self._count_idle_time()
        self._running += 1
        started = time.monotonic()
        try:
            with closing(StickyClient(self.engines, request.urgent)) as engine:
                return await self._rollout(engine, prompt, request), time.monotonic() - started
        finally:
            self._count_idle_time()
            self._running -= 1

    async def _score(
        self,
        slot: Slot,
        prompt: Prompt,
        generated: Awaitable[tuple[list[Completion], float]],
        memory: str | None,
        evolve: bool,
    ) -> Group:
        completions, seconds = await generated
        started = time.monotonic()
        with closing(StickyClient(self.scorers)) as scorer:
            scores = await scorer(prompt, completions, memory, evolve)
        self.dollars += cost_of(scores)
        return Group(slot, prompt, tuple(completions), tuple(scores), seconds, time.monotonic() - started)

    def take_idle_seconds(self) -> float:
        """How long no engine had work, since this was last asked."""
        self._count_idle_time()
        seconds, self._idle_seconds = self._idle_seconds, 0.0
        return seconds

    def _count_idle_time(self) -> None:
        now = time.monotonic()
        if self._idle_since is not None and not self._running:
            self._idle_seconds += now - self._idle_since
        self._idle_since = now
