"""Finds a row's conversation, verifiers and ground truths, whatever its columns are called."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from grpo_core.config.data import DataConfig
from grpo_core.data.cells import as_json, as_text, find_column, is_blank, list_from_text, row_id
from grpo_core.data.messages import PROMPT_COLUMNS, Message, prompt_messages, with_system_prompt
from grpo_core.data.names import fold_name
from grpo_core.data.readers import Row

_ANSWER_COLUMNS = ("ground_truth", "answer")
_MATHS_VERIFIERS = {"gsm8k", "math", "strict_math"}
_SINGLE_ANSWER_VERIFIERS = _MATHS_VERIFIERS | {"flan", "puzzle", "string_matcher"}
_GROUPED_NUMBER = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")
_SPREADSHEET_NUMBER = re.compile(r"[-+]?(\d{1,3}(,\d{3})+|\d+)(\.\d+)?([eE][-+]?\d{1,2})?")


@dataclass(frozen=True)
class Example:
    """A row in standard form: a `Prompt` but for its tokens."""

    prompt_id: str
    messages: list[Message]
    datasets: tuple[str, ...]
    ground_truths: tuple[str, ...]
    columns: str
    lacks_answer: bool
    """Whether a verifier would compare responses with nothing, and so reward only blank ones."""


def map_row(
    row: Row, config: DataConfig, system_prompt: str | None = None, remap: Mapping[str, str] | None = None
) -> Example | None:
    """None if the row's prompt is blank. A `ValueError` says what else is wrong with it.

    `remap` gives the verifier of a `dataset` that is not its own, which decides how its answer is read.
    """
    messages = _conversation(row, config, system_prompt)
    return _example(row, config, messages, remap or {}) if messages else None


def map_row_with_optional_prompt(
    row: Row, config: DataConfig, system_prompt: str | None, remap: Mapping[str, str]
) -> Example:
    """As `map_row`, but a prompt that is missing or blank gives no messages."""
    has_prompt = config.prompt_key or row.find(config.sft_messages_key, *PROMPT_COLUMNS)
    return _example(row, config, _conversation(row, config, system_prompt) if has_prompt else [], remap)


def _conversation(row: Row, config: DataConfig, system_prompt: str | None) -> list[Message]:
    messages = prompt_messages(row, config)
    if not any(message["content"] for message in messages if message["role"] != "system"):
        return []
    return with_system_prompt(messages, system_prompt)


def _example(row: Row, config: DataConfig, messages: list[Message], remap: Mapping[str, str]) -> Example:
    datasets, ground_truths = _datasets_and_truths(row, config, remap)
    pairs = zip(datasets, ground_truths, strict=True)

    # Columns such as `answer` stay under their own names too, for a user's reward to read.
    columns = {name: value for name, value in row.values.items() if fold_name(name) != "messages"}
    if datasets:
        columns.pop(row.find("dataset") or "", None)
        if config.ground_truths_key == "ground_truth":
            columns.pop(row.find("ground_truth") or "", None)
    elif config.ground_truths_key != "ground_truth" or row.find(*_ANSWER_COLUMNS):
        columns["ground_truth"] = row.values[_truth_column(row, config)]
    return Example(
        row_id(row),
        messages,
        datasets,
        ground_truths,
        as_json({**columns, "messages": messages}),
        lacks_answer=any(
            remap.get(name, name) in _SINGLE_ANSWER_VERIFIERS and not truth for name, truth in pairs
        ),
    )


def _datasets_and_truths(
    row: Row, config: DataConfig, remap: Mapping[str, str]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    named = list_from_text(row.get("dataset"), "dataset")
    if is_blank(named):
        named = config.verifier
    if named is None:
        return (), ()
    names = tuple(as_text(name).strip().lower() for name in (named if isinstance(named, list) else [named]))
    if not all(names):
        raise ValueError(f"a verifier's name is blank in {as_json(named)[:80]}")
    verifiers = tuple(remap.get(name, name) for name in names)
    value = _ground_truth(row, config, verifiers)
    if len(names) > 1:
        value = list_from_text(value, config.ground_truths_key)
    elif isinstance(named, list):
        value = _list_of_one(value, (str, int, float, list))  # A list of one dict is IFEval's own format.
    elif verifiers[0] in _SINGLE_ANSWER_VERIFIERS:
        value = _list_of_one(value, (str,))
    parallel = isinstance(named, list) and isinstance(value, list)
    values = value if parallel else [value]
    if len(values) != len(names):
        raise ValueError(f"it names {len(names)} verifier(s) but has {len(values)} ground truth(s)")
    # open-instruct's own column is taken to the letter: there, 18.0 is meant not to be 18.
    verbatim = config.ground_truths_key == "ground_truth" and not is_blank(row.get("ground_truth"))
    return names, tuple(
        _truth_text(name, truth, verbatim) for name, truth in zip(verifiers, values, strict=True)
    )


def _ground_truth(row: Row, config: DataConfig, verifiers: tuple[str, ...]) -> Any:
    if config.ground_truths_key == "ground_truth" and is_blank(row.get("ground_truth")):
        if verifiers == ("ifeval",) and row.find("instruction_id_list"):
            ids, kwargs = (list_from_text(row.get(name), name) for name in ("instruction_id_list", "kwargs"))
            return as_json([{"instruction_id": ids, "kwargs": kwargs}])
        # A judge that does need a ground truth says so itself.
        if verifiers == ("passthrough",) or (len(verifiers) == 1 and _judges_alone(verifiers[0], row)):
            return ""
    return row.values[_truth_column(row, config)]


def _judges_alone(verifier: str, row: Row) -> bool:
    return verifier.startswith("general-") and not row.find(*_ANSWER_COLUMNS)


def _truth_column(row: Row, config: DataConfig) -> str:
    names = _ANSWER_COLUMNS if config.ground_truths_key == "ground_truth" else (config.ground_truths_key,)
    return find_column(row, "ground truth", "ground_truths_key", *names)


def _truth_text(verifier: str, value: Any, verbatim: bool) -> str:
    """What a verifier is given for a cell: its text, and of a GSM8K solution only the final answer."""
    if verifier in _SINGLE_ANSWER_VERIFIERS and isinstance(value, list) and len(value) == 1:
        value = value[0]
    text = as_text(value).strip()
    if verifier in _MATHS_VERIFIERS and "####" in text:
        text = text.rpartition("####")[2].strip()
        return text.replace(",", "") if _GROUPED_NUMBER.fullmatch(text) else text
    if verifier == "gsm8k" and not verbatim:
        # This verifier compares text, so a spreadsheet's 1,234 or 12.0 would match no answer.
        number = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
        if _SPREADSHEET_NUMBER.fullmatch(number):
            return re.sub(r"\.0+$", "", f"{Decimal(number.replace(',', '')):f}")
    return text


def _list_of_one(value: Any, kinds: tuple[type, ...]) -> Any:
    """Reads text such as `["4"]`. Other text in brackets, such as the interval `[0, 1]`, is an answer."""
    try:
        parsed = list_from_text(value, "")
    except ValueError:
        return value
    return parsed if isinstance(parsed, list) and len(parsed) == 1 and isinstance(parsed[0], kinds) else value
