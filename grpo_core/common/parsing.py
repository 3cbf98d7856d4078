"""Reading Python text from data or from a model, which may be anything, without running it."""

import ast
import json
import warnings
from contextlib import suppress
from typing import Any

_MAX_LITERAL_CHARS = 2**20
_UNREADABLE = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)


def parse_python(code: str) -> ast.Module | None:
    with suppress(*_UNREADABLE), warnings.catch_warnings(action="ignore"):  # of escapes such as "\d"
        return ast.parse(code)
    return None


def parse_literal(text: str) -> Any:
    """JSON, or Python's `repr` as pandas writes it. None if it is neither."""
    with suppress(*_UNREADABLE):
        return json.loads(text.strip())
    with suppress(*_UNREADABLE):
        return ast.literal_eval(text.strip()[:_MAX_LITERAL_CHARS])
    return None
