"""OpenAI's Responses API, with function tools and with the whole history in each request."""

import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PositiveInt

from grpo_core.sampling.agents.calls import (
    Body,
    Call,
    Function,
    Message,
    Reply,
    Text,
    arguments_text,
    assistant_message,
    tool_call,
)


class _Item(BaseModel):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "assistant"
    content: Text = ""
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: Text = ""

    def plain(self) -> Message:
        match self.type:
            case "function_call_output":
                return {"role": "tool", "content": self.output, "tool_call_id": self.call_id}
            case "function_call":
                return assistant_message("", "", [tool_call(self.call_id, self.name, self.arguments)])
            case "reasoning":
                return assistant_message("", self.content, [])
        return {"role": self.role, "content": self.content}


class _Tool(Function):
    type: Literal["function"]


class _Format(BaseModel):
    type: str = "text"
    json_schema: dict[str, Any] = Field(default_factory=dict, alias="schema")


class _TextOptions(BaseModel):
    format: _Format | None = None


class Responses(Body):
    input: str | Annotated[list[_Item], Field(min_length=1)]
    instructions: str | None = None
    tools: list[_Tool] | None = None
    text: _TextOptions | None = None
    max_output_tokens: PositiveInt | None = None

    def call(self) -> Call:
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        items = [_Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        for item in items:
            _add(messages, item.plain())
        asked = (self.text and self.text.format) or _Format()
        json_schema = None if asked.type == "text" else asked.json_schema
        return self.call_of(messages, self.tools or (), json_schema, self.max_output_tokens)

    def response(self, replies: Sequence[Reply]) -> dict[str, Any]:
        """A reply that was cut off is `completed` too, since the Agents SDK would raise in its place."""
        (reply,) = replies
        usage = {
            "input_tokens": reply.prompt_tokens,
            "output_tokens": reply.sampled_tokens,
            "total_tokens": reply.prompt_tokens + reply.sampled_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        return {
            "id": f"resp_{reply.id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": "completed",
            "output": list(_output(reply)),
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": usage,
        }

    def events(self, replies: Sequence[Reply]) -> Iterator[dict[str, Any] | str]:
        for number, (kind, fields) in enumerate(_events(self.response(replies))):
            yield {"type": f"response.{kind}", "sequence_number": number, **fields}


def _add(messages: list[Message], message: Message) -> None:
    """One turn of the assistant's comes as several items: its reasoning, its text and each call."""
    last: Message = messages[-1] if messages else {"role": None}
    follows_reasoning = not (last.get("content") or last.get("tool_calls") or "reasoning_content" in message)
    if last["role"] == message["role"] == "assistant" and (follows_reasoning or "tool_calls" in message):
        calls = [*last.get("tool_calls", ()), *message.get("tool_calls", ())]
        content = last["content"] + message["content"]
        messages[-1] = assistant_message(content, last.get("reasoning_content", ""), calls)
    else:
        messages.append(message)


def _output(reply: Reply) -> Iterator[dict[str, Any]]:
    done = {"status": "completed"}
    if reply.reasoning:
        content = [{"type": "reasoning_text", "text": reply.reasoning}]
        yield {"type": "reasoning", "id": f"rs_{reply.id}", "summary": [], "content": content}
    if reply.content or not reply.tool_calls:
        parts = [{"type": "output_text", "text": reply.content, "annotations": []}]
        yield {"type": "message", "id": f"msg_{reply.id}", "role": "assistant", "content": parts, **done}
    for call in reply.tool_calls:
        called = {"call_id": call.id, "name": call.name, "arguments": arguments_text(call)}
        yield {"type": "function_call", "id": f"fc_{call.id}", **called, **done}


def _events(response: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "created", {"response": response | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(response["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        blank: dict[str, Any] = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
        yield "output_item.added", {"output_index": index, "item": item | blank}
        if item["type"] == "message":
            (part,), place = item["content"], place | {"content_index": 0}
            yield "content_part.added", place | {"part": part | {"text": ""}}
            yield "output_text.delta", place | {"delta": part["text"], "logprobs": []}
            yield "output_text.done", place | {"text": part["text"], "logprobs": []}
            yield "content_part.done", place | {"part": part}
        elif item["type"] == "function_call":
            yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
            yield "function_call_arguments.done", place | {key: item[key] for key in ("name", "arguments")}
        yield "output_item.done", {"output_index": index, "item": item}
    yield "completed", {"response": response}
