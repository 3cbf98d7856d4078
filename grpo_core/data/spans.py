"""Which tokens of a conversation the assistant wrote, under any chat template.

A template is a program, so we learn what it does by running it: on the turns before, and with a marker in
place of the turn. Joining turns rendered one by one would be wrong for Qwen3's, which rewrites earlier ones.
"""

import copy
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from grpo_core.config.data import DataConfig
from grpo_core.data.encoding import Encoder, Tokenizer
from grpo_core.data.messages import Message, function_of
from grpo_core.data.templates import render
from grpo_core.envs.interface import Schema

_MARKER = "\ue000\ue001\ue000"  # private-use characters, which no filter of a template changes


class Marked(NamedTuple):
    text: str
    spans: list[tuple[int, int]]
    """Of characters: each answer, with the token that ends it."""
    warning: str = ""
    """`prompt_mismatch` or `no_reasoning`, if the last answer is not shown as a model would give it."""


class Tokens(NamedTuple):
    ids_S: NDArray[np.int32]
    is_target_S: NDArray[np.bool_]


class AnswerFinder:
    def __init__(self, tokenizer: Tokenizer, config: DataConfig) -> None:
        self._tokenizer, self._config = tokenizer, config
        self._encoder = Encoder(tokenizer)
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        longest_first = sorted(special, key=len, reverse=True)
        self._closer = re.compile(rf"\s*({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def mark(
        self,
        messages: list[Message],
        tools: Sequence[Schema],
        first_turn: int = 0,
        may_be_blank: bool = False,
    ) -> Marked:
        """The text up to the end of its last answer. Answers before `first_turn` are only context."""
        turns = [i for i in range(max(first_turn, 1), len(messages)) if _is_target(messages[i])]
        if not any(may_be_blank or _says_something(messages[turn]) for turn in turns):
            return Marked("", [])
        messages = messages[: turns[-1] + 1]
        text = self._render(messages, tools)
        spans = []
        for turn in turns:
            prompt = render(self._tokenizer, messages[:turn], self._config, tools)
            spans.append(self._span(text, prompt, messages, turn, tools))
        for turn, (start, end, _) in zip(turns, spans, strict=True):
            _check_calls_shown(messages[turn], turn, text[start:end])
        start, end, is_closed = spans.pop()
        # Without a last token to learn, the model would never stop.
        text = text[:end] + ("" if is_closed else self._tokenizer.eos_token or "")
        marked = Marked(text, [*(span[:2] for span in spans), (start, len(text))])
        return self._after_generation_prompt(marked, prompt, messages[-1])

    def mark_after(self, prompt: str, answer: Message) -> Marked:
        """For a prompt that is already templated: the answer follows it as the template would write one."""
        marked = self.mark([{"role": "user", "content": "a"}, answer], ())
        if not marked.spans:
            return marked
        text = prompt + marked.text[marked.spans[0][0] :]
        return Marked(text, [(len(prompt), len(text))], marked.warning)

    def with_config(self, config: DataConfig) -> "AnswerFinder":
        other = copy.copy(self)
        other._config = config
        return other

    def _after_generation_prompt(self, marked: Marked, prompt: str, last: Message) -> Marked:
        """Some templates write a finished answer without the cue that asks for one, or drop its reasoning."""
        text, (*earlier, (start, _)), answer = marked.text, marked.spans, last["content"]
        reasoning = answer.partition("</think>")[0].replace("<think>", "") if "</think>" in answer else ""
        apart = str(last.get("reasoning_content") or "").strip()
        if apart and apart not in text[start:]:
            return marked._replace(warning="no_reasoning")
        if text.startswith(prompt) and reasoning.strip() in text[start:]:
            return marked
        is_thinking = prompt.rstrip().endswith("<think>")
        keeps_earlier = prompt.startswith(text[: earlier[-1][1]] if earlier else "")
        if last.get("tool_calls") or not keeps_earlier or (is_thinking and "</think>" not in answer):
            return marked._replace(warning="prompt_mismatch")
        if is_thinking and answer.lstrip().startswith("<think>"):
            answer = answer.lstrip().removeprefix("<think>").removeprefix(prompt.rpartition("<think>")[2])
        closers = [closer[0] for closer in self._closer.finditer(text, start) if closer.end() == len(text)]
        text = prompt + answer.rstrip() + "".join(closers)
        return Marked(text, [*earlier, (len(prompt), len(text))])

    def tokenise(self, conversations: Sequence[Marked]) -> list[Tokens]:
        """A token that straddles the start of an answer belongs to it."""
        encoded = self._encoder.encode([one.text for one in conversations], with_offsets=True)
        found = []
        for one, (ids, offsets) in zip(conversations, encoded, strict=True):
            starts_S, ends_S = np.array(offsets, np.int64).reshape(-1, 2).T
            is_target_S = np.zeros(len(ids), bool)
            for start, end in one.spans:
                is_target_S |= (ends_S > start) & (starts_S < end)
            is_target_S[:1] = False  # nothing comes before it to predict it
            found.append(Tokens(np.array(ids, np.int32), is_target_S))
        return found

    def _span(
        self, text: str, prompt: str, messages: list[Message], turn: int, tools: Sequence[Schema]
    ) -> tuple[int, int, bool]:
        """Its start, its end, and whether a special token ends it. `prompt` is what asks for this turn."""
        stand_in = {"role": "assistant", "content": _MARKER}
        try:
            probe = self._render([*messages[:turn], stand_in, *messages[turn + 1 :]], tools)
        except ValueError:  # it may insist on the call that a later tool message answers
            probe = ""
        head, found, tail = probe.partition(_MARKER)
        start = len(prompt) if text.startswith(prompt) else _shared_length(text, head)
        if found and text.endswith(tail) and 0 < start <= len(text) - len(tail):
            closer = self._closer.match(tail)
            return start, len(text) - len(tail) + (closer.end() if closer else 0), bool(closer)
        # A turn that calls a tool may end otherwise than the stand-in.
        so_far = self._render(messages[: turn + 1], tools).rstrip()
        if (probe and not found) or not text.startswith(so_far) or not 0 < start < len(so_far):
            raise ValueError(
                f"the chat template leaves out or rewrites turn {turn + 1}, so its tokens cannot be found. "
                "Choose another with --chat_template_name"
            )
        ends = [closer.end() for closer in self._closer.finditer(so_far, start)]
        return start, len(so_far), len(so_far) in ends

    def _render(self, messages: list[Message], tools: Sequence[Schema]) -> str:
        return render(self._tokenizer, messages, self._config, tools, add_generation_prompt=False)


def turn_closers(tokenizer: Tokenizer, config: DataConfig) -> list[int]:
    """The special token that ends an answer, if there is one."""
    finder = AnswerFinder(tokenizer, config)
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    last = finder.tokenise([finder.mark(turns, ())])[0].ids_S[-1:].tolist()
    return [token for token in last if token in tokenizer.added_tokens_decoder]


def _shared_length(text: str, other: str) -> int:
    pairs = enumerate(zip(text, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(text), len(other)))


def _is_target(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _check_calls_shown(message: Message, turn: int, answer: str) -> None:
    calls = message.get("tool_calls")
    for call in calls if isinstance(calls, list) else ():
        if str(function_of(call).get("name", "")) not in answer:
            raise ValueError(
                f"the chat template leaves out the tool_calls of turn {turn + 1}. Choose one that writes "
                "them with --chat_template_name, or put the calls in the turn's content"
            )


def _says_something(message: Message) -> bool:
    return bool(message["content"].strip() or message.get("tool_calls"))
