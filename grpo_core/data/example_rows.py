"""From a source's rows to the tokens that SFT, DPO and distillation train on, and the rules for odd ones."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from grpo_core.common.errors import InputError
from grpo_core.config.data import DataConfig
from grpo_core.config.objectives import SupervisedConfig
from grpo_core.data.encoding import Tokenizer
from grpo_core.data.messages import (
    Message,
    check_text_only,
    demonstration,
    preference,
    tool_schemas,
    with_system_prompt,
)
from grpo_core.data.rendering import Renderer, with_row_kwargs
from grpo_core.data.rows import Row, as_json
from grpo_core.data.spans import AnswerFinder, Marked, Tokens
from grpo_core.data.teacher_run import TeacherLogprobs
from grpo_core.data.templates import read_system_prompt

Record = dict[str, Any]
StatusAndRecords = tuple[str, list[Record]]
"""A row's status and, if kept, its records: the columns of `example_set.SCHEMA`, or `teacher` for two."""

# Few tokens are this long. It keeps a giant cell from taking gigabytes to tokenise, only to be cut.
_MAX_CHARS_PER_TOKEN = 64


class TokenisedRow(NamedTuple):
    status: str
    records: list[Record]
    place: str
    notes: set[str]
    """Keys of `notes.NOTES`."""


class ExampleTokeniser:
    def __init__(
        self, data: DataConfig, supervised: SupervisedConfig, tokenizer: Tokenizer, limit: int
    ) -> None:
        """A conversation of more than `limit` tokens is cut only if `max_seq_length` asks for that."""
        self._data, self._supervised, self._limit = data, supervised, limit
        self._renderer = Renderer(tokenizer, data)
        self._finder, self._vocabulary = AnswerFinder(tokenizer, data), len(tokenizer)
        self.system_prompt = read_system_prompt(data)

    def make(self, rows: Sequence[Row]) -> list[TokenisedRow]:
        read = [self._read(row) for row in rows]
        tokens = iter(self._finder.tokenise([side for _, sides, _ in read for side in sides]))
        results = []
        for row, (shared, sides, notes) in zip(rows, read, strict=True):
            own = [next(tokens) for _ in sides]
            status, records = self._pair(*own) if len(own) == 2 else self._single(own[0], row)
            if status == "whole":
                status = next((side.warning for side in sides if side.warning), status)
            results.append(TokenisedRow(status, [record | shared for record in records], row.place, notes))
        return results

    def _read(self, row: Row) -> tuple[Record, list[Marked], set[str]]:
        data, is_pair = self._data, self._supervised.spec.rows == "pairs"
        try:
            check_text_only(row)
            sides, tools = preference(row, data) if is_pair else [demonstration(row, data)], tool_schemas(row)
            sides = [with_system_prompt(side, self.system_prompt) for side in sides]
            first_turn = _first_difference(*sides) if is_pair else 0
            if is_pair and _differ_in_prompt(sides, first_turn):
                first_turn = max(map(len, sides))  # which leaves nothing to train on
            own = with_row_kwargs(data, row)
            finder, notes = self._finder.with_config(own), set[str]() if own is data else {"template_kwargs"}
            marked = []
            for index, side in enumerate(sides):
                if first_turn < len(side) and (prompt := self._renderer.already_templated(side[:-1])):
                    marked.append(finder.mark_after(prompt, side[-1]))
                    notes.add("templated")
                    continue
                turns, more = self._renderer.fitted(side)
                notes |= more
                # To stop at once is a real answer to reject.
                marked.append(finder.mark(turns, tools, first_turn + len(turns) - len(side), index == 1))
            teacher = row.get("teacher")
            shared = {
                "prompt_id": teacher.prompt_id if isinstance(teacher, TeacherLogprobs) else row.content_id()
            }
        except ValueError as error:
            raise InputError(f"{row.where}: {error}") from error
        if self._supervised.spec.is_teacher:  # for the student, whose template may be another
            kwargs = {} if own is data else {"chat_template_kwargs": row.get("chat_template_kwargs")}
            shared["columns"] = as_json({"messages": sides[0], "tools": tools} | kwargs)
        most = (self._limit + 1) * _MAX_CHARS_PER_TOKEN
        return shared, [side._replace(text=side.text[:most]) for side in marked], notes

    def _single(self, tokens: Tokens, row: Row) -> StatusAndRecords:
        if not tokens.is_target_S.any() and len(tokens.ids_S) <= self._limit:
            return "no_answer", []
        targets = np.flatnonzero(tokens.is_target_S[: self._limit])
        may_be_cut = self._supervised.max_seq_length or len(tokens.ids_S) <= self._limit
        if not (len(targets) and may_be_cut):
            return "too_long", []
        taught = {}
        if isinstance(teacher := row.get("teacher"), TeacherLogprobs):
            targets = targets[: len(teacher.targets_T)]  # the teacher's limit may have been lower
            taught = {"teacher": teacher.top_for(tokens.ids_S[targets], self._vocabulary, row.where)}
        record = _record(tokens, targets[0], targets[-1] + 1, 0) | taught
        return "whole" if record["finish_reason"] == "stop" else "cut", [record]

    def _pair(self, chosen: Tokens, rejected: Tokens) -> StatusAndRecords:
        sides = (chosen, rejected)
        if max(len(side.ids_S) for side in sides) > self._limit:
            return "too_long", []
        if not all(side.is_target_S.any() for side in sides):
            return "no_answer", []
        # The prompt is what both sides have before either's first target.
        start = min(int(side.is_target_S.argmax()) for side in sides)
        start = int(np.append(chosen.ids_S[:start] != rejected.ids_S[:start], True).argmax())
        if not start or np.array_equal(chosen.ids_S, rejected.ids_S):
            return "no_contrast", []
        return "whole", [_record(side, start, len(side.ids_S), index) for index, side in enumerate(sides)]


def _first_difference(chosen: list[Message], rejected: list[Message]) -> int:
    """Of equal conversations, the last turn."""
    pairs = enumerate(zip(map(_said, chosen), map(_said, rejected), strict=False))
    return next((turn for turn, (a, b) in pairs if a != b), min(len(chosen), len(rejected)) - 1)


def _said(message: Message) -> list[Any]:
    """Less any notes on the turn, such as which model wrote it."""
    return [message.get(key) for key in ("role", "content", "tool_calls", "reasoning_content")]


def _differ_in_prompt(sides: list[list[Message]], turn: int) -> bool:
    return all(0 <= turn < len(side) and side[turn]["role"] != "assistant" for side in sides)


def _record(tokens: Tokens, start: int, end: int, sample_idx: int) -> Record:
    return {
        "sample_idx": sample_idx,
        "prompt_tokens": tokens.ids_S[:start],
        "response_tokens": tokens.ids_S[start:end],
        "loss_mask": tokens.is_target_S[start:end],
        "finish_reason": "stop" if end == len(tokens.ids_S) else "length",
    }
