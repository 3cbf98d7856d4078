"""Each form of call is read, and no text makes a parser raise."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo_core.envs import ToolCall
from grpo_core.envs.parsers import PARSERS, Malformed, parser_asked_for

TEXT, NUMBER = {"type": "string"}, {"anyOf": [{"type": "integer"}, {"type": "null"}]}
FUNCTIONS = {
    "find": {"properties": {"query": TEXT, "limit": NUMBER}, "required": ["query"]},
    "guess": {"properties": {"number": NUMBER}, "required": ["number"]},
    "move": {"properties": {"x": NUMBER, "fast": {"type": "boolean"}}, "required": ["x", "fast"]},
    "wait": {},
}
FIND, MOVE = ToolCall("find", {"query": "7", "limit": 2}), ToolCall("move", {"x": -1, "fast": True})
WAIT = ToolCall("wait", {})
ANALYSIS = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("parser", "text", "calls"),
    [
        ("legacy", "I use <find> so: <find>a\n b</find>", [ToolCall("find", {"query": "a\n b"})]),
        ("legacy", "<guess> 7 </guess><wait></wait>", [ToolCall("guess", {"number": 7}), WAIT]),
        ("legacy", '<move>{"x": -1, "fast": true}</move>', [MOVE]),
        ("legacy", "<other>1</other> <find>never closed", []),
        ("dr_tulu", '<call_tool name="find" limit="2" gl=\'a>b\'> 7 </call_tool>', [FIND]),
        (
            "vllm_hermes",
            'So.<tool_call>\n{"name": "find", "arguments": {"query": "7", "limit": 2}}\n',
            [FIND],
        ),
        ("vllm_hermes", '<tool_call>{"name": "wait", "arguments": "{}"}</tool_call>' * 2, [WAIT, WAIT]),
        (
            "vllm_olmo3",
            "<function_calls>find(query='7', limit=2)\nmove(x=-1, fast=true)</function_calls>",
            [FIND, MOVE],
        ),
        ("vllm_olmo3", "<function_calls>\n  wait()\n  wait()\n</function_calls>", [WAIT, WAIT]),
        (
            "vllm_qwen3_xml",
            "<tool_call>\n<function=find>\n<parameter=query>\n7\n</parameter>\n<parameter=limit>\n2\n"
            "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=move>\n<parameter=x>\n-1\n"
            "<parameter=fast>\nTrue\n</parameter>\n</function>\n</tool_call>",
            [FIND, MOVE],
        ),
        (
            "vllm_llama3_json",
            '<|python_tag|>{"type": "function", "name": "find", "parameters": {"query": "7", "limit": 2}}; '
            '{"name": "wait", "parameters": {}}',
            [FIND, WAIT],
        ),
        ("vllm_llama3_json", 'The answer is {"name": "Ada", "born": 1815}.', []),
        (
            "vllm_mistral",
            'So.[TOOL_CALLS]find[ARGS]{"query": "7", "limit": 2}[TOOL_CALLS]wait[ARGS]{}',
            [FIND, WAIT],
        ),
        ("vllm_mistral", '[TOOL_CALLS] [{"name": "wait", "arguments": {}, "id": "a"}]', [WAIT]),
        ("vllm_mistral", "[THINK][TOOL_CALLS]find[ARGS]{[/THINK][TOOL_CALLS]wait[CALL_ID]a1[ARGS]{}", [WAIT]),
        (
            "vllm_gpt_oss",
            ANALYSIS
            + '<|channel|>commentary to=functions.move <|constrain|>json<|message|>{"x":-1,"fast":true}',
            [MOVE],
        ),
        ("vllm_gpt_oss", " to=functions.wait<|channel|>commentary json<|message|>{}", [WAIT]),
        ("vllm_gpt_oss", "<|channel|>analysis<|message|>I could write to=functions.wait", []),
        (
            "vllm_gemma4",
            '<|tool_call>call:find{limit:2,query:<|"|>7<|"|>}<tool_call|><|tool_call>call:wait{}<tool_call|>',
            [FIND, WAIT],
        ),
        ("vllm_gemma4", "<|channel>thought\n<|tool_call>call:wait{}<tool_call|><channel|>No.", []),
    ],
)
def test_calls_are_read(parser, text, calls):
    assert PARSERS[parser].parse(text, FUNCTIONS) == calls


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("legacy", "7</find>"),
        ("legacy", "<move>1</move>"),
        ("dr_tulu", "<call_tool>7</call_tool>"),
        ("dr_tulu", '<call_tool name="find>7</call_tool>'),
        ("vllm_hermes", '<tool_call>{"name": "find",</tool_call>'),
        ("vllm_hermes", '<tool_call>{"name": ["find"]}</tool_call>'),
        ("vllm_hermes", '<tool_call>{"name": "find", "arguments": [1]}</tool_call>'),
        ("vllm_hermes", '<tool_call>{"name": "find", "arguments": {"query": "\\ud83d"}}</tool_call>'),
        ("vllm_hermes", '<tool_call>{"name": "find", "arguments": {"query": NaN}}</tool_call>'),
        ("vllm_hermes", '<tool_call>{"name": "find", "arguments": {"query": ' + "[" * 40 + "]" * 40 + "}}"),
        ("vllm_hermes", "<tool_call>" + "[" * 5000),
        ("vllm_olmo3", "<function_calls>find('7')</function_calls>"),
        ("vllm_olmo3", "<function_calls>find(query=1 + wait())</function_calls>"),
        ("vllm_olmo3", "<function_calls>find(query={1})</function_calls>"),
        ("vllm_olmo3", "<function_calls>find(query=" + "-" * 5000 + "1)"),
        ("vllm_qwen3_xml", "<tool_call>find</tool_call>"),
        ("vllm_llama3_json", '{"name": "find", "parameters": {'),
        ("vllm_llama3_json", "<|python_tag|>print(1)"),
        ("vllm_mistral", '[TOOL_CALLS]find[ARGS]{"query":'),
        ("vllm_mistral", "[TOOL_CALLS]find it"),
        ("vllm_gpt_oss", ' to=functions.find<|channel|>commentary<|message|>{"query":'),
        ("vllm_gpt_oss", "<|channel|>analysis to=browser.search<|message|>{}"),
        ("vllm_gemma4", "<|tool_call>find it<tool_call|>"),
        ("vllm_gemma4", '<|tool_call>call:find{query:<|"|>7}<tool_call|>'),
    ],
    ids=lambda value: value[:60],
)
def test_a_malformed_call_is_named_as_one(parser, text):
    (call,) = PARSERS[parser].parse(text, FUNCTIONS)
    assert isinstance(call, Malformed) and len(call.problem) < 300


PIECES = """<find> </find> </guess> <guess> <call_tool name= </call_tool> <tool_call> </tool_call> <function=
    <parameter= </function> <function_calls> </function_calls> {"name": "find" "arguments": find ( ) query =
    [TOOL_CALLS] [ARGS] to=find <|message|> <|start|> <|tool_call>call:find <|"|> :
    > { } [ ] , " ' 1 \\ \0"""


@given(st.lists(st.sampled_from([*PIECES.split(), "\n", " "]), max_size=30).map("".join))
def test_any_text_gives_calls_that_can_be_stored(text):
    for parser in PARSERS.values():
        for call in parser.parse(text, FUNCTIONS):
            assert isinstance(call, Malformed) or json.loads(json.dumps(call.args)) == call.args


def test_a_turn_that_repeats_itself_gives_a_bounded_number_of_calls():
    for parser in PARSERS.values():
        for piece in ("<tool_call>", "</find>", "<function_calls>", "</call_tool>", '{"name": "wait"}'):
            assert len(parser.parse(piece * 2000, FUNCTIONS)) <= 64


def test_a_call_that_was_cut_off_or_only_drafted_is_not_made():
    parser, functions = PARSERS["vllm_qwen3_xml"], {"run": {}}
    unclosed = "<tool_call><function=run><parameter=command>rm -r build"
    whole = f"{unclosed}/old</parameter></function></tool_call>"

    first, second = parser.parse(whole + unclosed, functions, is_cut=True)

    assert (first.args, "cut off" in second.problem) == ({"command": "rm -r build/old"}, True)
    assert parser.parse(f"<think>{unclosed}? No.</think>{whole}", functions) == [first]
    assert parser.parse(f"<think>{whole}", functions) == []


def test_a_template_shows_its_form():
    assert parser_asked_for("{{ '[TOOL_CALLS]' + name + '[ARGS]' }}") == "vllm_mistral"


@pytest.mark.parametrize(
    ("parser", "text", "parts"),
    [
        ("vllm_gpt_oss", f"{ANALYSIS}<|channel|>final<|message|>4", ("hm", "4")),
        ("vllm_gpt_oss", f"{ANALYSIS} to=functions.wait<|channel|>commentary<|message|>{{}}", ("hm", "")),
        ("vllm_gpt_oss", "4", ("", "4")),
        ("vllm_gemma4", "<|channel>thought\nhm<channel|>4", ("hm", "4")),
        ("vllm_gemma4", "<|channel>thought\nhm", ("hm", "")),
        ("vllm_gemma4", "4", ("", "4")),
    ],
)
def test_channels_part_the_reasoning_from_the_rest(parser, text, parts):
    assert PARSERS[parser].channels(text) == parts
