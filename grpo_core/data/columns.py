"""Finds a row's conversation, verifiers and ground truths, whatever its columns are called."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from grpo_core.config.data import DataConfig
from grpo_core.data.messages import (
    PROMPT_COLUMNS,
    Message,
    check_text_only,
    prompt_messages,
    with_system_column,
    with_system_prompt,
)
from grpo_core.data.rows import Row, as_json, as_text, fold_name, is_blank, list_from_text, object_from_text

_ANSWER_COLUMNS = ("ground_truth", "reward_model", "reward_model.ground_truth", "answer", "solution")
_MATHS_VERIFIERS = {"gsm8k", "math", "strict_math"}
_SINGLE_ANSWER_VERIFIERS = _MATHS_VERIFIERS | {"flan", "puzzle", "string_matcher"}
_GROUPED_NUMBER = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
# The values of `data_source` by which verl chooses its own graders of maths.
_DATA_SOURCES = {
    "gsm8k": re.compile(r"(openai/)?gsm8k", re.IGNORECASE),
    "math": re.compile(r"(.+/)?math(-500|-lighteval|_dapo.*)?|aime.*|numina_.+", re.IGNORECASE),
}


@dataclass(frozen=True)
class Example:
    """A row in standard form: a `Prompt` but for its tokens."""

    prompt_id: str
    messages: list[Message]
    """A final assistant turn is a prefill."""
    datasets: tuple[str, ...]
    ground_truths: tuple[str, ...]
    columns: str
    lacks_answer: bool
    """Whether a verifier would compare responses with nothing, and so reward only blank ones."""
    answers: tuple[str, ...]
    """`ground_truths`, or with no verifier the one that the user's own reward is given."""
    notes: set[str]
    """Keys of `notes.NOTES`."""


def map_row(
    row: Row,
    config: DataConfig,
    system_prompt: str | None = None,
    remap: Mapping[str, str] | None = None,
    verifiers: Collection[str] | None = None,
    needs_prompt: bool = True,
) -> Example | None:
    """None if the row's prompt is blank, and is needed. A `ValueError` says what else is wrong with it.

    `remap` gives the verifier of a `dataset` that is not its own, which decides how its answer is read.
    If `verifiers` are given, as when the user has a reward of their own, any other `dataset` is a label.
    """
    check_text_only(row)
    reader = RowReader(row, config, remap or {}, verifiers)
    messages = reader.conversation(system_prompt) if needs_prompt or reader.has_prompt else []
    if not (messages or needs_prompt):
        return reader.example(reader.system_turns(system_prompt))
    return reader.example(messages) if messages else None


class RowReader:
    """Of one row. The arguments are those of `map_row`."""

    def __init__(
        self, row: Row, config: DataConfig, remap: Mapping[str, str], verifiers: Collection[str] | None
    ) -> None:
        self._row, self._config, self._remap, self._verifiers = row, config, remap, verifiers
        self._names_its_column = config.ground_truths_key != "ground_truth"
        self._has_truth = self._names_its_column or bool(row.find(*_ANSWER_COLUMNS))
        self._notes: set[str] = set()
        self.has_prompt = bool(config.prompt_key or row.find(config.sft_messages_key, *PROMPT_COLUMNS))

    def conversation(self, system_prompt: str | None) -> list[Message]:
        own = prompt_messages(self._row, self._config)
        if not any(message["content"] for message in own if message["role"] != "system"):
            return []
        messages = with_system_column(self._row, own)
        if messages is not own and system_prompt is None:
            self._notes.add("system_column")
        return with_system_prompt(messages, system_prompt)

    def system_turns(self, system_prompt: str | None) -> list[Message]:
        """Of a row that asks nothing itself."""
        own = prompt_messages(self._row, self._config) if self.has_prompt else []
        messages = with_system_column(self._row, own or [{"role": "user", "content": ""}])
        return [one for one in with_system_prompt(messages, system_prompt) if one["role"] == "system"]

    def example(self, messages: list[Message]) -> Example:
        row = self._row
        datasets, truths = self._datasets_and_truths()
        # Columns such as `answer` stay under their own names too, for a user's reward to read.
        columns = {name: value for name, value in row.values.items() if fold_name(name) != "messages"}
        answers = truths
        if datasets:
            if "label" not in self._notes:
                columns.pop(row.find("dataset") or "", None)
            if not self._names_its_column:
                columns.pop(row.find("ground_truth") or "", None)
        elif self._has_truth:
            columns["ground_truth"] = self._truth_cell()
            answers = (as_text(columns["ground_truth"]).strip(),)
        lacks_answer = any(
            self._remap.get(name, name) in _SINGLE_ANSWER_VERIFIERS and not truth
            for name, truth in zip(datasets, truths, strict=True)
        )
        text = as_json({**columns, "messages": messages})
        return Example(row.content_id(), messages, datasets, truths, text, lacks_answer, answers, self._notes)

    def _datasets_and_truths(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        if (named := self._named_verifiers()) is None:
            return (), ()
        names = _names_in(named)
        if not all(names):
            raise ValueError(f"a verifier's name is blank in {as_json(named)[:80]}")
        verifiers = tuple(self._remap.get(name, name) for name in names)
        value = self._ground_truth(verifiers)
        if len(names) > 1:
            value = list_from_text(value, self._config.ground_truths_key)
        elif isinstance(named, list):
            value = _list_of_one(value, (str, int, float, list))  # A list of one dict is IFEval's own format.
        elif verifiers[0] in _SINGLE_ANSWER_VERIFIERS:
            value = _list_of_one(value, (str,))
        values = value if isinstance(named, list) and isinstance(value, list) else [value]
        if len(values) != len(names):
            raise ValueError(f"it names {len(names)} verifier(s) but has {len(values)} ground truth(s)")
        return names, tuple(map(self._truth_text, verifiers, values))

    def _named_verifiers(self) -> Any:
        """One name, a list of them, or None."""
        named = list_from_text(self._row.get("dataset"), "dataset")
        if not is_blank(named):
            if not self._is_label(named):
                self._check_is_meant(named)
                return named
            self._notes.add("label")
        if self._config.verifier or self._verifiers is not None:
            return self._config.verifier
        source = as_text(self._row.get("data_source")).strip()
        found = next((name for name, form in _DATA_SOURCES.items() if form.fullmatch(source)), None)
        self._notes |= {"data_source"} if found else set()
        return found

    def _is_label(self, named: Any) -> bool:
        if self._verifiers is None:
            return False
        verifiers = {self._remap.get(name, name) for name in _names_in(named)}
        has_nothing_to_check = verifiers <= _SINGLE_ANSWER_VERIFIERS and not self._has_truth
        return verifiers.isdisjoint(self._verifiers) or has_nothing_to_check

    def _check_is_meant(self, named: Any) -> None:
        """Beside the user's own reward, `gsm8k` may ask for that verifier, or say where the row is from."""
        config = self._config
        if self._verifiers is None or config.dataset_column_is or config.verifier:
            return
        is_plain = {"passthrough", *self._remap}.issuperset(_names_in(named))
        if not (is_plain or self._row.source.startswith("builtin:")):
            raise ValueError(
                f"its `dataset`, {as_json(named)[:80]}, is the name of a verifier, and you also have a "
                "reward of your own.\nFor your reward alone, give --dataset_column_is label. To add the "
                "verifier's score to it, give --dataset_column_is verifier."
            )

    def _ground_truth(self, verifiers: tuple[str, ...]) -> Any:
        row = self._row
        if not self._names_its_column and is_blank(row.get("ground_truth")):
            if verifiers == ("ifeval",) and row.find("instruction_id_list"):
                ids, kwargs = (list_from_text(row.get(n), n) for n in ("instruction_id_list", "kwargs"))
                return as_json([{"instruction_id": ids, "kwargs": kwargs}])
            # A judge that does need a ground truth says so itself.
            judges_alone = len(verifiers) == 1 and verifiers[0].startswith("general-") and not self._has_truth
            if verifiers == ("passthrough",) or judges_alone:
                return ""
        return self._truth_cell()

    def _truth_cell(self) -> Any:
        row, key, inner = self._row, self._config.ground_truths_key, []
        if not row.find(key) and "." in key:  # as in `extra_info.answer`
            key, *inner = key.split(".")
        names = (key,) if self._names_its_column else _ANSWER_COLUMNS
        column = row.column("ground truth", "ground_truths_key", *names)
        value = row.values[column]
        if fold_name(column) == "solution" and not self._names_its_column:
            self._notes.add("solution")
        if fold_name(column) == "rewardmodel.groundtruth" and not self._names_its_column:  # flattened
            self._notes.add("reward_model")
        if fold_name(column) == "rewardmodel" and (isinstance(value, dict) or as_text(value).startswith("{")):
            inner = inner or ["ground_truth"]
            self._notes.add("reward_model")
        for name in inner:
            if (fields := object_from_text(value, column)) and name not in fields:
                raise ValueError(f"its {column!r} has no {name!r}, only {', '.join(map(repr, fields))[:200]}")
            value = fields.get(name)
        return value

    def _truth_text(self, verifier: str, value: Any) -> str:
        """What a verifier is given for a cell: its text, and of a GSM8K solution only the final answer."""
        if verifier in _SINGLE_ANSWER_VERIFIERS and isinstance(value, list) and value:
            if len(value) > 1:  # As text, since `[1, 2]` would be an interval.
                self._notes.add("accepted_forms")
                return as_json(list(map(as_text, value)))
            value = value[0]
        text = as_text(value).strip()
        if verifier in _MATHS_VERIFIERS and "####" in text and "\\boxed" not in text:
            text = text.rpartition("####")[2].strip()
            return text.replace(",", "") if _GROUPED_NUMBER.fullmatch(text) else text
        return text


def _names_in(named: Any) -> tuple[str, ...]:
    return tuple(as_text(name).strip().lower() for name in (named if isinstance(named, list) else [named]))


def _list_of_one(value: Any, kinds: tuple[type, ...]) -> Any:
    """Reads text such as `["4"]`. Other text in brackets, such as the interval `[0, 1]`, is an answer."""
    try:
        parsed = list_from_text(value, "")
    except ValueError:
        return value
    return parsed if isinstance(parsed, list) and len(parsed) == 1 and isinstance(parsed[0], kinds) else value
