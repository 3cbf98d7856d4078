"""The conversation of an SFT row, and the two of a DPO row."""

from grpo_core.config.data import DataConfig
from grpo_core.data.messages import (
    PROMPT_COLUMNS,
    Message,
    cell_messages,
    check_question_is_asked,
    row_messages,
    with_system_column,
    without_nulls,
)
from grpo_core.data.rows import Row, as_text, find_column, fold_name, is_blank, list_from_text
from grpo_core.envs.interface import Schema

_ANSWER_COLUMNS = ("completion", "response", "solution", "answer", "output")
_NOT_ASSISTANT = {"gpt", "model", "bot", "ai"}
_PAIR_PROMPT_COLUMNS = ("prompt", "question", "problem", "messages")


def demonstration(row: Row, config: DataConfig) -> list[Message]:
    """A whole conversation in one column, or a prompt in one and its answer in another."""
    messages = with_system_column(row, _instruction(row, config) or row_messages(row, config))
    names = (config.completion_key,) if config.completion_key else _ANSWER_COLUMNS
    if not any(message["role"] != "system" for message in messages):
        return []
    if messages[-1]["role"] == "assistant":
        if not is_blank(row.get(names[0])):
            raise ValueError(f"its prompt ends with the assistant's turn, and it also has a {names[0]!r}")
        return _checked(messages)
    if config.completion_key or row.find(*names):
        answer = cell_messages(row, find_column(row, "answer", "completion_key", *names), "assistant")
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
    return (
        [without_nulls(tool) for tool in tools if isinstance(tool, dict)] if isinstance(tools, list) else []
    )


def _pair_prompt(row: Row, config: DataConfig) -> list[Message]:
    names = (config.prompt_key,) if config.prompt_key else _PAIR_PROMPT_COLUMNS
    column = find_column(row, "prompt", "prompt_key", *names)
    messages = cell_messages(row, column, "user")
    check_question_is_asked(row, config, column, messages)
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
