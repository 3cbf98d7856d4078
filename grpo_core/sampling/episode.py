"""Multi-turn episodes: the policy and its tools take turns until one of them is done."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grpo_core.common.rollouts import Completion, FinishReason, Prompt
from grpo_core.data.rendering import row_kwargs
from grpo_core.data.rows import Columns
from grpo_core.engines.interface import Request
from grpo_core.envs.instance import EpisodeError
from grpo_core.envs.parsers import PARSERS, Functions
from grpo_core.envs.pool import Pool
from grpo_core.envs.record import TurnRecord
from grpo_core.envs.rows import Setup
from grpo_core.envs.session import Session
from grpo_core.sampling.chat import Chat
from grpo_core.sampling.episode_setup import EpisodeSpec

Generate = Callable[[Request], Awaitable[list[Completion]]]

# An output is cut to this many characters for each token that still fits, before it is tokenised.
_MAX_CHARS_PER_TOKEN = 64


class Transcript:
    """An episode's response as it grows. Sampled ids are only ever appended."""

    def __init__(self, limit: int, mask_observations: bool) -> None:
        self._limit, self._mask_observations = limit, mask_observations
        self._parts: list[Completion] = []
        self.length = 0

    @property
    def room(self) -> int:
        return self._limit - self.length

    @property
    def tokens_T(self) -> NDArray[np.int32]:
        return np.concatenate([part.tokens_T for part in self._parts])

    def add(self, turn: Completion) -> None:
        self._parts.append(turn)
        self.length += len(turn.tokens_T)

    def add_observation(self, tokens: list[int]) -> None:
        """What a tool or the template wrote, as far as it fits. It keeps the last token's policy version."""
        if count := min(len(tokens), self.room):
            last = self._parts[-1]
            observation = replace(
                last,
                tokens_T=np.array(tokens[:count], np.int32),
                logprobs_T=np.zeros(count, np.float32),
                policy_versions_T=np.full(count, last.policy_versions_T[-1], np.int32),
                loss_mask_T=np.full(count, not self._mask_observations),
                routing_TLK=None,
            )
            self.add(observation)

    def joined(self, finish_reason: FinishReason) -> Completion:
        return Completion(
            self.tokens_T,
            np.concatenate([part.logprobs_T for part in self._parts]),
            np.concatenate([part.policy_versions_T for part in self._parts]),
            finish_reason,
            np.concatenate([part.sampled_T for part in self._parts]),
            routing_TLK=self._routing(),
        )

    def _routing(self) -> NDArray[np.signedinteger] | None:
        known = next((part.routing_TLK for part in self._parts if part.routing_TLK is not None), None)
        if known is None:
            return None
        unknown_1LK = np.full_like(known[:1], -1)
        return np.concatenate(
            [
                unknown_1LK.repeat(len(part.tokens_T), 0) if part.routing_TLK is None else part.routing_TLK
                for part in self._parts
            ]
        )


@dataclass(frozen=True)
class _Group:
    """What the episodes of one prompt have in common."""

    generate: Generate
    request: Request
    setup: Setup
    functions: Functions
    template_kwargs: dict[str, Any]
    """The row's own."""


class EpisodeRunner:
    """Serves any number of concurrent calls, and never blocks the event loop."""

    def __init__(self, spec: EpisodeSpec) -> None:
        self._config, self._parser = spec.config, PARSERS[spec.config.tool_parser_type or "legacy"]
        seconds = spec.config.tool_timeout
        self._pools = {t.name: Pool(t, spec.pool_size(t), seconds, spec.rate_limit(t)) for t in spec.tools}
        if spec.chat:
            self._chat = Chat(spec.chat)

    async def rollout(self, generate: Generate, prompt: Prompt, request: Request) -> list[Completion]:
        """One group's episodes. `request` is for the whole response, tool output included."""
        if prompt.setup is None:
            return await generate(request)
        setup = Setup.from_json(prompt.setup)
        offered = [pair for name in setup.tools for pair in self._pools[name].tool.functions.items()]
        functions = {name: parameters for name, parameters in offered if name in setup.functions}
        stop_strings = request.stop_strings + self._parser.stop_strings(functions)
        kwargs = row_kwargs(Columns(json.loads(prompt.columns)).get("chat_template_kwargs"))
        group = _Group(generate, replace(request, stop_strings=stop_strings), setup, functions, kwargs)

        started = time.monotonic()
        firsts = await generate(replace(group.request, max_tokens=self._turn_limit(request.max_tokens)))
        seconds = time.monotonic() - started
        episodes = [
            asyncio.create_task(self._episode(group, i, one, seconds)) for i, one in enumerate(firsts)
        ]
        try:
            return await asyncio.gather(*episodes)
        finally:
            for episode in episodes:  # If one fails, the others must give their environments back.
                episode.cancel()

    async def _episode(self, group: _Group, sample: int, turn: Completion, seconds: float) -> Completion:
        transcript = Transcript(group.request.max_tokens, self._config.mask_tool_use)
        finish_reason: FinishReason
        error = None
        async with Session(group.setup, self._pools) as session:
            turns = session.record.turns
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
            return chat.as_text(output[: (room + 1) * _MAX_CHARS_PER_TOKEN])

        results, reply = [], None
        for call in self._parser.parse(text, group.functions, is_cut=turn.finish_reason == "length"):
            if not self._is_over(group, session):
                results.append(shown(await session.call(call)))
        if session.text_environment and not self._is_over(group, session):
            reply = shown(await session.respond(text))

        between = ""
        if tag := self._parser.output_tag:
            between, results = "".join(f"<{tag}>\n{result}\n</{tag}>\n" for result in results), []
        if results or reply is not None:
            stops = [chat.decode([token]) for token in stop_ids]
            between += chat.between_turns(
                results, reply, stops, closed and not between, group.template_kwargs
            )
        # A short text takes less time than handing it to a thread.
        return chat.encode(between) if len(between) < 2000 else await asyncio.to_thread(chat.encode, between)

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
