"""A row's conversation as a list of messages, whichever column holds it and in whichever form.

A GRPO row gives a prompt, an SFT row a demonstration, and a DPO row the two sides of a preference.
"""

import json
import re
from contextlib import suppress
from typing import Any

from grpo_core.config.data import DataConfig
from grpo_core.data.notes import enforces
from grpo_core.data.rows import Row, as_json, as_text, fold_name, is_blank, list_from_text
from grpo_core.envs.interface import Schema

Message = dict[str, Any]

PROMPT_COLUMNS = ("messages", "prompt", "question", "problem")
_ROLES = {"system", "developer", "user", "assistant", "tool", "environment", "function", "ipython"}
_CONVERSATION = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:.*\]\s*""", re.DOTALL | re.IGNORECASE)
_MEDIA_NAME = re.compile(r"(input|decoded)?(image|img|picture|photo|video|audio)s?(urls?|paths?|files?|\d)?")
_MEDIA_TEXT = re.compile(
    r"^(data:|https?://|[\w+/]{200})|\.(png|jpe?g|gif|webp|bmp|tiff?|svg|mp4|webm|mov|wav|mp3|flac|ogg)\b",
    re.IGNORECASE,
)
_ANSWER_COLUMNS = ("completion", "response", "solution", "answer", "output")
_NOT_ASSISTANT = {"gpt", "model", "bot", "ai"}
_PAIR_PROMPT_COLUMNS = ("prompt", "question", "problem", "messages")


def prompt_messages(row: Row, config: DataConfig) -> list[Message]:
    """In `messages`, a final assistant turn is the reference answer. In any other column it is a prefill."""
    column = _prompt_column(row, config)
    messages = cell_messages(row, column, "user", _holds_conversations(column, config))
    if len(messages) > 1 and messages[-1]["role"] == "assistant":
        is_reference = _holds_conversations(column, config) or fold_name(column) == "messages"
        if is_reference or not (messages[-1]["content"] or messages[-1].get("tool_calls")):
            messages = messages[:-1]
    _check_question_is_asked(row, config, column, messages)
    return messages


def _check_question_is_asked(row: Row, config: DataConfig, column: str, messages: list[Message]) -> None:
    """A `prompt` may be only the instruction that is meant to go before each `question`."""
    if config.prompt_key or fold_name(column) != "prompt" or not messages:
        return
    name = row.find("question", "problem")
    question = row.values[name] if name else None
    if isinstance(question, str) and not question.strip().isdigit():  # a number says which one it is
        asked = "".join("".join(message["content"].split()) for message in messages)
        if "".join(question.split()) not in asked and enforces("a prompt must hold its row's question"):
            raise ValueError(
                f"its {column!r} lacks the text of its {name!r}, so which should the model read? "
                f"Choose with --prompt_key {column} or --prompt_key {name}, or join them in one column"
            )


def check_text_only(row: Row) -> None:
    """A column named `image` may also name a container, so text counts only if it looks like a picture."""
    for column, value in row.values.items():
        if _MEDIA_NAME.fullmatch(fold_name(column)) and _is_media(value):
            _refuse_media(column)


def _refuse_media(column: str) -> None:
    if enforces("a row must not have an image, video or sound"):
        raise ValueError(f"it has an image, video or sound in {column!r}, but only text can be trained on")


def _is_media(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_MEDIA_TEXT.search(value[:2000].strip()))
    if isinstance(value, list | dict):
        return any(map(_is_media, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int | float | None)


def _prompt_column(row: Row, config: DataConfig) -> str:
    if config.prompt_key:
        return row.column("prompt", "prompt_key", config.prompt_key)
    if config.sft_messages_key != "messages":
        return row.column("conversation", "sft_messages_key", config.sft_messages_key)
    return row.column("prompt", "prompt_key", *PROMPT_COLUMNS)


def _holds_conversations(column: str, config: DataConfig) -> bool:
    return fold_name(column) == fold_name(config.sft_messages_key)


def cell_messages(row: Row, column: str, role: str, is_list: bool = False) -> list[Message]:
    """Plain text becomes one turn of `role`."""
    value = row.values[column]
    if is_list or (isinstance(value, str) and _CONVERSATION.fullmatch(value)):
        value = list_from_text(value, column)
    if not isinstance(value, list | dict):
        return [] if is_blank(value) else [{"role": role, "content": as_text(value)}]
    messages = [_message(turn, column) for turn in (value if isinstance(value, list) else [value])]
    roles = {message["role"] for message in messages}
    # Many templates skip a role that they do not know, which would leave a prompt with no question.
    if role not in roles and (unknown := sorted(roles - _ROLES)):
        raise ValueError(f"{column!r} has no turn with the role {role!r}, but has the role {unknown[0]!r}")
    return messages


def with_system_column(row: Row, messages: list[Message]) -> list[Message]:
    system = row.get("system") or row.get("system_prompt")
    if is_blank(system) or not messages or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": as_text(system)}, *messages]


def with_system_prompt(messages: list[Message], system_prompt: str | None) -> list[Message]:
    if system_prompt is None or not messages:
        return messages
    rest = messages[1:] if messages[0]["role"] == "system" else messages
    return [{"role": "system", "content": system_prompt}, *rest]


def without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others in its column."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def function_of(call: Any) -> dict[str, Any]:
    """The object with a tool call's name and arguments, wrapped or not. Empty if it has none."""
    function = call.get("function", call) if isinstance(call, dict) else None
    return function if isinstance(function, dict) else {}


def _call(call: Any) -> Any:
    """OpenAI's files hold the arguments as JSON text, and templates want an object."""
    function = function_of(call := without_nulls(call))
    if isinstance(function.get("arguments"), str):
        with suppress(ValueError, RecursionError):
            function["arguments"] = json.loads(function["arguments"])
    return call


def _message(turn: Any, column: str) -> Message:
    # Parquet gives every turn every key, as null, and templates test for keys such as `tool_calls`.
    message = {k.lower(): v for k, v in turn.items() if v is not None} if isinstance(turn, dict) else {}
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or not {"content", "tool_calls"} & {key.lower() for key in turn}:
        raise ValueError(
            f"each turn in {column!r} needs a role and a content, but one is {as_json(turn)[:80]}"
        )
    parts = without_nulls(content if isinstance(content, list) else [])
    for part in (part for part in [message, *parts] if isinstance(part, dict)):
        names = [str(part.get("type")), *(key for key, value in part.items() if not is_blank(value))]
        if any(_MEDIA_NAME.fullmatch(fold_name(name)) for name in names):
            _refuse_media(column)
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in parts):
        content = "".join(as_text(part["text"]) for part in parts)
    if isinstance(content, list | dict):
        raise ValueError(f"the content of a turn in {column!r} must be text, not {as_json(content)[:80]}")
    if isinstance(calls := message.get("tool_calls"), list):
        message["tool_calls"] = list(map(_call, calls))
    return {**message, "role": role.strip().lower(), "content": as_text(content)}


def demonstration(row: Row, config: DataConfig) -> list[Message]:
    """A whole conversation in one column, or a prompt in one and its answer in another."""
    if not (messages := _instruction(row, config)):
        column = _prompt_column(row, config)
        messages = cell_messages(row, column, "user", _holds_conversations(column, config))
        _check_question_is_asked(row, config, column, messages)
    messages = with_system_column(row, messages)
    names = (config.completion_key,) if config.completion_key else _ANSWER_COLUMNS
    if not any(message["role"] != "system" for message in messages):
        return []
    if messages[-1]["role"] == "assistant":
        if not is_blank(row.get(names[0])):
            raise ValueError(f"its prompt ends with the assistant's turn, and it also has a {names[0]!r}")
        return _checked(messages)
    if config.completion_key or row.find(*names):
        answer = cell_messages(row, row.column("answer", "completion_key", *names), "assistant")
        context = [m | {"weight": 0} if m["role"] == "assistant" and answer else m for m in messages]
        return _checked(context + answer)
    if not row.find(config.sft_messages_key):
        raise ValueError(
            f"it has a prompt but no answer: looked for {' or '.join(map(repr, names))}, and for a whole "
            f"conversation in {config.sft_messages_key!r}. Name the column with --completion_key"
        )
    return _checked(messages)


def preference(row: Row, config: DataConfig) -> list[list[Message]]:
    """Chosen, then rejected. Each is a whole conversation, or what follows the row's prompt."""
    sides = []
    for name in ("chosen", "rejected"):
        if (column := row.find(name)) is None:
            columns = ", ".join(map(repr, row.values))[:300]
            raise ValueError(f"DPO needs the columns 'chosen' and 'rejected', but it has {columns}")
        side = cell_messages(row, column, "assistant")
        sides.append(_pair_prompt(row, config) + side if side and side[0]["role"] == "assistant" else side)
    return [_checked(with_system_column(row, side)) for side in sides]


def tool_schemas(row: Row) -> list[Schema]:
    """What the template lists. Tools that a row only names, as for GRPO, have no schema to list."""
    tools = list_from_text(row.get("tools"), "tools")
    listed = tools if isinstance(tools, list) else []
    return [without_nulls(tool) for tool in listed if isinstance(tool, dict)]


def _pair_prompt(row: Row, config: DataConfig) -> list[Message]:
    names = (config.prompt_key,) if config.prompt_key else _PAIR_PROMPT_COLUMNS
    column = row.column("prompt", "prompt_key", *names)
    messages = cell_messages(row, column, "user")
    _check_question_is_asked(row, config, column, messages)
    return messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages


def _instruction(row: Row, config: DataConfig) -> list[Message]:
    """Alpaca's form, whose `input` is what the instruction is about."""
    column = config.prompt_key or row.find(config.sft_messages_key, *PROMPT_COLUMNS, "instruction")
    if fold_name(column or "") != "instruction" or not row.find("instruction"):
        return []
    parts = [as_text(part) for name in ("instruction", "input") if not is_blank(part := row.get(name))]
    return [{"role": "user" if parts else "system", "content": "\n\n".join(parts)}]


def _checked(messages: list[Message]) -> list[Message]:
    """An answer under another name for the assistant would be left out of the loss."""
    if unknown := sorted({message["role"] for message in messages} & _NOT_ASSISTANT):
        raise ValueError(f"a turn has the role {unknown[0]!r}. Rename it to 'assistant'")
    return messages
