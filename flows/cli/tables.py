"""Printing Arrow results, so that a model's text stays text in a terminal and in a spreadsheet."""

import csv
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa
from pydantic_core import to_json
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from grpo_flows.cli.terminal import printable

MAX_TABLE_ROWS, MAX_CELL_CHARS = 200, 400
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")


def print_table(batches: Iterable[pa.RecordBatch]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for batch in batches:
        for field in () if table.columns else batch.schema:
            is_number = pa.types.is_primitive(field.type) or pa.types.is_decimal(field.type)
            table.add_column(
                Text(_cell(field.name)), justify="right" if is_number else "left", overflow="fold"
            )
        room = MAX_TABLE_ROWS - table.row_count
        for row in _rows(batch.slice(0, room)):
            table.add_row(*(Text(_cell(value)) for value in row))
        if len(batch) > room:
            print(
                f"These are the first {MAX_TABLE_ROWS} rows. --format csv or jsonl gives all.",
                file=sys.stderr,
            )
            break
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


def print_rows(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


def print_csv(batches: Iterable[pa.RecordBatch]) -> None:
    writer = csv.writer(sys.stdout)
    for index, batch in enumerate(batches):
        if not index:
            writer.writerow(map(_inert, batch.schema.names))
        writer.writerows(map(_inert, row) for row in _rows(batch))


def print_jsonl(batches: Iterable[pa.RecordBatch]) -> None:
    for batch in batches:
        names = batch.schema.names
        keys = [name if names.index(name) == i else f"{name}_{i}" for i, name in enumerate(names)]
        for row in _rows(batch):
            print(_json(dict(zip(keys, row, strict=True)), ensure_ascii=True))


PRINTERS = {"table": print_table, "csv": print_csv, "jsonl": print_jsonl}


def _rows(batch: pa.RecordBatch) -> Iterable[tuple]:
    return zip(*map(_values, batch.columns), strict=True)


def _values(column: pa.Array) -> list[Any]:
    if pa.types.is_decimal(column.type):  # as DuckDB's sums of integers are
        return [v if v is None else float(v) if column.type.scale else int(v) for v in column.to_pylist()]
    return column.to_pylist(maps_as_pydicts="lossy")


def _json(value: Any, ensure_ascii: bool = False) -> str:
    return to_json(
        value, ensure_ascii=ensure_ascii, inf_nan_mode="null", bytes_mode="hex", fallback=str
    ).decode()


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    text = "NULL" if value is None else _json(value) if isinstance(value, list | dict) else str(value)
    return printable(text if len(text) <= MAX_CELL_CHARS else f"{text[:MAX_CELL_CHARS]}…")


def _inert(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    if isinstance(value, list | dict):
        value = _json(value)
    if not isinstance(value, str):
        return value
    value = f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value
    return printable(value) if sys.stdout.isatty() else value
