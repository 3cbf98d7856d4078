"""Reads a ground truth that is an answer, a list of accepted answers, or a worked solution."""

import ast
import json
import re
import warnings
from contextlib import suppress

from grpo_core.rewards.verifiers.stated import Reply, stated_answer, unwrapped

_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|ERROR!)")


def accepted_forms(ground_truth: str, lists_numbers: bool = True) -> list[str]:
    """The items of a list in JSON or Python, or else the text. Without `lists_numbers`, `[0, 1]` is text."""
    forms = _listed(ground_truth.strip(), lists_numbers)
    if forms == []:
        raise ValueError("the list of right answers is empty")
    forms = [form.strip() for form in forms or [ground_truth] if form.strip()]
    if not forms:
        raise ValueError("its ground truth is blank")
    if all(map(_SPREADSHEET_ERROR.fullmatch, forms)):
        raise ValueError(f"its ground truth is the spreadsheet error {forms[0]}")
    return forms


def final_answer(truth: str) -> str:
    """Of a worked solution. Any other text is its own answer."""
    if "####" in truth and r"\boxed" not in truth:
        return unwrapped(truth.rpartition("####")[2].strip().partition("\n")[0])
    return unwrapped(stated_answer(Reply(truth.rpartition("</think>")[2])).text)


def _listed(text: str, lists_numbers: bool) -> list[str] | None:
    if not re.match(r"""\[\s*["'\]]""", text) and not (lists_numbers and text.startswith("[")):
        return None
    with suppress(ValueError, RecursionError):
        return [str(item) for item in json.loads(text, parse_int=str, parse_float=str) if item is not None]
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        # NumPy prints an array with no commas, which Python would read as one joined text.
        with warnings.catch_warnings(action="ignore"):
            items = ast.literal_eval(re.sub(r"'\s+'", "', '", text))
        return [str(item) for item in items if item is not None]
    return None
