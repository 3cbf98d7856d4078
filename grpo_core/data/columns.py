"""Finds a row's conversation, verifiers and ground truths, whatever its columns are called."""

import ast
import hashlib
import json
import math
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from pydantic_core import PydanticSerializationError, from_json, to_json

from grpo_core.config.data import DataConfig
from grpo_core.data.names import fold_name
from grpo_core.data.readers import Row

Message = dict[str, Any]

_PROMPT_COLUMNS = ("messages", "prompt", "question", "problem")
_ANSWER_COLUMNS = ("ground_truth", "answer")
_MATHS_VERIFIERS = {"gsm8k", "math", "strict_math"}
_SINGLE_ANSWER_VERIFIERS = _MATHS_VERIFIERS | {"flan", "puzzle", "string_matcher"}
_GROUPED_NUMBER = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")
_SPREADSHEET_NUMBER = re.compile(r"[-+]?(\d{1,3}(,\d{3})+|\d+)(\.\d+)?([eE][-+]?\d{1,2})?")
_ROLES = {"system", "developer", "user", "assistant", "tool", "environment", "function", "ipython"}
_CONVERSATION = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:.*\]\s*""", re.DOTALL | re.IGNORECASE)
_MAX_LITERAL_CHARS = 2**20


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
    has_prompt = config.prompt_key or row.find(config.sft_messages_key, *_PROMPT_COLUMNS)
    return _example(row, config, _conversation(row, config, system_prompt) if has_prompt else [], remap)


def _conversation(row: Row, config: DataConfig, system_prompt: str | None) -> list[Message]:
    messages = _messages(row, config)
    if not any(message["content"] for message in messages if message["role"] != "system"):
        return []
    if system_prompt is None:
        return messages
    rest = messages[1:] if messages[0]["role"] == "system" else messages
    return [{"role": "system", "content": system_prompt}, *rest]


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
        _prompt_id(row),
        messages,
        datasets,
        ground_truths,
        _json({**columns, "messages": messages}),
        lacks_answer=any(
            remap.get(name, name) in _SINGLE_ANSWER_VERIFIERS and not truth for name, truth in pairs
        ),
    )


def _prompt_id(row: Row) -> str:
    """Of the row alone, so no setting changes it; nor does the order of columns, or one left blank."""
    content = {fold_name(name): value for name, value in row.values.items() if not _is_blank(value)}
    try:
        return hashlib.sha256(_json(sorted(content.items())).encode()).hexdigest()[:16]
    except (UnicodeEncodeError, PydanticSerializationError):
        raise ValueError("it holds half of a UTF-16 pair, such as \\ud83d: an emoji cut in two?") from None


def _messages(row: Row, config: DataConfig) -> list[Message]:
    if config.prompt_key:
        column = _column(row, "prompt", "prompt_key", config.prompt_key)
    elif config.sft_messages_key != "messages":
        column = _column(row, "conversation", "sft_messages_key", config.sft_messages_key)
    else:
        column = _column(row, "prompt", "prompt_key", *_PROMPT_COLUMNS)
    value = row.values[column]
    is_conversation = isinstance(value, str) and _CONVERSATION.fullmatch(value)
    if is_conversation or fold_name(column) == fold_name(config.sft_messages_key):
        value = _list_from_text(value, column)
    if not isinstance(value, list | dict):
        return [] if _is_blank(value) else [{"role": "user", "content": _text(value)}]
    messages = [_message(turn, column) for turn in (value if isinstance(value, list) else [value])]
    roles = {message["role"] for message in messages}
    # Many templates skip a role that they do not know, which would leave a prompt with no question.
    if "user" not in roles and (unknown := sorted(roles - _ROLES)):
        raise ValueError(f"{column!r} has no turn with the role 'user', but has the role {unknown[0]!r}")
    # A final assistant turn is the reference answer, which the policy must not see.
    return messages[:-1] if len(messages) > 1 and messages[-1]["role"] == "assistant" else messages


def _message(turn: Any, column: str) -> Message:
    # Parquet gives every turn every key, as null, and templates test for keys such as `tool_calls`.
    message = {k.lower(): v for k, v in turn.items() if v is not None} if isinstance(turn, dict) else {}
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or not {"content", "tool_calls"} & {key.lower() for key in turn}:
        raise ValueError(f"each turn in {column!r} needs a role and a content, but one is {_json(turn)[:80]}")
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        content = "".join(_text(part["text"]) for part in content)
    if isinstance(content, list | dict):
        raise ValueError(f"the content of a turn in {column!r} must be text, not {_json(content)[:80]}")
    return {**message, "role": role.strip().lower(), "content": _text(content)}


def _datasets_and_truths(
    row: Row, config: DataConfig, remap: Mapping[str, str]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    named = _list_from_text(row.get("dataset"), "dataset")
    if _is_blank(named):
        named = config.verifier
    if named is None:
        return (), ()
    names = tuple(_text(name).strip().lower() for name in (named if isinstance(named, list) else [named]))
    if not all(names):
        raise ValueError(f"a verifier's name is blank in {_json(named)[:80]}")
    verifiers = tuple(remap.get(name, name) for name in names)
    value = _ground_truth(row, config, verifiers)
    if len(names) > 1:
        value = _list_from_text(value, config.ground_truths_key)
    elif isinstance(named, list):
        value = _list_of_one(value, (str, int, float, list))  # A list of one dict is IFEval's own format.
    elif verifiers[0] in _SINGLE_ANSWER_VERIFIERS:
        value = _list_of_one(value, (str,))
    parallel = isinstance(named, list) and isinstance(value, list)
    values = value if parallel else [value]
    if len(values) != len(names):
        raise ValueError(f"it names {len(names)} verifier(s) but has {len(values)} ground truth(s)")
    # open-instruct's own column is taken to the letter: there, 18.0 is meant not to be 18.
    verbatim = config.ground_truths_key == "ground_truth" and not _is_blank(row.get("ground_truth"))
    return names, tuple(
        _truth_text(name, truth, verbatim) for name, truth in zip(verifiers, values, strict=True)
    )


def _ground_truth(row: Row, config: DataConfig, verifiers: tuple[str, ...]) -> Any:
    if config.ground_truths_key == "ground_truth" and _is_blank(row.get("ground_truth")):
        if verifiers == ("ifeval",) and row.find("instruction_id_list"):
            ids, kwargs = (_list_from_text(row.get(name), name) for name in ("instruction_id_list", "kwargs"))
            return _json([{"instruction_id": ids, "kwargs": kwargs}])
        # A judge that does need a ground truth says so itself.
        if verifiers == ("passthrough",) or (len(verifiers) == 1 and _judges_alone(verifiers[0], row)):
            return ""
    return row.values[_truth_column(row, config)]


def _judges_alone(verifier: str, row: Row) -> bool:
    return verifier.startswith("general-") and not row.find(*_ANSWER_COLUMNS)


def _truth_column(row: Row, config: DataConfig) -> str:
    names = _ANSWER_COLUMNS if config.ground_truths_key == "ground_truth" else (config.ground_truths_key,)
    return _column(row, "ground truth", "ground_truths_key", *names)


def _truth_text(verifier: str, value: Any, verbatim: bool) -> str:
    """What a verifier is given for a cell: its text, and of a GSM8K solution only the final answer."""
    if verifier in _SINGLE_ANSWER_VERIFIERS and isinstance(value, list) and len(value) == 1:
        value = value[0]
    text = _text(value).strip()
    if verifier in _MATHS_VERIFIERS and "####" in text:
        text = text.rpartition("####")[2].strip()
        return text.replace(",", "") if _GROUPED_NUMBER.fullmatch(text) else text
    if verifier == "gsm8k" and not verbatim:
        # This verifier compares text, so a spreadsheet's 1,234 or 12.0 would match no answer.
        number = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
        if _SPREADSHEET_NUMBER.fullmatch(number):
            return re.sub(r"\.0+$", "", f"{Decimal(number.replace(',', '')):f}")
    return text


def _column(row: Row, what: str, setting: str, *names: str) -> str:
    """The first of `names` that is filled in, as a table of mixed rows has them all; else the first."""
    present = [column for name in names if (column := row.find(name)) is not None]
    if not present:
        raise ValueError(
            f"it has no {what}: looked for {' or '.join(map(repr, names))} among the columns "
            f"{', '.join(map(repr, row.values))[:300]}. Name the column with --{setting}"
        )
    return next((column for column in present if not _is_blank(row.values[column])), present[0])


def _list_from_text(value: Any, column: str) -> Any:
    """A CSV cell holds a list as JSON, or as Python's `repr` when pandas wrote it."""
    if not (isinstance(value, str) and re.match(r"""\s*\[\s*([\[\]{"'\d-]|None|null)""", value)):
        return value
    try:
        return from_json(value)
    except ValueError as error:
        problem = f"{column!r} starts like a list but is not valid JSON: {error}"
    try:
        return ast.literal_eval(value.strip()[:_MAX_LITERAL_CHARS])
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise ValueError(problem) from None


def _list_of_one(value: Any, kinds: tuple[type, ...]) -> Any:
    """Reads text such as `["4"]`. Other text in brackets, such as the interval `[0, 1]`, is an answer."""
    try:
        parsed = _list_from_text(value, "")
    except ValueError:
        return value
    return parsed if isinstance(parsed, list) and len(parsed) == 1 and isinstance(parsed[0], kinds) else value


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode()
    if _is_blank(value):
        return ""
    if isinstance(value, float | Decimal):
        # A spreadsheet or pandas turns 18 into 18.0, which `gsm8k` would never match.
        digits = f"{Decimal(str(value)):f}"
        return digits.rstrip("0").removesuffix(".") if "." in digits else digits
    return _json(value) if isinstance(value, list | dict | bool) else str(value)


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError):  # NaN, dates and bytes have no JSON form of their own.
        return to_json(value, inf_nan_mode="null", bytes_mode="base64", fallback=str).decode()
