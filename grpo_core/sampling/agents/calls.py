"""A request to the endpoint and its answer, in neither API's own form."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt

from grpo_core.envs.interface import Schema, ToolCall

Message = dict[str, Any]
"""As a chat template takes it: `content` is text, and a tool call's `arguments` are an object."""

TOO_MANY_CALLS, FULL_CONTEXT = "max_calls_per_episode", "context_length_exceeded"

# The loss assumes that every token was drawn from the policy, at the run's temperature.
_BIASING: tuple[str, ...] = ("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias")
_BIASING += ("frequency_penalty", "presence_penalty", "repetition_penalty")
_UNSERVED = {"functions": "Give them as tools.", "continue_final_message": "Each reply is a new turn."}
_UNSERVED |= dict.fromkeys(("previous_response_id", "conversation", "prompt"), "Send the whole conversation.")


class Refusal(Exception):
    """Sent to the agent in the form of OpenAI's errors."""

    def __init__(self, message: str, code: str = "invalid_request", status: int = 400) -> None:
        super().__init__(message)
        self.code, self.status = code, status


@dataclass(frozen=True)
class Call:
    messages: list[Message]
    tools: list[Schema] = field(default_factory=list)
    tool_choice: str = "auto"
    """`auto`, `none` or `required`."""
    json_schema: Mapping[str, Any] | None = None
    """What the agent expects the reply to fit."""
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    overridden: tuple[str, ...] = ()
    """The names of settings that it gave, and that are not obeyed."""
    required_tool: str | None = None


@dataclass(frozen=True)
class Reply:
    id: str
    content: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    is_cut: bool
    prompt_tokens: int
    sampled_tokens: int

    @property
    def message(self) -> Message:
        calls = [tool_call(one.id, one.name, one.args) for one in self.tool_calls]
        return assistant_message(self.content, self.reasoning, calls)


def assistant_message(content: str, reasoning: str, tool_calls: Sequence[Message]) -> Message:
    optional = {"reasoning_content": reasoning, "tool_calls": list(tool_calls)}
    return {"role": "assistant", "content": content} | {key: part for key, part in optional.items() if part}


def tool_call(call_id: str, name: str, arguments: Any) -> Message:
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments or "{}")
        except (ValueError, RecursionError):
            raise Refusal(f"The arguments of an earlier call of {name[:80]} are not JSON.") from None
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def arguments_text(call: ToolCall) -> str:
    return json.dumps(call.args, ensure_ascii=False)


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("only text can be trained on")
    return "".join(part["text"] for part in content)


Text = Annotated[str, BeforeValidator(_joined)]
"""Given as text, as null or as a list of parts."""


class Function(BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None

    @property
    def wrapped(self) -> Schema:
        function = self.model_dump(include={"name", "description", "parameters"}, exclude_none=True)
        return {"type": "function", "function": function}


class Body(BaseModel):
    """What the requests of both APIs have. Any other field is accepted, and changes nothing."""

    model_config = ConfigDict(extra="allow")

    model: str = "policy"
    stream: bool | None = None
    tool_choice: str | dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @property
    def choices(self) -> int:
        return 1

    def call_of(
        self,
        messages: list[Message],
        functions: Sequence[Function],
        json_schema: Mapping[str, Any] | None,
        max_tokens: PositiveInt | None,
        stop: Sequence[str] = (),
    ) -> Call:
        extra = self.model_extra or {}
        if unserved := [name for name in _UNSERVED if extra.get(name)]:
            raise Refusal(f"{unserved[0]} is not supported. {_UNSERVED[unserved[0]]}")
        choice = str(self.tool_choice or "auto")
        choice = choice if choice in ("auto", "none") else "required"
        overridden = [name for name in _BIASING if extra.get(name) is not None]
        overridden += ["tool_choice"] * (choice == "required") + ["a JSON format"] * (json_schema is not None)
        tools = [function.wrapped for function in functions]
        return Call(
            messages=messages,
            tools=tools,
            tool_choice=choice,
            json_schema=json_schema,
            max_tokens=max_tokens,
            stop=tuple(filter(None, stop)),
            template_kwargs=self.chat_template_kwargs,
            overridden=tuple(overridden),
            required_tool=self._required_tool(),
        )

    def _required_tool(self) -> str | None:
        """Chat Completions nests the name, and the Responses API does not."""
        named = (
            self.tool_choice.get("function", self.tool_choice) if isinstance(self.tool_choice, dict) else None
        )
        return named.get("name") if isinstance(named, dict) else None
