"""Multi-turn episodes: the policy and its tools take turns until one of them is done."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from grpo_core.common.rollouts import Completion, FinishReason, Prompt
from grpo_core.data.rendering import row_kwargs
from grpo_core.data.rows import Columns
from grpo_core.engines.interface import Request
from grpo_core.envs.instance import EpisodeError
from grpo_core.envs.interface import ToolCall
from grpo_core.envs.parsers import PARSERS, Functions
from grpo_core.envs.pool import Pool
from grpo_core.envs.record import TurnRecord
from grpo_core.envs.rows import Setup
from grpo_core.envs.session import Session
from grpo_core.sampling.chat import MAX_CHARS_PER_TOKEN, UNNAMED, Chat
from grpo_core.sampling.episode_setup import EpisodeSpec
from grpo_core.sampling.transcript import Transcript, unstarted

T = TypeVar("T")
Generate = Callable[[Request], Awaitable[list[Completion]]]


@dataclass(frozen=True)
class _Group:
    """What the episodes of one prompt have in common."""

    generate: Generate
    request: Request
    setup: Setup
    functions: Functions
    template_kwargs: dict[str, Any]
    """The row's own."""
    prompt: Prompt


async def all_or_none(episodes: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    tasks = [asyncio.create_task(episode) for episode in episodes]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:  # If one fails, the others must give back what they hold.
            task.cancel()


class EpisodeRunner:
    """Serves any number of concurrent calls, and never blocks the event loop."""

    def __init__(self, spec: EpisodeSpec) -> None:
        self._config, self._parser = spec.config, PARSERS[spec.config.tool_parser_type or "legacy"]
        seconds = spec.config.tool_timeout
        self._pools = {t.name: Pool(t, spec.pool_size(t), seconds, spec.rate_limit(t)) for t in spec.tools}
        if spec.chat:
            self._chat = Chat(spec.chat)

    @property
    def waiting_samples(self) -> int:
        return sum(pool.waiting for pool in self._pools.values())

    async def rollout(self, generate: Generate, prompt: Prompt, request: Request) -> list[Completion]:
        """One group's episodes. `request` is for the whole response, tool output included."""
        if prompt.setup is None:
            return await generate(request)
        setup = Setup.from_json(prompt.setup)
        offered = [pair for name in setup.tools for pair in self._pools[name].tool.functions.items()]
        functions = {name: parameters for name, parameters in offered if name in setup.functions}
        stop_strings = request.stop_strings + self._parser.stop_strings(functions)
        kwargs = row_kwargs(Columns(json.loads(prompt.columns)).get("chat_template_kwargs"))
        group = _Group(
            generate, replace(request, stop_strings=stop_strings), setup, functions, kwargs, prompt
        )
        if any(self._pools[name].loaded.observes_first for name in setup.tools):
            return await all_or_none(self._observe_first(group, i) for i in range(request.samples))

        started = time.monotonic()
        firsts = await generate(replace(group.request, max_tokens=self._turn_limit(request.max_tokens)))
        seconds = time.monotonic() - started
        return await all_or_none(self._episode(group, i, one, seconds) for i, one in enumerate(firsts))

    async def _episode(self, group: _Group, sample: int, first: Completion, seconds: float) -> Completion:
        async with Session(group.setup, self._pools) as session:
            return await self._take_turns(group, session, sample, first, seconds)

    async def _observe_first(self, group: _Group, sample: int) -> Completion:
        """What `reset` returns joins the prompt, which is then this episode's own."""
        async with Session(group.setup, self._pools) as session:
            try:
                request = await self._first_request(group, session)
            except EpisodeError as failure:
                return unstarted(str(failure).encode(errors="replace").decode())
            started, limit = time.monotonic(), self._turn_limit(request.max_tokens)
            seed = (*request.seed, sample, 0)
            (first,) = await group.generate(replace(request, samples=1, max_tokens=limit, seed=seed))
            own, seconds = replace(group, request=request), time.monotonic() - started
            completion = await self._take_turns(own, session, sample, first, seconds)
        return replace(completion, prompt_P=request.prompt_P)

    async def _first_request(self, group: _Group, session: Session) -> Request:
        """Like any other observation, the first counts towards the response's length."""
        request = group.request
        if not (observation := await session.begin()):
            if not len(request.prompt_P):
                raise EpisodeError("The row has no prompt, and reset() returned no observation.")
            return request
        messages = json.loads(group.prompt.columns)["messages"]
        asked = [messages.pop()["content"]] if messages and messages[-1]["role"] == "user" else []
        observation = observation[: (request.max_tokens + 1) * MAX_CHARS_PER_TOKEN]
        session.record.opening = [*messages, {"role": "user", "content": "\n\n".join([*asked, observation])}]
        offered = [schema for name in group.setup.tools for schema in self._pools[name].tool.schemas]
        schemas = [schema for schema in offered if schema["function"]["name"] in group.functions]
        tools = schemas if self._config.pass_tools_to_chat_template else []
        text = self._chat.prompt(session.record.opening, tools, group.template_kwargs)
        prompt_P = np.array(await self._chat.tokens_of(text, is_start=True), np.int32)
        if (room := request.max_tokens - max(len(prompt_P) - len(request.prompt_P), 0)) < 1:
            raise EpisodeError("The observation that reset() returned is longer than --response_length.")
        return replace(request, prompt_P=prompt_P, max_tokens=room)

    async def _take_turns(
        self, group: _Group, session: Session, sample: int, turn: Completion, seconds: float
    ) -> Completion:
        transcript = Transcript(group.request.max_tokens, self._config.mask_tool_use)
        finish_reason: FinishReason
        turns, error = session.record.turns, None
        while True:
            start, finish_reason = transcript.length, turn.finish_reason
            transcript.add(turn)
            end = transcript.length
            turns.append(TurnRecord(start, end, end, finish_reason, round(seconds, 6)))
            try:
                transcript.add_observation(await self._call_tools(group, session, turn, transcript.room))
            except EpisodeError as failure:
                error = str(failure).encode(errors="replace").decode()
                break
            turns[-1].end = transcript.length
            if not turns[-1].calls or self._is_over(group, session):
                break
            if not transcript.room:
                finish_reason = "length"
                break
            started = time.monotonic()
            (turn,) = await group.generate(self._next_request(group, transcript, (sample, len(turns))))
            seconds = time.monotonic() - started
        return replace(
            transcript.joined(finish_reason),
            turn_rewards=tuple(call.reward for call in session.record.calls),
            tool_info=session.record.to_json(),
            error=error,
        )

    async def _call_tools(self, group: _Group, session: Session, turn: Completion, room: int) -> list[int]:
        """Returns the observation: the tokens that the policy sees before its next turn."""
        chat, tokens, stop_ids = self._chat, turn.tokens_T.tolist(), group.request.stop_token_ids
        closed = tokens[-1] in stop_ids
        text = chat.decode(tokens[:-1] if closed else tokens)

        def shown(output: str) -> str:
            return chat.as_text(output[: (room + 1) * MAX_CHARS_PER_TOKEN])

        results, reply = [], None
        for call in self._parser.parse(text, group.functions, is_cut=turn.finish_reason == "length"):
            if not self._is_over(group, session):
                name = call.name if isinstance(call, ToolCall) else UNNAMED
                results.append((name, shown(await session.call(call))))
        if session.text_environment and not self._is_over(group, session):
            reply = shown(await session.respond(text))

        between = ""
        if tag := self._parser.output_tag:
            between, results = "".join(f"<{tag}>\n{result}\n</{tag}>\n" for _, result in results), []
        if results or reply is not None:
            stops = [chat.decode([token]) for token in stop_ids]
            between += chat.between_turns(
                results, reply, stops, closed and not between, group.template_kwargs
            )
        return await chat.tokens_of(between)

    def _is_over(self, group: _Group, session: Session) -> bool:
        max_steps = group.setup.max_steps or self._config.max_steps
        return session.record.done or len(session.record.calls) >= max_steps

    def _next_request(self, group: _Group, transcript: Transcript, seed: tuple[int, int]) -> Request:
        return replace(
            group.request,
            prompt_P=np.concatenate([group.request.prompt_P, transcript.tokens_T]),
            samples=1,
            max_tokens=self._turn_limit(transcript.room),
            seed=(*group.request.seed, *seed),
        )

    def _turn_limit(self, room: int) -> int:
        return min(room, self._config.per_turn_max_tokens or room)

    async def close(self) -> None:
        """Ends whatever the tools hold."""
        await asyncio.gather(*(pool.close() for pool in self._pools.values()))
