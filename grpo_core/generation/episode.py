"""Playing episodes: the policy and its tools take turns until one of them is done."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from grpo_core.generation.engine import Request
from grpo_core.rollouts import Completion, Prompt

Generate = Callable[[Request], Awaitable[list[Completion]]]


@dataclass(frozen=True)
class EpisodeSpec:
    """All that a player on another machine needs. With the defaults, every episode has one turn."""


class Player:
    """Serves any number of concurrent calls, and never blocks the event loop."""

    def __init__(self, spec: EpisodeSpec) -> None:
        self._spec = spec

    async def play(self, generate: Generate, prompt: Prompt, request: Request) -> list[Completion]:
        """One group's episodes. `request` is for the whole response, tool output included."""
        return await generate(request)

    async def close(self) -> None:
        """Ends whatever the tools hold."""
