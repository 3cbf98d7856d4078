"""Streams the rows of a JSONL, JSON, CSV, TSV or Parquet file, as people really save them."""

import csv
import io
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, Any, TextIO

from grpo_core.data.files import as_text, open_bytes, require_unicode
from grpo_core.data.names import fold_name
from grpo_core.errors import InputError

MAX_ROW_CHARS = 2**26
MAX_NESTING = 64
_CHUNK_CHARS = 2**18
_BETWEEN_JSON_ROWS = re.compile(r"[\s,\ufeff\x1a\x1e]*")
_SEPARATORS = ",;\t|"
_MAX_TITLE_LINES = 20
_USUAL_COLUMNS = {"messages", "prompt", "question", "problem", "answer", "dataset", "groundtruth", "response"}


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


def read_rows(path_or_url: str) -> Iterator[Row]:
    """Every row that is not blank. The content decides the format, so a wrong extension does no harm."""
    with open_bytes(path_or_url) as stream:
        head = stream.peek(4096)[:4096]
        if head.startswith(b"PAR1"):
            yield from _parquet_rows(stream, path_or_url)
        elif head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise InputError(f"{path_or_url} is a workbook or an archive. Save the table as CSV (UTF-8).")
        elif head.startswith(b"version https://git-lfs"):
            raise InputError(f"{path_or_url} is a Git LFS pointer, not the data. Run `git lfs pull`.")
        elif head and path_or_url.lower().endswith(".parquet"):
            raise InputError(f"{path_or_url} is not a Parquet file: it does not start with PAR1.")
        elif _is_json(head, path_or_url):
            yield from _json_rows(as_text(stream), path_or_url)
        else:
            yield from _table_rows(as_text(stream), path_or_url)


def _is_json(head: bytes, url: str) -> bool:
    # The bytes skipped are white space, byte-order marks and the padding of UTF-16.
    start = head.translate(None, b" \t\r\n\x00\xef\xbb\xbf\xfe\xff")
    return start.startswith((b"{", b"[{", b"[]")) or url.lower().endswith((".json", ".jsonl", ".ndjson"))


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


def _json_rows(text: TextIO, url: str) -> Iterator[Row]:
    """Objects one after another, in any layout, or inside one array: JSONL and JSON alike."""
    decoder = json.JSONDecoder()
    buffer, start, line, in_array, at_end = "", 0, 1, False, False
    while True:
        gap_end = _BETWEEN_JSON_ROWS.match(buffer, start).end()  # type: ignore[union-attr]
        line += buffer.count("\n", start, gap_end)
        start = gap_end
        if buffer.startswith("]" if in_array else "[", start):
            start, in_array = start + 1, not in_array
            continue
        if start == len(buffer) and at_end:
            break
        try:
            values, end = decoder.raw_decode(buffer, start)
        except json.JSONDecodeError as error:
            # No token spans lines, so an error with a line end after it is not due to the buffer's edge.
            if at_end or buffer.find("\n", error.pos) >= 0:
                require_unicode(buffer[start : error.pos + 1], url, line)
                raise InputError(f"{url}, line {line}: {_describe(error, start, line)}") from None
            if len(buffer) - start > MAX_ROW_CHARS:
                raise _too_long(url, line) from None
            more = text.read(min(max(_CHUNK_CHARS, len(buffer) - start), MAX_ROW_CHARS // 8))
            buffer, start, at_end = buffer[start:] + more, 0, not more
            continue
        except RecursionError:
            raise _too_deep(url, line) from None
        except ValueError as error:
            raise InputError(f"{url}, line {line}: {error}") from None
        written = buffer[start:end]
        require_unicode(written, url, line)
        if not isinstance(values, dict):
            raise InputError(f"{url}, line {line}: a row must be a JSON object, not {written[:40]}")
        if written.count("{") + written.count("[") > MAX_NESTING and _nests_too_deep(values):
            raise _too_deep(url, line)
        if values:
            yield Row(values, url, f"line {line}")
        start, line = end, line + written.count("\n")
    if in_array:
        raise InputError(f"{url}, line {line}: the file ends before its array does. Was it cut short?")


def _describe(error: json.JSONDecodeError, start: int, first_line: int) -> str:
    line = first_line + error.doc.count("\n", start, error.pos)
    near = error.doc[max(start, error.pos - 20) : error.pos + 20]
    on_line = "" if line == first_line else f" on line {line},"
    return f"this row is not valid JSON. {error.msg.removesuffix(' at')}{on_line} near {near!r}"


def _nests_too_deep(values: dict[str, Any]) -> bool:
    level: list[Any] = [values]
    for _ in range(MAX_NESTING):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if isinstance(child, dict | list)]
    return bool(level)


def _table_rows(text: TextIO, url: str) -> Iterator[Row]:
    lines = _checked_lines(text, url)
    head = list(itertools.islice(lines, _MAX_TITLE_LINES))
    skipped, separator = _find_header(head)
    csv.field_size_limit(MAX_ROW_CHARS)
    body = itertools.chain(head[skipped:], lines)
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    header: list[str] = []
    while True:
        line = skipped + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise InputError(
                f"{url}, line {line}: {error}. A quoted cell must be closed, and quotes inside it doubled."
            ) from None
        if cells is None:
            return
        names = [cell.strip().lstrip("\ufeff") for cell in cells]
        # A second header is where two files were joined.
        if not any(names) or names == header:
            continue
        if not header:
            header = _distinct(names, f"{url}, line {line}")
        elif any(names[len(header) :]) or any(header[len(cells) :]):
            raise InputError(
                f"{url}, line {line}: this row has {len(cells)} cell(s) but the header has {len(header)}. "
                f"A cell that holds {separator!r} or a line break needs double quotes around it."
            )
        else:
            yield Row(
                {name: cell for name, cell in zip(header, cells, strict=False) if name}, url, f"line {line}"
            )


def _checked_lines(text: TextIO, url: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARS + 1), ""), start=1):
        if len(line) > MAX_ROW_CHARS:
            raise _too_long(url, number)
        require_unicode(line, url, number)
        yield line.removesuffix("\x1a")  # The end-of-file mark of DOS tools.


def _find_header(lines: list[str]) -> tuple[int, str]:
    """How many lines come before the header, and the separator.

    A title is skipped only when a line with a usual column name follows, so one column is still a table.
    """
    first = None
    for index, line in enumerate(lines):
        if hint := re.fullmatch(r'"?sep=(.)"?\n', line, re.IGNORECASE):
            return index + 1, hint[1]
        separator = max(_SEPARATORS, key=lambda candidate: len(_filled_cells(line, candidate)))
        names = _filled_cells(line, separator)
        if _USUAL_COLUMNS.intersection(map(fold_name, names)):
            return index, separator
        if names and not line.startswith("#") and line.strip(_SEPARATORS + " \n"):
            first = first or (index, separator)
            if len(names) > 1:
                break
    return first or (0, ",")


def _filled_cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader(io.StringIO(line[:10_000]), delimiter=separator, skipinitialspace=True), [])
    return [cell for cell in cells if cell.strip()]


def _distinct(names: Iterable[str], where: str) -> list[str]:
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise InputError(f"{where}: two columns are named {name!r}.")
        seen.add(name)
    return list(names)


def _too_long(url: str, line: int) -> InputError:
    return InputError(f"{url}, line {line}: this row is over the limit of {MAX_ROW_CHARS:,} characters.")


def _too_deep(url: str, line: int) -> InputError:
    return InputError(f"{url}, line {line}: this row nests deeper than the limit of {MAX_NESTING} levels.")
