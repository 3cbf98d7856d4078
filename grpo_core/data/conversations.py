"""The conversation of an SFT row, and the two of a DPO row."""

from grpo_core.config.data import DataConfig
from grpo_core.data.cells import find_column, list_from_text
from grpo_core.data.messages import Message, cell_messages, row_messages
from grpo_core.data.readers import Row
from grpo_core.envs.interface import Schema

_ANSWER_COLUMNS = ("completion", "response", "answer", "output")
_PAIR_PROMPT_COLUMNS = ("prompt", "question", "problem", "messages")


def demonstration(row: Row, config: DataConfig) -> list[Message]:
    """A whole conversation in one column, or a prompt in one and its answer in another."""
    messages = row_messages(row, config)
    is_whole = any(message["role"] == "assistant" for message in messages)
    if not messages or (is_whole and messages[-1]["role"] == "assistant"):
        return messages
    if row.find(*_ANSWER_COLUMNS):
        column = find_column(row, "answer", "", *_ANSWER_COLUMNS)
        return messages + cell_messages(row, column, "assistant")
    if not row.find(config.sft_messages_key):
        raise ValueError(
            f"it has a prompt but no answer: looked for {' or '.join(map(repr, _ANSWER_COLUMNS))}, "
            f"and for a whole conversation in {config.sft_messages_key!r}"
        )
    return messages


def preference(row: Row, config: DataConfig) -> list[list[Message]]:
    """Chosen, then rejected. Each is a whole conversation, or what follows the row's prompt."""
    sides = []
    for name in ("chosen", "rejected"):
        if (column := row.find(name)) is None:
            columns = ", ".join(map(repr, row.values))[:300]
            raise ValueError(f"DPO needs the columns 'chosen' and 'rejected', but it has {columns}")
        side = cell_messages(row, column, "assistant")
        sides.append(_pair_prompt(row, config) + side if side and side[0]["role"] == "assistant" else side)
    return sides


def tool_schemas(row: Row) -> list[Schema]:
    """What the template lists. Tools that a row only names, as for GRPO, have no schema to list."""
    tools = list_from_text(row.get("tools"), "tools")
    return [tool for tool in tools if isinstance(tool, dict)] if isinstance(tools, list) else []


def _pair_prompt(row: Row, config: DataConfig) -> list[Message]:
    names = (config.prompt_key,) if config.prompt_key else _PAIR_PROMPT_COLUMNS
    messages = cell_messages(row, find_column(row, "prompt", "prompt_key", *names), "user")
    return messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages
