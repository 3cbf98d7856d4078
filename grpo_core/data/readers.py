"""Streams the rows of a JSONL, JSON, CSV, TSV or Parquet file."""

import csv
import itertools
import json
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO, Any, TextIO

from grpo_core.common.errors import InputError
from grpo_core.common.files import as_text, open_bytes
from grpo_core.data.notes import enforces
from grpo_core.data.rows import Row, fold_name

MAX_LINE_CHARS = 2**26
_MAX_TITLE_LINES = 20
_USUAL_COLUMNS = {"messages", "prompt", "question", "problem", "instruction", "chosen", "rejected"}
_USUAL_COLUMNS |= {"answer", "groundtruth", "solution", "dataset", "response", "completion"}
_JSON = json.JSONDecoder()
_JSON_VALUE_START = re.compile(r"[^\s,\ufeff]")
# A number, with any sign, currency, exponent or short unit.
_NUMBER = re.compile(r"([-+\u2212€$£\s]*)(\d(?:[\d.,\s]{0,40}\d)?)((?:[eE][-+]?\d+)?\s*[^\d\s]{0,4}\s*)")
_DECIMAL_COMMA = re.compile(r"(\d+|[1-9]\d{0,2}([.\s]\d{3})+)(,\d+)?")
_DECIMAL_POINT = re.compile(r"(\d+|[1-9]\d{0,2}([,\s]\d{3})+)(\.\d+)?")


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
            yield from _json_rows(_document(text.read(), url), url)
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
        is_wrapper = is_whole_file and any(isinstance(value, dict | list) for value in row.values.values())
        if is_wrapper and enforces("a .json file of one object is not a row"):
            raise InputError(
                f"{url} is one JSON object, with the keys {[*row.values]!r:.200}, and not a list of rows. "
                'Save the rows alone, as an array or as JSONL; in pandas, with to_json(orient="records").'
            )
        yield row


def _document(text: str, url: str) -> Iterator[tuple[str, Any]]:
    """An array, or indented objects one after another, as jq writes them."""
    values = list(_json_values(text, url, 1))
    rows = [row for value in values for row in (value if isinstance(value, list) else [value])]
    if len(values) == 1 and isinstance(values[0], dict):
        return iter([("line 1", rows[0])])
    return ((f"row {number}", row) for number, row in enumerate(rows, start=1))


def _json_lines(text: TextIO, url: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(_lines(text, url), start=1):
        yield from ((f"line {number}", value) for value in _json_values(line.rstrip(), url, number))


def _json_values(text: str, url: str, first_line: int) -> Iterator[Any]:
    end = 0
    try:
        while start := _JSON_VALUE_START.search(text, end):
            value, end = _JSON.raw_decode(text, start.start())
            yield value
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
        values = {name: cell for name, cell in zip(header, cells, strict=False) if name}
        row = Row(values, url, f"line {line}")
        if separator == ";":  # What a number means there may show only in a later row.
            held.append(row)
        else:
            yield row
    _use_decimal_points(held)
    yield from held


def _find_header(lines: list[str]) -> tuple[int, str]:
    """How many lines of titles come before it, and its separator.

    It is the first line with usual column names. Failing that, it is the first with several cells.
    """
    found: tuple[int, str] | None = None
    one_column: tuple[int, str] | None = None
    for index, (separator, cells) in enumerate(_sniffed(lines)):
        # One usual name after a line that could be the header is only a cell of its table.
        if len(_USUAL_COLUMNS.intersection(map(fold_name, cells))) > bool(found):
            return index, separator
        are_names = bool(cells) and all(cell.isidentifier() for cell in cells)
        if len(cells) > 1 and (are_names or not one_column) and not lines[index].startswith("# "):
            found = found or (index, separator)
        elif are_names:
            one_column = one_column or (index, ",")
        elif one_column and cells and not found:  # a row of the only column
            found = one_column
        if lines[index].count('"') % 2:  # the next lines are inside a cell
            break
    return found or one_column or (0, ",")


def _sniffed(lines: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Each line's separator and filled cells. Given them all, DuckDB is misled by the commas in prose."""
    import duckdb

    query = """SELECT Delimiter FROM sniff_csv(?, header = false, quote = '"', escape = '"', comment = '')"""
    with duckdb.connect() as database, tempfile.NamedTemporaryFile(buffering=0) as sample:
        for line in lines:
            sample.truncate(sample.seek(0))
            sample.write(line.replace('"', "")[:10_000].encode() + b"\n")
            ((separator,),) = database.execute(query, [sample.name]).fetchall()
            cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True))
            yield separator, [cell.strip() for cell in cells if cell.strip()]


def _records(lines: Iterator[str], separator: str, url: str, line: int) -> Iterator[tuple[int, list[str]]]:
    """The cells of each, with the line on which it starts."""
    csv.field_size_limit(MAX_LINE_CHARS)
    reader, first = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), line
    try:
        for cells in reader:
            # A stray quote that another one happens to close makes valid CSV of several whole rows.
            parts = [part.split(separator) for part in separator.join(cells).split("\n") if part]
            are_rows = len(parts) > 1 and len(cells) > 1 and all(len(part) == len(cells) for part in parts)
            is_stray = are_rows and (separator == "\t" or all(_NUMBER.fullmatch(part[-1]) for part in parts))
            if is_stray and enforces("a quote must not take in lines that look like rows"):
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


def _use_decimal_points(rows: list[Row]) -> None:
    """Rewrites, in place, each column whose numbers can only have decimal commas, as in 1.234,5."""
    columns = defaultdict(list)
    for row in rows:
        for name, cell in row.values.items():
            if (number := _NUMBER.fullmatch(cell)) and not number[2].isdecimal():
                fits = bool(_DECIMAL_COMMA.fullmatch(number[2])), bool(_DECIMAL_POINT.fullmatch(number[2]))
                if any(fits):
                    columns[name].append((row, number, fits))
    for name, numbers in columns.items():
        commas, points = map(all, zip(*(fits for *_, fits in numbers), strict=True))
        marked = [(row.where, number) for row, number, _ in numbers if re.search("[.,]", number[2])]
        if marked and commas == points:
            if not enforces("numbers in a semicolon file must not be ambiguous"):
                continue
            where, number = marked[0]
            raise InputError(
                f"{where}: {number[0]!r} is ambiguous. Semicolon files may have decimal commas, and the "
                f"numbers in {name!r} fit {'both ways' if commas else 'neither way throughout'}. Save "
                "the file with commas between its cells, and numbers written like 1234.5."
            )
        for row, number, _ in numbers if commas else ():
            row.values[name] = number[1] + re.sub(r"[.\s]", "", number[2]).replace(",", ".") + number[3]
