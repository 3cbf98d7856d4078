"""A row's conversation as the text that the model reads, with nothing in it lost on the way."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from grpo_core.config.data import RESERVED_KWARGS, DataConfig
from grpo_core.data.encoding import Encoder, Tokenizer
from grpo_core.data.messages import Message, without_nulls
from grpo_core.data.notes import enforces
from grpo_core.data.rows import Row, object_from_text
from grpo_core.data.templates import render
from grpo_core.envs.interface import Schema

_MARKER = "\ue000{}\ue001"  # private-use characters, which no filter of a template changes
_TAG = re.compile(r"<[^<>\n]+>|\[/?\w+\]")
# A whole prompt in the form of ChatML, Llama 3, Gemma, Tulu or Phi, DeepSeek, or Mistral and Llama 2.
_COMMON_FORMS = re.compile(
    r"\s*(<s>|<bos>|<\|begin\w+\|>|<\uff5cbegin\S+?>)?\s*("
    r"<\|im_start\|>.*<\|im_start\|>assistant|<\|start_header_id\|>.*>assistant<\|end_header_id\|>"
    r"|<start_of_turn>.*<start_of_turn>model|<\|(system|user)\|>.*<\|assistant\|>"
    r"|<\uff5cUser\uff5c>.*<\uff5cAssistant\uff5c>|\[INST\].*\[/INST\])",
    re.DOTALL,
)


class Rendered(NamedTuple):
    text: str
    notes: set[str]
    """What was done beyond filling in the template: keys of `notes.NOTES`."""


def with_row_kwargs(config: DataConfig, row: Row) -> DataConfig:
    """The row's `chat_template_kwargs` win over `template_kwargs`. With none, it is `config` itself."""
    kwargs = row_kwargs(row.get("chat_template_kwargs"))
    if not kwargs:
        return config
    return config.model_copy(update={"template_kwargs": config.template_kwargs | kwargs})


def row_kwargs(cell: object) -> dict:
    kwargs = without_nulls(object_from_text(cell, "chat_template_kwargs"))
    if reserved := sorted(RESERVED_KWARGS & kwargs.keys()):
        raise ValueError(f"'chat_template_kwargs' cannot set {reserved[0]}, which is not the template's own")
    return kwargs


class Renderer:
    """A template is a program, so what it does with a turn is learnt by running it on markers."""

    def __init__(self, tokenizer: Tokenizer, config: DataConfig) -> None:
        self._tokenizer, self._config = tokenizer, config
        self.encoder = Encoder(tokenizer)
        self._hidden: dict[tuple[str, ...], list[int] | None] = {}
        self._bos = tokenizer.bos_token or ""
        head, _, self._tail = self._probe("user").partition(_MARKER.format(0))
        self._writes_bos = bool(self._bos) and head.startswith(self._bos)
        self._user_opener = head[max((tag.start() for tag in _TAG.finditer(head)), default=0) :].strip()
        heads = [head, self._probe("system", "user").partition(_MARKER.format(0))[0]]
        starts = [text.removeprefix(self._bos).strip() for text in heads]
        self._openers = tuple(tag[0] if (tag := _TAG.match(text)) else text[:40] for text in starts if text)

    def prompt(self, messages: list[Message], config: DataConfig, tools: Sequence[Schema]) -> Rendered:
        """A last turn of the assistant's is left open, for the model to go on with."""
        has_prefill = len(messages) > 1 and messages[-1]["role"] == "assistant"
        turns = messages[:-1] if has_prefill else messages
        if (text := self.already_templated(turns)) is not None:
            notes = {"templated"}
        else:
            turns, notes = self.fitted(turns)
            text = render(self._tokenizer, turns, config, tools)
        if has_prefill:
            text, notes = self._prefilled(text, messages[-1]), notes | {"prefill"}
        return Rendered(text, notes | ({"template_kwargs"} if config is not self._config else set()))

    def already_templated(self, messages: list[Message]) -> str | None:
        """The whole prompt, if it is one text that opens a turn as the template does, and ends it so too."""
        if not messages or messages[-1]["role"] != "user":
            return None
        text = messages[-1]["content"].lstrip()
        ending = self._tail.partition("<think>")[0].strip()
        closer = tag[0] if (tag := _TAG.match(ending)) else None
        opens_a_turn = text.removeprefix(self._bos).lstrip().startswith(self._openers)
        lacks_only_the_cue = opens_a_turn and closer != ending and self._user_opener in text
        if closer and lacks_only_the_cue and text.rstrip().endswith(closer):
            text = text.rstrip() + self._tail.partition(closer)[2]
        is_whole = opens_a_turn and bool(ending) and ending in text
        if not is_whole and _COMMON_FORMS.match(text):
            if self._openers and enforces("a prompt must not be in another template's form"):
                raise ValueError(
                    "its prompt is already templated, but not as this chat template would write it. Give the "
                    "plain text or a list of turns, or the template that was used with --chat_template_name"
                )
            is_whole = not self._openers  # a template that marks no turns leaves that to the prompts
        if is_whole and len(messages) > 1 and enforces("a templated prompt must be the only turn"):
            raise ValueError(
                "its prompt is already templated, so a system prompt or other turn cannot join it"
            )
        if not is_whole or len(messages) > 1:
            return None
        return self._bos + text if self._writes_bos and not text.startswith(self._bos) else text

    def fitted(self, messages: list[Message]) -> tuple[list[Message], set[str]]:
        """Turns that the template shows in full, in which only the assistant writes special tokens."""
        plain = [
            turn if turn["role"] == "assistant" else turn | {"content": self.encoder.as_text(turn["content"])}
            for turn in messages
        ]
        notes = {"special_text"} if plain != messages else set()
        if self._left_out(plain) == []:
            return plain, notes
        renamed = [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in plain]
        system = "\n\n".join(turn["content"] for turn in renamed if turn["role"] == "system")
        merged = [{"role": "system", "content": system}, *(t for t in renamed if t["role"] != "system")]
        for turns in (renamed, merged) if system else ():
            if self._left_out(turns) == []:
                return turns, notes | {"as_system"}
        if (hidden := self._left_out(plain)) and enforces("the chat template must show every turn"):
            raise ValueError(
                f"the chat template leaves out turn {hidden[0] + 1}, whose role is "
                f"{plain[hidden[0]]['role']!r}. Choose another with --chat_template_name"
            )
        return plain, notes  # the template fails on these roles, and will say why

    def _left_out(self, messages: list[Message]) -> list[int] | None:
        """The turns, other than the assistant's, that the template skips. None if it fails."""
        roles = tuple(turn["role"] for turn in messages)
        if set(roles) <= {"user", "assistant"}:
            return []
        if roles not in self._hidden:
            asked = [i for i, role in enumerate(roles) if role != "assistant"]
            marked = [t | {"content": _MARKER.format(i)} if i in asked else t for i, t in enumerate(messages)]
            try:
                text = render(self._tokenizer, marked, self._config, add_generation_prompt=False)
            except ValueError:
                return None
            self._hidden[roles] = [i for i in asked if _MARKER.format(i) not in text]
        return self._hidden[roles]

    def _prefilled(self, text: str, turn: Message) -> str:
        """After the cue, and not as a finished turn, which many templates would trim or rewrite."""
        if turn.get("tool_calls") or turn.get("reasoning_content"):
            raise ValueError("the assistant's last turn is a prefill, which can hold only `content`")
        prefill = turn["content"]
        if text.rstrip().endswith("<think>") and prefill.lstrip().startswith("<think>"):
            return text.rpartition("<think>")[0] + prefill.lstrip()
        needs_space = text.endswith(":") and self._has_space_after_cue and not prefill[:1].isspace()
        return text + " " * needs_space + prefill

    @cached_property
    def _has_space_after_cue(self) -> bool:
        return f": {_MARKER.format(1)}" in self._probe("user", "assistant")

    def _probe(self, *roles: str) -> str:
        turns = [{"role": role, "content": _MARKER.format(i)} for i, role in enumerate(roles)]
        try:
            return render(self._tokenizer, turns, self._config)
        except ValueError:
            return ""
