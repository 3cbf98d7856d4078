"""One episode of an agent: each call becomes token ids, is sampled, and is kept as a turn."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from grpo_core.common.redaction import secret_remover
from grpo_core.common.rollouts import AgentResult, Completion
from grpo_core.config.data import RESERVED_KWARGS
from grpo_core.config.tools import ToolConfig
from grpo_core.engines.interface import Request
from grpo_core.envs.interface import ToolCall
from grpo_core.envs.parsers import PARSERS
from grpo_core.envs.record import MALFORMED, CallRecord
from grpo_core.sampling.agents.calls import FULL_CONTEXT, TOO_MANY_CALLS, Call, Refusal, Reply
from grpo_core.sampling.agents.replies import fault_of, functions_of, problem_of, read_turn
from grpo_core.sampling.agents.segments import Turn, join_turns
from grpo_core.sampling.agents.worker import Outcome
from grpo_core.sampling.chat import MAX_CHARS_PER_TOKEN, UNNAMED, Chat
from grpo_core.sampling.episode import Generate, all_or_none
from grpo_core.sampling.transcript import unstarted


@dataclass(frozen=True)
class Serving:
    """What all of a run's episodes are served with."""

    config: ToolConfig
    chat: Chat
    prompt_length: int
    """A segment may hold this many tokens more than a request's `max_tokens`."""
    notify: Callable[[str, str], None]
    """Tells the user of something, the first time that its topic comes up."""
    without_secrets: Callable[[str], str] = field(default_factory=secret_remover)


@dataclass(frozen=True)
class _Context:
    """What the policy reads in one call."""

    parent: Turn | None
    prompt_P: NDArray[np.int32]
    cue: str
    thoughts: tuple[str, ...]


class AgentEpisode:
    def __init__(self, serving: Serving, generate: Generate, request: Request, row_kwargs: dict) -> None:
        """`request` has the sampling settings, and a seed of this episode's own."""
        self._serving, self._generate, self._request = serving, generate, request
        self._config, self._chat, self._row_kwargs = serving.config, serving.chat, row_kwargs
        self._parser = PARSERS[self._config.tool_parser_type or "legacy"]
        self._context_length = serving.prompt_length + request.max_tokens
        self._calls = 0
        self._turns: list[Turn] = []
        self._answering: set[asyncio.Task[list[Reply]]] = set()
        self._outputs: dict[str, tuple[str, float]] = {}
        self._active_at, self._has_ended = time.monotonic(), False
        self._fault: str | None = None  # the policy's, since the agent last went on
        self._is_full = False
        self._is_clipped = False  # by the agent's own `max_tokens`, which a title or a verdict may reach
        self._engine_error: Exception | None = None

    async def answer(self, call: Call, choices: int) -> list[Reply]:
        """Raises Refusal. The agent sees all of the choices or none, so they are kept in the same way."""
        numbers = range(self._calls, self._calls + choices)
        self._calls += choices
        if self._is_over_limit:
            most = self._config.max_calls_per_episode
            self._fault = f"The episode needed more than {most} calls (--max_calls_per_episode)."
            raise Refusal(self._fault, TOO_MANY_CALLS)
        if not self._has_ended:
            self._fault, self._is_full, self._is_clipped = None, False, False
            self._answering.add(task := asyncio.create_task(self._answer(call, numbers)))
            try:
                await asyncio.wait([task])
            finally:
                task.cancel()
                self._answering.remove(task)
                self._active_at = time.monotonic()
            if not task.cancelled():
                return task.result()
        raise Refusal("The episode has ended.", "invalid_api_key", 401)

    def full_context(self, reason: str) -> Refusal:
        self._fault, self._is_full = f"The context is full. {reason}", True
        return Refusal(self._fault, FULL_CONTEXT)

    async def idle(self) -> None:
        """Returns once the agent has gone `tool_timeout` without a call. The engine's time is not its own."""
        seconds = left = self._config.tool_timeout
        self._active_at = time.monotonic()
        while left > 0:
            await asyncio.sleep(left)
            left = seconds if self._answering else self._active_at + seconds - time.monotonic()

    def end(self) -> None:
        """Calls that are still being sampled are dropped: the agent never saw them."""
        self._has_ended = True
        for task in self._answering:
            task.cancel()

    def completion(self, outcome: Outcome) -> Completion:
        if self._engine_error:
            raise self._engine_error
        if not self._turns:
            return unstarted(outcome.error or self._fault or "The agent made no call with its `client`.")
        result, error = outcome.result, outcome.error
        if error and self._is_policys_doing(outcome):
            result, error = AgentResult(failure=f"{self._fault} {error}" if self._fault else error), None
        joined = join_turns(self._turns, self._outputs, result)
        return replace(joined, error=error, finish_reason="length" if self._is_full else joined.finish_reason)

    def _is_policys_doing(self, outcome: Outcome) -> bool:
        if outcome.blame == "policy" or self._is_over_limit:
            return True
        return not outcome.blame and bool(self._fault or (self._is_clipped and outcome.is_from_parsing))

    @property
    def _is_over_limit(self) -> bool:
        return self._calls > self._config.max_calls_per_episode

    async def _answer(self, call: Call, numbers: range) -> list[Reply]:
        self._note(call)
        context = await self._context_of(call)
        if (room := self._context_length - len(context.prompt_P)) < 1:
            raise self._too_long(f"{len(context.prompt_P):,} tokens")
        usual = self._request
        limits = (room, usual.max_tokens, self._config.per_turn_max_tokens, call.max_tokens)
        request = replace(
            usual,
            prompt_P=context.prompt_P,
            samples=1,
            max_tokens=min(filter(None, limits)),
            stop_strings=(*usual.stop_strings, *call.stop, *self._parser.stop_strings(functions_of(call))),
        )
        started = time.monotonic()
        try:
            sampled = await all_or_none(self._sample(request, number) for number in numbers)
        except Exception as error:  # It stops the run, whatever the agent would make of it.
            self._engine_error = error
            raise Refusal("The engine failed.", "engine_failed", 424) from error
        seconds = time.monotonic() - started
        turns = [self._turn(n, call, context, one, seconds) for n, one in zip(numbers, sampled, strict=True)]
        self._turns += turns
        return [turn.reply for turn in turns]

    async def _sample(self, request: Request, number: int) -> Completion:
        (completion,) = await self._generate(replace(request, seed=(*request.seed, number)))
        return completion

    def _note(self, call: Call) -> None:
        seconds = round(time.monotonic() - self._active_at, 6)
        for message in call.messages:
            if message["role"] == "tool":
                self._outputs.setdefault(message["tool_call_id"], (message["content"], seconds))
        if call.overridden:
            self._serving.notify(
                "overridden",
                f"The agent asked for {', '.join(call.overridden)}. Such settings would bias training, so "
                "they are ignored, and every call is sampled with the run's own.",
            )
        if call.tools and not self._chat.shows_tools:
            self._serving.notify(
                "tools",
                "The agent offers tools, but the chat template never uses `tools`, so the model is not told "
                "of them. Choose another with --chat_template_name.",
            )

    async def _context_of(self, call: Call) -> _Context:
        if reserved := sorted(RESERVED_KWARGS & call.template_kwargs.keys()):
            raise Refusal(f"chat_template_kwargs cannot set {reserved[0]}.")
        try:
            parent, text, thoughts = self._render(call)
        except Exception as error:  # A template is a program of the user's or the model's.
            raise Refusal(f"The chat template cannot render these messages: {error}") from error
        if len(text) > self._context_length * MAX_CHARS_PER_TOKEN:
            raise self._too_long(f"{len(text):,} more characters")
        text = self._serving.without_secrets(text)
        added = np.array(await self._chat.tokens_of(text, is_start=not parent), np.int32)
        prompt_P = np.concatenate([parent.tokens_S, added]) if parent else added
        return _Context(parent, prompt_P, text[-100:], thoughts)

    def _render(self, call: Call) -> tuple[Turn | None, str, tuple[str, ...]]:
        """The turn that the call goes on from, the text to add to it, and the reasoning in the two."""
        chat, kwargs = self._chat, self._row_kwargs | call.template_kwargs
        tools = call.tools if self._config.pass_tools_to_chat_template else []
        parents = [turn for turn in self._turns if turn.is_extended_by(call)] if chat.can_go_on else []
        thoughts = [message.get("reasoning_content") for message in call.messages]
        thoughts += [thought for turn in parents for thought in turn.thoughts]
        whole = chat.prompt(call.messages, tools, kwargs) if any(thoughts) or not parents else ""
        # A template may drop earlier reasoning, and the policy must not learn to rely on it then.
        shown = tuple({thought: None for thought in thoughts if thought and thought in whole})
        parents = [turn for turn in parents if set(turn.thoughts) <= set(shown)]
        if not parents:
            return None, whole, shown
        parent = max(parents, key=lambda turn: len(turn.call.messages))
        stop_ids, later = self._request.stop_token_ids, call.messages[len(parent.call.messages) + 1 :]
        closed = parent.completion.tokens_T[-1] in stop_ids
        stops = [chat.decode([token]) for token in stop_ids]
        names = {made.id: made.name for made in parent.reply.tool_calls}
        called = [names.get(message.get("tool_call_id", ""), UNNAMED) for message in later]
        return parent, chat.after_turn(chat.as_turns(later), stops, closed, kwargs, called), shown

    def _turn(self, number: int, call: Call, context: _Context, sampled: Completion, seconds: float) -> Turn:
        tokens, is_cut = sampled.tokens_T.tolist(), sampled.finish_reason == "length"
        text = self._chat.decode(tokens[:-1] if tokens[-1] in self._request.stop_token_ids else tokens)
        reading = read_turn(text, call, self._parser, is_cut, self._chat, context.cue)
        is_clipped = is_cut and len(tokens) == call.max_tokens and len(tokens) < self._request.max_tokens
        self._fault = fault_of(reading, call, is_cut and not is_clipped) or self._fault
        self._is_clipped |= is_clipped
        calls, records = [], {}
        for index, made in enumerate(reading.calls):
            name, problem = f"call_{number}_{index}", problem_of(made, call)
            if isinstance(made, ToolCall):
                calls.append(replace(made, id=name))
                records[name] = CallRecord(made.name, made.args, problem or "", 0.0, success=not problem)
            else:
                records[name] = CallRecord(MALFORMED, {}, made.problem, 0.0, success=False)
        sizes = len(context.prompt_P), len(tokens)
        reply = Reply(str(number), reading.content, reading.reasoning, tuple(calls), is_cut, *sizes)
        if parent := context.parent:  # Each call brings a copy of the conversation, and one is enough.
            known = parent.call.messages
            call = replace(call, messages=[*known, *call.messages[len(known) :]], tools=parent.call.tools)
        return Turn(
            number=number,
            call=call,
            parent=parent,
            prompt_P=context.prompt_P,
            completion=sampled,
            seconds=round(seconds, 6),
            text=text,
            reply=reply,
            hides_text=reading.hides_text,
            thoughts=(*context.thoughts, reading.reasoning) if reading.reasoning else context.thoughts,
            tool_calls=records,
        )

    def _too_long(self, size: str) -> Refusal:
        return self.full_context(
            f"The messages are {size}, and with the reply they must fit in {self._context_length:,} tokens "
            "(--max_prompt_token_length plus --response_length)."
        )
