"""The tokens between two of the policy's turns, as the chat template would write them.

The conversation is never rendered again, since that would tokenise what was sampled anew. The template
renders only the new messages, after a stand-in for the policy's turn, and all up to the stand-in is dropped.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from tokenizers import Tokenizer

from grpo_core.data.messages import Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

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
        self._has_tool_role = self.can_render("tool")

    def can_render(self, role: str) -> bool:
        """Whether the template writes a message of this role that follows the policy's turn."""
        try:
            return "grpo-flow reply" in self._render([{"role": role, "content": "grpo-flow reply"}])
        except Exception:  # A template is a program of the user's or the model's, and can fail in any way.
            return False

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False)

    def encode(self, text: str) -> list[int]:
        """As in the middle of a text. At the start, SentencePiece would add a space."""
        # The batch form lets other threads run.
        (encoding,) = self._tokenizer.encode_batch([self._anchor + text], add_special_tokens=False)
        return encoding.ids[bool(self._anchor) :]

    def as_text(self, output: str) -> str:
        """A space goes into any special token that a tool wrote, so that it cannot pose as a turn."""
        return self._special.sub(lambda token: f"{token[0][0]} {token[0][1:]}", output)

    def between_turns(
        self,
        results: list[str],
        reply: str | None,
        stops: Sequence[str],
        closed: bool,
        row_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        """Ends the policy's turn, adds tools' `results` and a user's `reply`, and cues the next turn.

        If the policy `closed` its turn with one of the stop tokens, the template's own is left out.
        """
        messages = [{"role": "tool", "content": result} for result in results]
        if results and not self._has_tool_role:
            wrapped = [f"<tool_response>\n{result}\n</tool_response>" for result in results]
            messages, reply = [], "\n".join(wrapped if reply is None else [*wrapped, reply])
        messages += [] if reply is None else [{"role": "user", "content": reply}]
        text = self._render(messages, row_kwargs)
        ending = re.match(rf"\s*({'|'.join(map(re.escape, stops))})", text) if closed else None
        return text[ending.end() :] if ending else text

    def _render(self, messages: list[Message], row_kwargs: Mapping[str, Any] | None = None) -> str:
        (text,), _ = self._render_template(
            conversations=[[*_OPENING, *messages]],
            chat_template=self._spec.template,
            add_generation_prompt=True,
            **{**self._spec.variables, **(row_kwargs or {})},
        )
        return text.partition(_TURN)[2]
