"""Streams the rows of a JSONL, JSON, CSV, TSV or Parquet file."""

import csv
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, Any, TextIO

from grpo_core.common.errors import InputError
from grpo_core.common.files import as_text, open_bytes
from grpo_core.data.decimal_commas import NUMBER, use_decimal_points
from grpo_core.data.names import fold_name

MAX_LINE_CHARS = 2**26
_MAX_TITLE_LINES = 20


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
            if name in self.values:
                return name
            for column in self.values:
                if fold_name(column) == fold_name(name):
                    return column
        return None

    def get(self, name: str) -> Any:
        """The value of a column however it is spelt, or None."""
        column = self.find(name)
        return None if column is None else self.values[column]


def read_rows(url: str) -> Iterator[Row]:
    """Every row that is not blank. The content decides the format, so a wrong extension does no harm."""
    with open_bytes(url) as stream:
        head, text = stream.peek(), as_text(stream)
        start = head.decode(text.encoding, "ignore").lstrip()
        if head.startswith(b"PAR1"):
            yield from _parquet_rows(stream, url)
        elif head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise InputError(f"{url} is a workbook or an archive. Save the table as CSV (UTF-8).")
        elif head.startswith(b"version https://git-lfs"):
            raise InputError(f"{url} is a Git LFS pointer, not the data. Run `git lfs pull`.")
        elif head and url.lower().endswith(".parquet"):
            raise InputError(f"{url} is not a Parquet file: it does not start with PAR1.")
        elif re.match(r"\[\s*[][{]|\{\s*[\r\n]", start):
            yield from _json_rows(_document(text, url), url)
        elif start.startswith("{") or url.lower().endswith((".json", ".jsonl", ".ndjson")):
            yield from _json_rows(_json_lines(text, url), url)
        else:
            yield from _table_rows(_lines(text, url), url)


def _parquet_rows(stream: IO[bytes], url: str) -> Iterator[Row]:
    import pyarrow.parquet as pq  # Slow to import, and most files are text.

    with ExitStack() as stack:
        if url.startswith(("http://", "https://")) or not stream.seekable():
            # Parquet's index is at its end, and a stream cannot jump there.
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, copy)
            stream = copy
        file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        batches = file.iter_batches(batch_size=256, use_threads=False)
        for number, values in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
            if any(value is not None for value in values.values()):
                yield Row(values, url, f"row {number}")


def _json_rows(records: Iterator[tuple[str, Any]], url: str) -> Iterator[Row]:
    rows = (Row(values, url, place) for place, values in records if values != {})
    first_two = list(itertools.islice(rows, 2))
    for row in itertools.chain(first_two, rows):
        if not isinstance(row.values, dict):
            raise InputError(f"{row.where}: a row must be a JSON object, not {row.values!r:.40}")
        is_whole_file = len(first_two) == 1 and url.lower().endswith(".json") and row.place != "row 1"
        if is_whole_file and any(isinstance(value, dict | list) for value in row.values.values()):
            raise InputError(
                f"{url} is one JSON object, with the keys {[*row.values]!r:.200}, and not a list of rows. "
                'Save the rows alone, as an array or as JSONL; in pandas, with to_json(orient="records").'
            )
        yield row


def _document(text: TextIO, url: str) -> Iterator[tuple[str, Any]]:
    if isinstance(document := _parse(text.read(), url, 1), list):
        yield from ((f"row {number}", values) for number, values in enumerate(document, start=1))
    else:
        yield "line 1", document


def _json_lines(text: TextIO, url: str) -> Iterator[tuple[str, Any]]:
    numbered = enumerate(_lines(text, url), start=1)
    return ((f"line {n}", _parse(line.rstrip(), url, n)) for n, line in numbered if line.strip())


def _parse(text: str, url: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line, near = first_line + error.lineno - 1, text[max(error.pos - 20, 0) : error.pos + 20]
        raise InputError(f"{url}, line {line}: this is not valid JSON. {error.msg}: {near!r}") from None
    except RecursionError:
        raise InputError(f"{url}, line {first_line}: this JSON is nested too deep.") from None


def _table_rows(lines: Iterator[str], url: str) -> Iterator[Row]:
    head = list(itertools.islice(lines, _MAX_TITLE_LINES))
    titles, separator = _find_header(head)
    header: list[str] = []
    held = []
    for line, cells in _records(itertools.chain(head[titles:], lines), separator, url, titles + 1):
        names = [cell.strip() for cell in cells]
        # A second header is where two files were joined.
        if not any(names) or names == header:
            continue
        if not header:
            header = names
            if twice := [name for name in names if name and names.count(name) > 1]:
                raise InputError(f"{url}, line {line}: two columns are named {twice[0]!r}.")
            continue
        if any(names[len(header) :]) or any(header[len(cells) :]):
            raise InputError(
                f"{url}, line {line}: this row has {len(cells)} cell(s), but the header {header!r:.200} has "
                f"{len(header)}. Put double quotes around a cell that holds {separator!r} or a line break, "
                "and delete any title above the header."
            )
        row = Row(
            {name: cell for name, cell in zip(header, cells, strict=False) if name}, url, f"line {line}"
        )
        if separator == ";":  # What a number means there may show only in a later row.
            held.append(row)
        else:
            yield row
    use_decimal_points([(row.where, row.values) for row in held])
    yield from held


def _find_header(lines: list[str]) -> tuple[int, str]:
    """How many lines of titles come before it, and its separator.

    DuckDB gets one line at a time: given the rows too, it is misled by the commas in their prose.
    """
    import duckdb

    query = """SELECT Delimiter FROM sniff_csv(?, header = false, quote = '"', escape = '"', comment = '')"""
    with duckdb.connect() as database, tempfile.NamedTemporaryFile(buffering=0) as sample:
        for index, line in enumerate(lines):
            if line.strip('" \n').isidentifier():  # The name of the only column.
                return index, ","
            sample.truncate(sample.seek(0))
            sample.write(line.replace('"', "")[:10_000].encode() + b"\n")
            ((separator,),) = database.execute(query, [sample.name]).fetchall()
            if sum(bool(cell.strip()) for cell in next(csv.reader([line[:10_000]], delimiter=separator))) > 1:
                return index, separator
    return 0, ","


def _records(lines: Iterator[str], separator: str, url: str, line: int) -> Iterator[tuple[int, list[str]]]:
    """The cells of each, with the line on which it starts."""
    csv.field_size_limit(MAX_LINE_CHARS)
    reader, first = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), line
    try:
        for cells in reader:
            # A stray quote that another one happens to close makes valid CSV of several whole rows.
            parts = [part.split(separator) for part in separator.join(cells).split("\n") if part]
            are_rows = len(parts) > 1 and len(cells) > 1 and all(len(part) == len(cells) for part in parts)
            if are_rows and (separator == "\t" or all(NUMBER.fullmatch(part[-1]) for part in parts)):
                raise csv.Error(
                    f"a quote that opens here takes in {len(parts)} lines that each look like a row"
                )
            yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{url}, line {line}: {error}. A cell that starts with a double quote must end with one, and "
            "quotes inside it must be doubled. JSONL has no such rules."
        ) from None


def _lines(text: TextIO, url: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARS + 1), ""), start=1):
        if len(line) > MAX_LINE_CHARS:
            raise InputError(f"{url}, line {number}: it is over the limit of {MAX_LINE_CHARS:,} characters.")
        yield line.lstrip("\ufeff")  # Files that were joined each bring their byte-order mark.
