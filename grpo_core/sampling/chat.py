"""The tokens before and between the policy's turns, as the chat template would write them.

A conversation that goes on is never rendered again, since that would tokenise what was sampled anew. The
template renders only the new messages, after a stand-in for the policy's turn, and all up to it is dropped.
"""

import asyncio
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from tokenizers import Tokenizer

from grpo_core.data.messages import Message
from grpo_core.envs.interface import Schema

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MAX_CHARS_PER_TOKEN = 64
"""On average. A text with more for each token that still fits is cut or refused before it is tokenised."""

UNNAMED = "unknown"  # the tool of a call that could not be read

_TURN = "grpo-flow turn"
_OPENING = [{"role": "user", "content": "grpo-flow question"}, {"role": "assistant", "content": _TURN}]


@dataclass(frozen=True)
class ChatSpec:
    tokenizer_json: str = field(repr=False)
    template: str = field(repr=False)
    variables: dict[str, Any]
    """The template's arguments, with `eos_token` and the like."""

    @classmethod
    def of(
        cls, tokenizer: "PreTrainedTokenizerBase", template_kwargs: dict[str, Any], has_schemas: bool
    ) -> Self:
        # Some tokenizers have a second template, for conversations with tools.
        template = tokenizer.get_chat_template(tools=[] if has_schemas else None)
        return cls(
            tokenizer.backend_tokenizer.to_str(), template, tokenizer.special_tokens_map | template_kwargs
        )


class Chat:
    def __init__(self, spec: ChatSpec) -> None:
        from transformers.utils.chat_template_utils import render_jinja_template  # Takes a second.

        self._spec, self._render_template = spec, render_jinja_template
        self._tokenizer = Tokenizer.from_str(spec.tokenizer_json)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        added = self._tokenizer.get_added_tokens_decoder().values()
        special = [token.content for token in added if token.special and len(token.content) > 1]
        self._anchor = special[0] if special else ""
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        # Some templates, such as gpt-oss's and Gemma 4's, write a result only after its call, by its name.
        self._names_results = False
        self._has_tool_role = self.can_render("tool")
        if not self._has_tool_role:
            self._names_results = True
            self._names_results = self._has_tool_role = self.can_render("tool")
        self._takes_result_and_reply = self.can_render("tool", "user")
        self._has_developer_role = "developer" in spec.template
        self.can_go_on = self.can_render("user")
        self.shows_tools = "tools" in spec.template
        self.writes_calls = "tool_calls" in spec.template
        self.thinks = "<think>" in spec.template or "reasoning_content" in spec.template

    def can_render(self, *roles: str) -> bool:
        """Whether the template writes messages of these roles that follow the policy's turn."""
        try:
            text = self.after_turn([{"role": role, "content": "grpo-flow reply"} for role in roles])
            return text.count("grpo-flow reply") >= len(roles)
        except Exception:  # A template is a program of the user's or the model's, and can fail in any way.
            return False

    def written_call(self, name: str, arguments: dict[str, Any]) -> str:
        """A turn of the policy's that makes this call. Empty if the template does not write it."""
        try:
            text = self._render([_OPENING[0], _calling([name], arguments)], {}, cues=False)
        except Exception:
            return ""
        return text.rstrip().removesuffix(self._spec.variables.get("eos_token", "")) if name in text else ""

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False)

    def encode(self, text: str, is_start: bool = False) -> list[int]:
        """SentencePiece adds a space at the start of a text, but not in its middle."""
        anchor = "" if is_start else self._anchor
        # The batch form lets other threads run.
        (encoding,) = self._tokenizer.encode_batch([anchor + text], add_special_tokens=False)
        return encoding.ids[bool(anchor) :]

    async def tokens_of(self, text: str, is_start: bool = False) -> list[int]:
        if len(text) < 2000:  # A short text takes less time than handing it to a thread.
            return self.encode(text, is_start)
        return await asyncio.to_thread(self.encode, text, is_start)

    def as_text(self, output: str) -> str:
        """A space goes into any special token that a tool wrote, so that it cannot pose as a turn."""
        return self._special.sub(lambda token: f"{token[0][0]} {token[0][1:]}", output)

    def as_turns(self, messages: Sequence[Message]) -> list[Message]:
        """In roles that the template knows, and with special tokens only in the assistant's."""
        turns: list[Message] = []
        for role, alike in itertools.groupby(messages, lambda message: message["role"]):
            own = [m if role == "assistant" else m | {"content": self.as_text(m["content"])} for m in alike]
            if role == "tool" and not self._has_tool_role:
                own = [{"role": "user", "content": "\n".join(_wrapped(one["content"]) for one in own)}]
            elif role == "developer" and not self._has_developer_role:
                own = [one | {"role": "system"} for one in own]
            elif role == "assistant" and self._names_results:  # gpt-oss's word for it
                own = [
                    m | {"thinking": m["reasoning_content"]} if "reasoning_content" in m else m for m in own
                ]
            turns += own
        return turns

    def prompt(self, messages: Sequence[Message], tools: Sequence[Schema], kwargs: Mapping[str, Any]) -> str:
        """A whole conversation, with the cue for the policy's turn."""
        return self._render(self.as_turns(messages), {**kwargs, "tools": list(tools) or None})

    def between_turns(
        self,
        results: list[tuple[str, str]],
        reply: str | None,
        stops: Sequence[str],
        closed: bool,
        row_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        """`after_turn`, for a user's `reply` and the `results` of tools, each after its tool's name."""
        messages = [{"role": "tool", "content": result} for _, result in results]
        if results and not (self._has_tool_role if reply is None else self._takes_result_and_reply):
            wrapped = [_wrapped(result) for _, result in results]
            messages, reply = [], "\n".join(wrapped if reply is None else [*wrapped, reply])
        messages += [] if reply is None else [{"role": "user", "content": reply}]
        return self.after_turn(messages, stops, closed, row_kwargs, [name for name, _ in results])

    def after_turn(
        self,
        messages: list[Message],
        stops: Sequence[str] = (),
        closed: bool = False,
        kwargs: Mapping[str, Any] | None = None,
        called: Sequence[str] = (),
    ) -> str:
        """Ends the policy's turn, adds the messages, and cues the next turn.

        If the policy `closed` its turn with one of the stop tokens, the template's own is left out. `called`
        names the tools whose results the messages begin with.
        """
        any_stop = "|".join(map(re.escape, stops))
        if self._names_results and messages and messages[0]["role"] == "tool":
            text = self._after_calls(messages, called, any_stop, kwargs or {})
        else:
            text = self._render([*_OPENING, *messages], kwargs or {}).partition(_TURN)[2]
        ending = re.match(rf"\s*({any_stop})", text) if closed else None
        return text[ending.end() :] if ending else text

    def _after_calls(
        self, messages: list[Message], called: Sequence[str], any_stop: str, kwargs: Mapping[str, Any]
    ) -> str:
        """The stand-in makes a call for each result. The text begins with the stop token that ends those."""
        results = list(itertools.takewhile(lambda message: message["role"] == "tool", messages))
        names = [*called, *[UNNAMED] * len(results)][: len(results)]
        opening: list[Message] = [_OPENING[0], _calling(names, {})]
        results = [
            result | {"tool_call_id": call["id"]}
            for call, result in zip(opening[1]["tool_calls"], results, strict=True)
        ]
        before = self._render(opening, kwargs, cues=False)
        whole = self._render([*opening, *results, *messages[len(results) :]], kwargs)
        if not whole.startswith(before):
            raise ValueError("it rewrites a call once that has a result")
        ending = re.search(rf"({any_stop})\s*\Z", before)
        return whole[ending.start() if ending else len(before) :]

    def _render(self, messages: list[Message], kwargs: Mapping[str, Any], cues: bool = True) -> str:
        (text,), _ = self._render_template(
            conversations=[messages],
            chat_template=self._spec.template,
            add_generation_prompt=cues,
            **{**self._spec.variables, **kwargs},
        )
        return text


def _calling(names: Sequence[str], arguments: dict[str, Any]) -> Message:
    """Mistral's templates take only ids of nine characters."""
    calls = [
        {"id": f"{index:09}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, name in enumerate(names)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _wrapped(result: str) -> str:
    return f"<tool_response>\n{result}\n</tool_response>"
