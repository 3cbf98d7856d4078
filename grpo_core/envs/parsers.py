"""Finds the calls in one turn's text, in each of the forms that models are trained to write.

A parser never raises and takes time in proportion to the text. What was meant as a call but cannot be
read becomes a `Malformed`, which the model is told about.
"""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from grpo_core.config.tools import ParserName
from grpo_core.envs.interface import ToolCall

MAX_CALLS_PER_TURN = 64
MAX_DEPTH = 32

Functions = Mapping[str, Mapping[str, Any]]
"""The JSON schema of each function's parameters, by its name."""
Reading = Callable[[], list[tuple[Any, Any]]]
"""Reads one marked span into names and arguments, or raises."""

# Strict JSON has no line breaks in strings, but a model that writes code puts them there.
_JSON = json.JSONDecoder(strict=False)
_CONSTANTS = {"true": True, "false": False, "null": None}


@dataclass(frozen=True)
class Malformed:
    problem: str


@dataclass(frozen=True)
class Parser:
    spans: Callable[[str, Functions], Iterator[Reading]]
    closing_tag: str = ""
    """Ends a turn. `{name}` stands for each function's name."""
    output_tag: str = ""
    """Wraps a result inside the model's own turn. Without one, results are turns of the chat template."""
    marks: tuple[str, str] | None = None
    """What opens and closes a call, where the closing may be left out."""
    channels: Callable[[str], tuple[str, str]] | None = None
    """Splits a turn into its reasoning and the rest, in a form that has channels in place of <think>."""

    def stop_strings(self, functions: Functions) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.closing_tag.format(name=n) for n in functions if self.closing_tag))

    def parse(self, text: str, functions: Functions, is_cut: bool = False) -> list[ToolCall | Malformed]:
        """`is_cut` says that a length limit ended the turn, and perhaps an argument with it."""
        if not (self.output_tag or self.channels):  # The first kind call tools in mid-thought.
            text = _after_reasoning(text)
        if is_cut and self.marks and (start := text.rfind(self.marks[0])) > text.rfind(self.marks[1]):
            unfinished = [Malformed("The tool call was cut off by the length limit.")] if functions else []
            return [*self.parse(text[:start], functions), *unfinished][:MAX_CALLS_PER_TURN]
        calls: list[ToolCall | Malformed] = []
        for read in islice(self.spans(text, functions), MAX_CALLS_PER_TURN) if functions else ():
            try:
                calls += [_call(name, arguments, functions) for name, arguments in read()]
            except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError) as error:
                calls.append(Malformed(f"The tool call could not be read: {str(error)[:200]}"))
        return calls[:MAX_CALLS_PER_TURN]


def _after_reasoning(text: str) -> str:
    """A call that was only drafted is not made. The template may have written the opening tag."""
    *closed, rest = re.split(r"</think>|\[/THINK\]", text, maxsplit=1)
    return rest if closed else "" if text.lstrip().startswith(("<think>", "[THINK]")) else text


def _call(name: Any, arguments: Any, functions: Functions) -> ToolCall | Malformed:
    if not isinstance(name, str) or name not in functions:
        return Malformed(f"There is no tool {name!r:.80}. The tools are: {', '.join(functions)}.")
    if not isinstance(arguments, dict):
        raise ValueError("its arguments must be an object")
    _check_depth(arguments, MAX_DEPTH)
    # There and back, which refuses NaN, sets and halves of UTF-16 pairs: none of them could be stored.
    return ToolCall(name, json.loads(json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()))


def _check_depth(value: Any, room: int) -> None:
    if isinstance(value, dict | list | tuple):
        if not room:
            raise ValueError(f"its arguments are nested more than {MAX_DEPTH} deep")
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, room - 1)


def _between(opening: str, closing: str, text: str) -> Iterator[str]:
    """A span that is never closed runs to the next opening, or to the end."""
    return (piece.partition(closing)[0] for piece in text.split(opening)[1:])


def _typed(text: str, name: str, parameters: Mapping[str, Any]) -> Any:
    """A value written as bare text, read as JSON unless its parameter takes a string."""
    schema = parameters.get("properties", {}).get(name, {})
    options = [schema, *schema.get("anyOf", ())] if isinstance(schema, dict) else []
    types = [option["type"] for option in options if isinstance(option, dict) and "type" in option]
    if not options or any("string" in kind for kind in types) or not (types or "$ref" in str(schema)):
        return text
    try:
        return _JSON.decode(text.strip().lower() if "boolean" in types else text.strip())
    except ValueError:
        return text.strip()  # The check of the arguments says what is wrong with it.


def _from_body(body: str, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """The text between two tags fills the first required argument."""
    names = parameters.get("required") or (list(parameters.get("properties", ())) if body.strip() else [])
    return {name: _typed(body, name, parameters) for name in names[:1]}


def _legacy(text: str, functions: Functions) -> Iterator[Reading]:
    def read(name: str, before: str) -> list[tuple[Any, Any]]:
        _, opened, body = before.rpartition(f"<{name}>")
        if not opened:
            raise ValueError(f"</{name}> has no <{name}> before it")
        if len(functions[name].get("required", ())) > 1:
            return [(name, _JSON.decode(body.strip()))]
        return [(name, _from_body(body, functions[name]))]

    start = 0
    for closing in re.finditer(f"</({'|'.join(map(re.escape, functions))})>", text):
        yield partial(read, closing[1], text[start : closing.start()])
        start = closing.end()


def _dr_tulu(text: str, functions: Functions) -> Iterator[Reading]:
    def read(before: str) -> list[tuple[Any, Any]]:
        _, opened, call = before.rpartition("<call_tool")
        if not (tag := opened and re.match(r"""((?:[^>"']|"[^"]*"|'[^']*')*+)>""", call)):
            raise ValueError('write it as <call_tool name="NAME">text</call_tool>')
        pairs = re.findall(r"""\b(\w++)=(?:"([^"]*)"|'([^']*)'|(\S+))""", tag[1])
        attributes = {key: "".join(values) for key, *values in pairs}
        name = attributes.pop("name", "")
        parameters = functions.get(name, {})
        # DR Tulu's models also write options that only some search services have.
        known = {
            k: _typed(v, k, parameters)
            for k, v in attributes.items()
            if k in parameters.get("properties", ())
        }
        return [(name, _from_body(call[tag.end() :].strip(), parameters) | known)]

    return (partial(read, before) for before in text.split("</call_tool>")[:-1])


def _json_call(text: str) -> list[tuple[Any, Any]]:
    return [_named(_JSON.decode(text.strip()))]


def _named(call: Any) -> tuple[Any, Any]:
    if not isinstance(call, dict) or "name" not in call:
        raise ValueError('it must be a JSON object with a "name"')
    arguments = call.get("arguments", call.get("parameters")) or {}
    return call["name"], _JSON.decode(arguments) if isinstance(arguments, str) else arguments


def _hermes(text: str, functions: Functions) -> Iterator[Reading]:
    return (partial(_json_call, span) for span in _between("<tool_call>", "</tool_call>", text))


def _llama3(text: str, functions: Functions) -> Iterator[Reading]:
    """Calls have no tag, so other JSON in an answer, even with a "name", must not be taken for one."""
    opening = re.compile(
        r'\{\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"]*)"\s*(,\s*"(parameters|arguments)")?'
    )
    position, found = 0, False
    while match := opening.search(text, position):
        position = match.end()
        if match[3] or match[2] in functions:
            found = True
            try:
                position = _JSON.raw_decode(text, match.start())[1]
            except (ValueError, RecursionError):
                position = len(text)
            yield partial(_json_call, text[match.start() : position])
    if not found and "<|python_tag|>" in text:
        yield partial(_json_call, text.partition("<|python_tag|>")[2])


def _olmo3(text: str, functions: Functions) -> Iterator[Reading]:
    def read(span: str) -> list[tuple[Any, Any]]:
        with warnings.catch_warnings(action="ignore"):  # of escapes such as "\d"
            lines = ast.parse(f"if 1:{span}" if re.match(r"\s*\n[ \t]", span) else span.strip()).body
        if lines and isinstance(lines[0], ast.If):  # Indented calls parse only as a block.
            lines = lines[0].body
        if not lines:
            raise ValueError("it is empty")
        return [_python_call(getattr(line, "value", None)) for line in lines]

    return (partial(read, span) for span in _between("<function_calls>", "</function_calls>", text))


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id not in _CONSTANTS:
            raise ValueError(f"{node.id} is not a value; put text in quotes")
        return ast.Constant(_CONSTANTS[node.id])


def _python_call(node: ast.AST | None) -> tuple[Any, Any]:
    if not isinstance(node, ast.Call) or node.args or not all(word.arg for word in node.keywords):
        raise ValueError("write each call on a line of its own, as name(argument=value)")
    try:
        arguments = {w.arg: ast.literal_eval(_JsonConstants().visit(w.value)) for w in node.keywords}
    except ValueError as error:  # Python's own message holds an address, which differs from run to run.
        raise ValueError("an argument is not a plain value" if "0x" in str(error) else error) from None
    return ast.unparse(node.func), arguments


def _qwen3_xml(text: str, functions: Functions) -> Iterator[Reading]:
    def read(span: str) -> list[tuple[Any, Any]]:
        calls: list[tuple[Any, Any]] = []
        for function in _between("<function=", "</function>", span):
            name, _, body = function.partition(">")
            arguments = {}
            for parameter in _between("<parameter=", "</parameter>", body):
                key, _, value = parameter.partition(">")
                # One line break at each end is the template's. The rest is indentation.
                value = value.removeprefix("\n").removesuffix("\n")
                arguments[key.strip()] = _typed(value, key.strip(), functions.get(name.strip(), {}))
            calls.append((name.strip(), arguments))
        if not calls:
            raise ValueError("write it as <function=NAME><parameter=KEY>value</parameter></function>")
        return calls

    return (partial(read, span) for span in _between("<tool_call>", "</tool_call>", text))


def _read_by_transformers(span: str, opening: str, **dialect: Any) -> list[tuple[Any, Any]]:
    """A call that `opening` names, and whose arguments follow as JSON, or in a `dialect` of it."""
    from transformers.utils.chat_parsing import parse_response  # Takes a second.

    call = {"open_pattern": opening, "content": "json", "content_args": dialect}
    call["transform"] = {"name": "{name}", "arguments": "{content}"}
    template = {"start_anchor": "\n", "fields": {"call": call}}
    return [_named(parse_response(span, template, prefix="").get("call"))]


def _mistral(text: str, functions: Functions) -> Iterator[Reading]:
    """Older models write a list of calls, and newer ones a name before the arguments."""

    def read(span: str) -> list[tuple[Any, Any]]:
        if span.lstrip().startswith("["):
            return [_named(call) for call in _JSON.decode(span.strip())]
        opening = r"\[TOOL_CALLS\](?P<name>[\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]"
        return _read_by_transformers(f"[TOOL_CALLS]{span}", opening)

    return (partial(read, span) for span in text.split("[TOOL_CALLS]")[1:])


def _gemma4(text: str, functions: Functions) -> Iterator[Reading]:
    def read(span: str) -> list[tuple[Any, Any]]:
        if not re.match(r"call:[\w.-]+\{", span):
            raise ValueError("write it as call:NAME{key:value}")
        dialect = {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]}
        return _read_by_transformers(f"<|tool_call>{span}", r"<\|tool_call>call:(?P<name>[\w.-]+)", **dialect)

    spans = _between("<|tool_call>", "<tool_call|>", _gemma4_thinking(text)[1])
    return (partial(read, span) for span in spans)


def _gemma4_thinking(text: str) -> tuple[str, str]:
    """After a tool's result, the template may have opened the channel."""
    thought, closed, rest = text.partition("<channel|>")
    if not closed and not text.lstrip().startswith("<|channel>"):
        return "", text
    return thought.strip().removeprefix("<|channel>thought").strip(), rest


def _gpt_oss_messages(text: str) -> Iterator[tuple[str, str]]:
    """A turn is several messages. Each has a header, which names its channel and any recipient."""
    for message in text.split("<|start|>"):
        header, opened, body = message.partition("<|end|>")[0].partition("<|message|>")
        yield (header, body) if opened or "<|channel|>" in header else ("", header)


def _gpt_oss(text: str, functions: Functions) -> Iterator[Reading]:
    def read(recipient: str, body: str) -> list[tuple[Any, Any]]:
        opening = r"to=(?:functions\.)?(?P<name>[\w.-]+)<\|message\|>"
        return _read_by_transformers(f"{recipient}<|message|>{body.partition('<|call|>')[0]}", opening)

    for header, body in _gpt_oss_messages(text):
        if recipient := re.search(r"\bto=[\w.-]+", header):
            yield partial(read, recipient[0], body)


def _gpt_oss_thinking(text: str) -> tuple[str, str]:
    said = [(header, body) for header, body in _gpt_oss_messages(text) if "to=" not in header]
    thoughts = [body for header, body in said if "<|channel|>analysis" in header]
    return "\n".join(thoughts), "\n".join(
        body for header, body in said if "<|channel|>analysis" not in header
    )


PARSERS = {
    "legacy": Parser(_legacy, "</{name}>", "output"),
    "dr_tulu": Parser(_dr_tulu, "</call_tool>", "tool_output"),
    "vllm_hermes": Parser(_hermes, marks=("<tool_call>", "</tool_call>")),
    "vllm_olmo3": Parser(_olmo3, marks=("<function_calls>", "</function_calls>")),
    "vllm_qwen3_xml": Parser(_qwen3_xml, marks=("<tool_call>", "</tool_call>")),
    "vllm_llama3_json": Parser(_llama3),
    "vllm_mistral": Parser(_mistral),
    "vllm_gemma4": Parser(_gemma4, marks=("<|tool_call>", "<tool_call|>"), channels=_gemma4_thinking),
    "vllm_gpt_oss": Parser(_gpt_oss, channels=_gpt_oss_thinking),
}


# The first that a chat template holds shows the form in which it asks for calls, or writes earlier ones.
_TEMPLATE_SIGNS: dict[ParserName, str] = {
    "vllm_gpt_oss": r"<\|channel\|>commentary.*<\|call\|>",
    "vllm_gemma4": r"<\|tool_call>call:",
    "vllm_qwen3_xml": r"<function=.*<parameter=",
    "vllm_hermes": r"<tool_call>",
    "vllm_olmo3": r"<function_calls>|<functions>",
    "vllm_llama3_json": r"""<\|python_tag\|>|\\?"name\\?": .{0,80}\\?"parameters\\?": """,
    "vllm_mistral": r"\[TOOL_CALLS\]",
    "dr_tulu": r"<call_tool",
}


def parser_asked_for(template: str) -> ParserName | None:
    return next(
        (name for name, sign in _TEMPLATE_SIGNS.items() if re.search(sign, template, re.DOTALL)), None
    )
