"""A file as people really save it reads like a clean one, or the error names the line."""

import csv
import gzip
import io
import json
import os
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_core.common.errors import InputError
from grpo_core.data import readers
from grpo_core.data.readers import read_rows

ROWS = [{"question": 'Café, "large";\nhow much?', "answer": "4"}, {"question": "1+1?", "answer": "2"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, ROWS[0], delimiter=separator, lineterminator="\n")
    writer.writeheader()
    writer.writerows(ROWS)
    return text.getvalue()


def parquet():
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(ROWS), sink, row_group_size=1)
    return sink.getvalue()


def save(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return str(folder / name)


def values(url):
    return [row.values for row in read_rows(url)]


SAME_ROWS = {
    "plain.jsonl": JSONL,
    "bom-crlf.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n"),
    "blank-lines.jsonl": "\n" + JSONL.replace("\n", "\n  \n"),
    "no-last-newline.jsonl": JSONL.strip(),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "array.json": json.dumps(ROWS, indent=2),
    "really-an-array.jsonl": json.dumps(ROWS),
    "really-lines.json": JSONL,
    "no-extension": JSONL,
    "packed.jsonl.gz": gzip.compress(JSONL.encode(), mtime=0),
    "glob[1]*.jsonl": JSONL,
    "plain.csv": table(),
    "bom-crlf.csv": "\ufeff" + table().replace("\n", "\r\n"),
    "old-mac.csv": table().replace("\n", "\r"),
    "semicolons.csv": table(";"),
    "excel-hint.csv": "sep=;\n" + table(";"),
    "tabs.tsv": table("\t"),
    "excel-unicode.txt": table("\t").encode("utf-16"),
    "title.csv": "Exported sums,\n,\n" + table(),
    "one-word-title.csv": "Sums\nfor year 4\n" + table(),
    "title-with-commas.csv": "Sums, week 2\n\nDraft, not checked, 2026\n" + table(),
    "title-with-another-separator.csv": "Sums, week 2\n" + table(";"),
    "jq.json": "".join(json.dumps(row, indent=2) + "\n" for row in ROWS),
    "trailing-commas.jsonl": JSONL.replace("}\n", "},\n"),
    "blank-rows.csv": "\n" + table() + ",\n\n",
    "trailing-separator.csv": table().replace("answer\n", "answer,\n").replace("2\n", "2,\n"),
    "plain.parquet": parquet(),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_every_variant_gives_the_same_rows(tmp_path, name):
    assert values(save(tmp_path, name, SAME_ROWS[name])) == ROWS


@pytest.mark.parametrize(
    ("name", "places"),
    [
        ("blank-lines.jsonl", ["line 2", "line 4"]),
        ("array.json", ["row 1", "row 2"]),
        ("title.csv", ["line 4", "line 6"]),
        ("plain.parquet", ["row 1", "row 2"]),
    ],
)
def test_rows_know_where_an_editor_shows_them(tmp_path, name, places):
    path = save(tmp_path, name, SAME_ROWS[name])
    assert [row.where for row in read_rows(path)] == [f"{path}, {place}" for place in places]


def test_columns_are_found_however_they_are_spelt(tmp_path):
    (row,) = read_rows(save(tmp_path, "a.csv", " Ground Truth ;PROMPT\n4;2+2\n"))
    assert (row.get("ground_truth"), row.get("prompt"), row.get("dataset")) == ("4", "2+2", None)


def test_a_cell_that_reads_like_a_column_name_is_not_taken_for_the_header(tmp_path):
    path = save(tmp_path, "a.csv", "text,label\nIs it so?,question\n")
    assert values(path) == [{"text": "Is it so?", "label": "question"}]


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (["0,125", "3,142", "12.000"], ["0.125", "3.142", "12000"]),
        (["-1.234,50 €", "1\xa0200,5", "1,2E+03", "7"], ["-1234.50 €", "1200.5", "1.2E+03", "7"]),
        (["12 000", "7"], ["12000", "7"]),
        (["0.5", "3.142", "1,200"], ["0.5", "3.142", "1,200"]),
        (["01.02.2026", "1, 2", "x = 0,5"], ["01.02.2026", "1, 2", "x = 0,5"]),
    ],
)
def test_a_semicolon_file_has_decimal_commas_where_its_column_shows_it(tmp_path, written, read):
    path = save(tmp_path, "a.csv", "id;answer\n" + "".join(f"1.1;{cell}\n" for cell in written))
    assert values(path) == [{"id": "1.1", "answer": cell} for cell in read]


def test_a_header_inside_a_cell_is_only_text(tmp_path):
    path = save(tmp_path, "a.csv", 'in,out\n"Count the rows:\nquestion,answer\nwhy,so",one\n')
    assert values(path) == [{"in": "Count the rows:\nquestion,answer\nwhy,so", "out": "one"}]


def test_one_column_may_hold_any_other_separator(tmp_path):
    path = save(tmp_path, "a.csv", 'text\nFind |x|; be brief\n"Add 1, 2"\n')
    assert values(path) == [{"text": "Find |x|; be brief"}, {"text": "Add 1, 2"}]


PROSE = st.lists(
    st.sampled_from(["a", "x, y", "f(a,b)", "p; q", "|x|", "it's", '"q"', "#", "a\nb"]), min_size=1
)


@pytest.mark.slow
@settings(max_examples=25, deadline=None, database=None, derandomize=True)
@given(
    cells=st.lists(PROSE.map(" ".join), min_size=1, max_size=4),
    separator=st.sampled_from(",;\t|"),
    title=st.sampled_from(["", "Sheet1\n", "# By hand, 2026\n", "Maths questions\n\n", "Sums{0}\n{0}\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_a_table_reads_as_it_was_written(cells, separator, title, quoting):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows(
        [["in", "out"], *([c, 1] for c in cells)]
    )
    fsspec.filesystem("memory").pipe("/table.csv", (title.format(separator) + text.getvalue()).encode())
    assert values("memory://table.csv") == [{"in": cell, "out": "1"} for cell in cells]


STRAY_QUOTES = 'question,answer\n"Ten apples. How many?,10\n1+1?,2\nA foot in ",12\nq4,4\n'
BROKEN = {
    "unclosed.jsonl": ('{"a": 1}\n{"a": 2\n{"a": 3}\n', "line 2: this is not valid JSON"),
    "python.jsonl": ("{'a': 1}\n", "line 1: .*double quotes"),
    "scalar.jsonl": ('{"a": 1}\n"text"\n', "line 2: a row must be a JSON object"),
    "cut.json": ('[{"a": 1},\n', "line 2: this is not valid JSON"),
    "very-deep.jsonl": ('{"a":' + "[" * 100_000, "nested too deep"),
    "latin1.jsonl": ('{"a": 1}\n{"a": "é"}\n'.encode("latin-1"), "is not UTF-8"),
    "latin1.csv": ("prompt\nok\ncafé\n".encode("cp1252"), "is not UTF-8 text, near .*caf"),
    "unquoted.csv": ("prompt,answer\nAdd 1, 2,3\n", "line 2: this row has 3 cell.*double quotes"),
    "short.csv": ("prompt,answer\nAdd 1\n", "line 2: this row has 1 cell"),
    "open-quote.csv": ('prompt,answer\n"Add,1\nMore,2\n', "line 2: .*must end with one"),
    "quotes.tsv": ('question\tanswer\n"Twelve" minus 2?\t10\nq2\t1\n', "line 2: .*double quote"),
    "stray-quotes.tsv": (STRAY_QUOTES.replace(",", "\t"), "line 2: a quote .* takes in 3 lines"),
    "stray-quotes.csv": (STRAY_QUOTES, "line 2: a quote .* takes in 3 lines"),
    "wide-title.csv": ("Sums, 2026\nid,in,out\n1,a,2\n", "line 2: .*'Sums'.*delete any title"),
    "pandas.json": ('{"question":{"0":"a","1":"b"},"answer":{"0":2,"1":4}}', 'one JSON object.*"records"'),
    "wrapped.json": (json.dumps({"data": ROWS}), "one JSON object, with the keys .'data'"),
    "wrapped-indented.json": (json.dumps({"v": 1, "data": ROWS}, indent=1), "not a list of rows"),
    "thousands.csv": ("prompt;answer\na;7\nb;3,142\nc;12.000\n", "line 3: '3,142' is ambiguous"),
    "mixed.csv": ("prompt;answer\na;0,5\nb;0.5\n", "line 2: '0,5' is ambiguous"),
    "twice.csv": ("prompt,prompt\na,b\n", "two columns are named 'prompt'"),
    "book.xlsx": (b"PK\x03\x04rest", "Save the table as CSV"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "text.parquet": (JSONL, "not a Parquet file"),
    "cut.parquet": (parquet()[:-20], "cannot be read"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode(), mtime=0)[:-12], "cannot be read"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_with_its_name_and_the_cause(tmp_path, name):
    content, message = BROKEN[name]
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        values(save(tmp_path, name, content))


@pytest.mark.parametrize("content", [JSONL.encode(), parquet()], ids=["jsonl", "parquet"])
def test_a_pipe_is_read(content):
    reading, writing = os.pipe()
    with open(writing, "wb") as pipe:
        pipe.write(content)
    with open(reading, "rb"):
        assert values(f"/dev/fd/{reading}") == ROWS


def test_a_missing_file_or_unknown_protocol_is_an_input_error(tmp_path):
    with pytest.raises(InputError, match=r"absent\.csv: no such file"):
        values(str(tmp_path / "absent.csv"))
    with pytest.raises(InputError, match="is a folder"):
        values(str(tmp_path))
    with pytest.raises(InputError, match="Protocol not known"):
        values("nonsense://bucket/a.csv")


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"a": 1}\n{"a": "'), ("a.csv", "prompt\n")])
def test_an_endless_row_is_refused_at_the_limit(tmp_path, monkeypatch, name, start):
    monkeypatch.setattr(readers, "MAX_LINE_CHARS", 1000)
    with pytest.raises(InputError, match="line 2: it is over the limit of 1,000"):
        values(save(tmp_path, name, start + "x" * 100_000))


@pytest.mark.parametrize("name", ["plain.jsonl", "packed.jsonl.gz", "semicolons.csv", "plain.parquet"])
def test_files_are_read_from_urls_even_where_the_server_has_no_ranges(tmp_path, name):
    fsspec.filesystem("memory").put_file(save(tmp_path, name, SAME_ROWS[name]), f"/data/{name}")
    assert values(f"memory://data/{name}") == ROWS
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            for query in ("", "?download=true"):
                assert values(f"http://127.0.0.1:{server.server_port}/{name}{query}") == ROWS
            with pytest.raises(InputError, match="no such file"):
                values(f"http://127.0.0.1:{server.server_port}/absent-{name}")
        finally:
            server.shutdown()


def test_reading_imports_no_heavy_library(tmp_path):
    program = (
        "import sys; from grpo_core.data.readers import read_rows; list(read_rows(sys.argv[1]));"
        "print(sorted({'torch', 'transformers', 'datasets'} & set(sys.modules)))"
    )
    path = save(tmp_path, "a.parquet", parquet())
    assert subprocess.check_output([sys.executable, "-c", program, path], text=True).strip() == "[]"
