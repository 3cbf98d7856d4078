"""Reads the tests of a program, from a ground truth or a request."""

import re
import textwrap
from dataclasses import dataclass
from typing import Any

from grpo_core.common.parsing import parse_literal, parse_python

MAX_TESTS = 10_000


@dataclass(frozen=True)
class StdioTest:
    input: str
    output: str


Tests = list[str] | list[StdioTest]


def read_tests(name: str, ground_truth: str) -> Tests:
    tests = read_stdio_tests(ground_truth) if name == "code_stdio" else read_assertions(ground_truth)
    if not tests:
        raise ValueError(f"{name} needs at least one test")
    return tests


def read_runnable_tests(name: str, ground_truth: str) -> Tests:
    """For when a row is loaded, since parsing a long test is too slow to repeat for each sample."""
    tests = read_tests(name, ground_truth)
    # Published sets hold the odd broken test, which every sample fails alike.
    if not any(isinstance(test, StdioTest) or parse_python(textwrap.dedent(test)) for test in tests):
        raise ValueError(f"none of its tests is valid Python, such as {tests[0]!r:.80}")
    return tests


def read_assertions(tests: Any) -> list[str]:
    """From a list, its text, or one bare snippet. Raises ValueError."""
    if isinstance(tests, str) and not re.match(r"\s*\[", tests) and re.search(r"\bassert\b", tests):
        return [tests]
    items = _as_list(tests)
    if not all(isinstance(item, str) and item.strip() for item in items):
        raise ValueError("each test must be Python code, such as `assert add(1, 2) == 3`")
    return items


def read_stdio_tests(tests: Any) -> list[StdioTest]:
    """From a list or its text. An input or output may be a list of lines. Raises ValueError."""

    def text(test: Any, key: str) -> str:
        value = test.get(key) if isinstance(test, dict) else None
        lines = value if isinstance(value, list) else [value]
        if not all(isinstance(line, str | int | float) for line in lines):
            raise ValueError(f"each test needs an `input` and an `output`, as text, but one is {test!r:.80}")
        return "\n".join(map(str, lines))

    return [StdioTest(text(test, "input"), text(test, "output")) for test in _as_list(tests)]


def _as_list(tests: Any) -> list:
    if isinstance(tests, str):
        tests = parse_literal(tests)
    if isinstance(tests, dict):
        tests = [tests]
    if not isinstance(tests, list):
        raise ValueError("the tests must be a list, or a list as JSON. Pickled tests are never loaded")
    # A column of ground truths may wrap the list's text in a list. As a test, that would pass any program.
    if len(tests) == 1 and isinstance(tests[0], str) and isinstance(inner := parse_literal(tests[0]), list):
        tests = inner
    if len(tests) > MAX_TESTS:
        raise ValueError(f"there are {len(tests):,} tests, and the limit is {MAX_TESTS:,}")
    return tests
