"""A source's row: finding its columns, and reading cells that a spreadsheet or pandas may have reshaped."""

import ast
import hashlib
import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import Any

from pydantic_core import PydanticSerializationError, from_json, to_json

_MAX_LITERAL_CHARS = 2**20
_HALF_A_PAIR = "it holds half of a UTF-16 pair, such as \\ud83d: an emoji cut in two?"


@lru_cache(maxsize=4096)
def fold_name(column: str) -> str:
    """Column names match whatever their case, spaces, hyphens or underscores."""
    return re.sub(r"[\s_-]", "", column).casefold()


def _spelling(columns: Iterable[str], name: str) -> str | None:
    return next((column for column in columns if fold_name(column) == fold_name(name)), None)


class Columns(dict[str, Any]):
    """A row that keeps the file's spellings, and is looked up by any spelling. An exact one wins."""

    def __missing__(self, name: object) -> Any:
        if (column := _spelling(self, str(name))) is None:
            raise KeyError(name)
        return self[column]

    def __contains__(self, name: object) -> bool:
        return fold_name(str(name)) in map(fold_name, self)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


@dataclass(frozen=True)
class Row:
    """One record, and where to send the user who has to mend it."""

    values: dict[str, Any]
    """By column name, as the file spells it. Every value from a CSV file is text."""
    source: str
    place: str
    """`line 12` in a text file and `row 12` elsewhere, counted from 1."""

    @property
    def where(self) -> str:
        return f"{self.source}, {self.place}"

    def find(self, *names: str) -> str | None:
        """The file's spelling of the first of `names` that it has: `Ground Truth` for `ground_truth`."""
        for name in names:
            if (column := name if name in self.values else _spelling(self.values, name)) is not None:
                return column
        return None

    def get(self, name: str) -> Any:
        """The value of a column however it is spelt, or None."""
        column = self.find(name)
        return None if column is None else self.values[column]

    def column(self, what: str, setting: str, *names: str) -> str:
        """The first of `names` that is filled in, as a table of mixed rows has them all; else the first."""
        present = [column for name in names if (column := self.find(name)) is not None]
        if not present:
            raise ValueError(
                f"it has no {what}: looked for {' or '.join(map(repr, names))} among the columns "
                f"{', '.join(map(repr, self.values))[:300]}. Name the column with --{setting}, "
                "or delete any title above the header"
            )
        return next((column for column in present if not is_blank(self.values[column])), present[0])

    def content_id(self) -> str:
        """Of the row alone, so no setting changes it; nor does the order of columns, or one left blank."""
        content = {fold_name(name): value for name, value in self.values.items() if not is_blank(value)}
        try:
            return hashlib.sha256(as_json(sorted(content.items())).encode()).hexdigest()[:16]
        except (UnicodeEncodeError, PydanticSerializationError):
            raise ValueError(_HALF_A_PAIR) from None


def list_from_text(value: Any, column: str) -> Any:
    """A CSV cell holds a list as JSON, or as Python's `repr` when pandas wrote it."""
    if not (isinstance(value, str) and re.match(r"""\s*\[\s*([\[\]{"'\d-]|None|null)""", value)):
        return value
    try:
        return from_json(value)
    except ValueError as error:
        problem = f"{column!r} starts like a list or an object but is not valid JSON: {error}"
    try:
        return ast.literal_eval(value.strip()[:_MAX_LITERAL_CHARS])
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise ValueError(problem) from None


def object_from_text(value: Any, column: str) -> dict[str, Any]:
    """As `list_from_text`, for a cell that must hold one object. A blank cell gives an empty one."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = list_from_text(f"[{value}]", column)[0]
    if is_blank(value):
        return {}
    if not isinstance(value, dict):
        raise ValueError(f"{column!r} must hold a JSON object, not {as_json(value)[:80]}")
    return value


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode()
    if is_blank(value):
        return ""
    if isinstance(value, float | Decimal):
        # A spreadsheet or pandas turns 18 into 18.0.
        digits = f"{Decimal(str(value)):f}"
        return digits.rstrip("0").removesuffix(".") if "." in digits else digits
    return as_json(value) if isinstance(value, list | dict | bool) else str(value)


def as_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError):  # NaN, dates and bytes have no JSON form of their own.
        return to_json(value, inf_nan_mode="null", bytes_mode="base64", fallback=str).decode()
