"""OpenAI's Chat Completions API: from its request to a `Call`, and from replies to its response."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, Field, PositiveInt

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


class _Called(BaseModel):
    name: str
    arguments: str | dict[str, Any] = ""


class _ToolCall(BaseModel):
    id: str = ""
    function: _Called


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""
    reasoning: Text = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None

    def plain(self) -> Message:
        if self.role == "assistant":
            calls = [tool_call(c.id, c.function.name, c.function.arguments) for c in self.tool_calls or ()]
            return assistant_message(self.content, self.reasoning, calls)
        answers = {"tool_call_id": self.tool_call_id} if self.role == "tool" else {}
        return {"role": self.role, "content": self.content, **answers}


class _Tool(BaseModel):
    function: Function


class _Format(BaseModel):
    type: str = "text"
    json_schema: dict[str, Any] = Field(default_factory=dict)


class ChatCompletions(Body):
    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] | None = None
    response_format: _Format | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: str | list[str] | None = None
    n: int | None = Field(None, ge=1, le=128)
    stream_options: dict[str, Any] | None = None

    @property
    def choices(self) -> int:
        return self.n or 1

    def call(self) -> Call:
        asked = self.response_format or _Format()
        return self.call_of(
            [message.plain() for message in self.messages],
            [tool.function for tool in self.tools or ()],
            None if asked.type == "text" else asked.json_schema.get("schema", {}),
            self.max_completion_tokens or self.max_tokens,
            [self.stop] if isinstance(self.stop, str) else self.stop or (),
        )

    def response(self, replies: Sequence[Reply]) -> dict[str, Any]:
        choices = [
            {"index": index, "message": _message(reply), "finish_reason": _finish_reason(reply)}
            for index, reply in enumerate(replies)
        ]
        return self._head("chat.completion", replies) | {"choices": choices, "usage": _usage(replies)}

    def events(self, replies: Sequence[Reply]) -> Iterator[dict[str, Any] | str]:
        head = self._head("chat.completion.chunk", replies)
        for index, reply in enumerate(replies):
            delta = _message(reply)
            for position, call in enumerate(delta.get("tool_calls", ())):
                call["index"] = position
            yield head | {"choices": [{"index": index, "delta": delta, "finish_reason": None}]}
            yield head | {"choices": [{"index": index, "delta": {}, "finish_reason": _finish_reason(reply)}]}
        if (self.stream_options or {}).get("include_usage"):
            yield head | {"choices": [], "usage": _usage(replies)}
        yield "[DONE]"

    def _head(self, kind: str, replies: Sequence[Reply]) -> dict[str, Any]:
        name = f"chatcmpl-{replies[0].id}"
        return {"id": name, "object": kind, "created": int(time.time()), "model": self.model}


def _message(reply: Reply) -> dict[str, Any]:
    calls = [
        {"id": one.id, "type": "function", "function": {"name": one.name, "arguments": arguments_text(one)}}
        for one in reply.tool_calls
    ]
    message = assistant_message(reply.content, reply.reasoning, calls)
    return message | {"content": None} if calls and not reply.content else message


def _finish_reason(reply: Reply) -> str:
    return "length" if reply.is_cut else "tool_calls" if reply.tool_calls else "stop"


def _usage(replies: Sequence[Reply]) -> dict[str, int]:
    read, sampled = replies[0].prompt_tokens, sum(reply.sampled_tokens for reply in replies)
    return {"prompt_tokens": read, "completion_tokens": sampled, "total_tokens": read + sampled}
