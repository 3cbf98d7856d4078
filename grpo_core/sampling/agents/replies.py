"""From the text of a sampled turn to what the agent is told, and whether that is what it asked for."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jsonschema
from referencing import Registry

from grpo_core.envs.interface import ToolCall
from grpo_core.envs.parsers import Functions, Malformed, Parser
from grpo_core.sampling.agents.calls import Call
from grpo_core.sampling.chat import Chat


@dataclass(frozen=True)
class Reading:
    content: str
    reasoning: str
    calls: list[ToolCall | Malformed]
    hides_text: bool
    """The agent's `stop` cut off some of what was sampled."""


def functions_of(call: Call) -> Functions:
    offered = [] if call.tool_choice == "none" else [tool["function"] for tool in call.tools]
    return {function["name"]: function.get("parameters", {}) for function in offered}


def read_turn(text: str, call: Call, parser: Parser, is_cut: bool, chat: Chat, cue: str) -> Reading:
    """Reasoning and calls leave the content if the template has a place for them. `cue` ends the prompt."""
    end = min((text.index(stop) for stop in call.stop if stop in text), default=len(text))
    content, reasoning = text[:end], ""
    is_open = cue.rstrip().endswith("<think>") or content.lstrip().startswith("<think>")
    if chat.thinks and is_open and not parser.output_tag:  # the other parsers' calls are made in mid-thought
        reasoning, _, content = content.partition("</think>")
        reasoning, content = reasoning.strip().removeprefix("<think>").strip(), content.lstrip()
    calls = parser.parse(content, functions_of(call), is_cut)
    if parser.channels:
        reasoning, content = parser.channels(content)
    if any(isinstance(one, ToolCall) for one in calls) and chat.writes_calls and not parser.output_tag:
        content = content.partition(parser.marks[0])[0].rstrip() if parser.marks else ""
    return Reading(content, reasoning, calls, hides_text=end < len(text))


def fault_of(reading: Reading, call: Call, is_cut: bool) -> str | None:
    """What the policy did wrong in this turn, for which an agent could be excused for raising."""
    if is_cut:
        return "The reply was cut off by the length limit."
    if problem := next(filter(None, (problem_of(one, call) for one in reading.calls)), None):
        return problem
    called = {one.name for one in reading.calls if isinstance(one, ToolCall)}
    if call.required_tool and called != {call.required_tool}:
        return f"The reply had to call {call.required_tool}, and no other tool."
    if called:
        return None
    if call.tool_choice == "required":
        return "The reply called no tool, and had to."
    if call.json_schema is None:
        return None
    try:
        misfit = _misfit(json.loads(reading.content), call.json_schema)
    except (ValueError, RecursionError):
        misfit = "it is not JSON"
    return misfit and f"The reply is not in the format that was asked for: {misfit}"


def problem_of(made: ToolCall | Malformed, call: Call) -> str | None:
    if isinstance(made, Malformed):
        return made.problem
    parameters = functions_of(call)[made.name]
    closed = {"additionalProperties": False} if "properties" in parameters else {}  # as a Python function is
    misfit = _misfit(made.args, {**closed, **parameters})
    return misfit and f"Wrong arguments for {made.name}: {misfit}"


def _misfit(value: Any, schema: Mapping[str, Any]) -> str | None:
    try:
        # With a registry of our own, a `$ref` to a URL is not fetched.
        validator = jsonschema.validators.validator_for(schema)(schema, registry=Registry())
        error = next(validator.iter_errors(value), None)
    except Exception:  # The schema is the agent's, and if it is not valid, the policy is not to blame.
        return None
    return error.message[:200] if error else None
