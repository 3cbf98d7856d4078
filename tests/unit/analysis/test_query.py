"""`grpo query` and the Python reader."""

import csv
import io
import json
import uuid

import pytest
from support.stored import END, HOSTILE, Writer, group, small_run

import grpo_core
from grpo_core import InputError, RunError, RunReader
from grpo_flows.cli.main import main


@pytest.mark.parametrize("place", ["disk", pytest.param("s3", marks=pytest.mark.slow)])
def test_a_reader_sees_every_table_and_follows_a_live_run(place, tmp_path, request):
    parent = tmp_path if place == "disk" else f"{request.getfixturevalue('s3')}/{uuid.uuid4().hex}"
    run = small_run(f"{parent}/it's lr=1e-6 [1]")
    reader = RunReader(run.url)
    sql = """SELECT run, step, count(*) AS n, any_value(scores) AS scores,
        (SELECT max(step) FROM eval) AS last
        FROM rollouts LEFT JOIN metrics USING (run, step) GROUP BY ALL ORDER BY step"""

    assert reader.query(sql).to_pydict() == {
        "run": ["it's lr=1e-6 [1]"] * 2,
        "step": [0, 1],
        "n": [9, 6],
        "scores": [5.0, 6.0],
        "last": [2, 2],
    }
    run.step(group("later", ("1", 0.0), ("7", 10.0)))
    late = reader.query("SELECT * FROM rollouts WHERE step = ? AND reward > 0", [2]).to_pylist()
    assert [(row["prompt"], row["response"], "lr" in row) for row in late] == [(f"later{END}", "7", False)]


def test_text_is_decoded_only_when_it_is_asked_for(tmp_path):
    run = small_run(tmp_path / "run")
    run.folder.storage.write("tokenizer/tokenizer.json", b"not a tokenizer")
    assert RunReader(run.url).query("SELECT sum(reward) AS total FROM rollouts")["total"].to_pylist() == [70]

    run.folder.storage.remove("tokenizer")
    assert RunReader(run.url).query("SELECT DISTINCT response FROM rollouts")["response"].to_pylist() == [
        None
    ]


def test_runs_of_one_name_are_told_apart_and_one_may_be_empty(tmp_path, capsys):
    first, second = small_run(tmp_path / "a" / "run"), Writer(tmp_path / "b" / "run")
    sql = "SELECT run, count(*) AS n, sum(step) AS steps FROM rollouts GROUP BY run"

    assert main(["query", first.url, second.url, "--format", "jsonl", sql]) == 0
    assert json.loads(capsys.readouterr().out) == {"run": first.url, "n": 15, "steps": 6}
    assert main(["query", second.url, "SELECT step, response FROM eval", "--format", "csv"]) == 0
    assert capsys.readouterr().out.split() == ["step,response"]


def test_model_text_stays_text_in_a_terminal_and_a_spreadsheet(tmp_path, capsys):
    responses = ["=1+1", "-5", "\x1b[2J[bold]x", HOSTILE]
    run = Writer(tmp_path / "run").step(group("q", *((text, 0.0) for text in responses)))
    printed = {}
    for kind in ("table", "csv", "jsonl"):
        assert (
            main(["query", run.url, "SELECT response FROM rollouts ORDER BY sample_idx", "--format", kind])
            == 0
        )
        printed[kind] = capsys.readouterr().out

    assert r"\x1b[2J[bold]x" in printed["table"] and "\x1b" not in printed["table"]
    assert [row["response"] for row in csv.DictReader(io.StringIO(printed["csv"]))] == [
        "'=1+1",
        *responses[1:],
    ]
    assert [json.loads(line)["response"] for line in printed["jsonl"].splitlines()] == responses


@pytest.mark.slow
def test_a_table_stops_and_says_so_while_jsonl_has_every_row(tmp_path, capsys):
    url = Writer(tmp_path / "run").url
    main(["query", url, "FROM range(5000)"])
    printed = capsys.readouterr()
    assert printed.out.split()[-1] == "199" and "first 200 rows" in printed.err
    main(["query", url, "FROM range(5000)", "--format", "jsonl"])
    assert len(capsys.readouterr().out.splitlines()) == 5000


def test_extensions_are_never_fetched(tmp_path):
    reader = RunReader(Writer(tmp_path / "run").url)
    settings = reader.query("SELECT value FROM duckdb_settings() WHERE name LIKE 'auto%_known_extensions'")
    assert settings["value"].to_pylist() == ["false", "false"]
    with pytest.raises(InputError, match="cannot install"):
        reader.query(f"INSTALL '{tmp_path}/local.duckdb_extension'; SELECT 1")


def test_a_mistake_is_the_users_and_a_damaged_step_is_named(tmp_path, capsys):
    run = small_run(tmp_path / "run")
    mistakes = {
        "SQL is missing": [run.url],
        "Unknown option: --formt": [run.url, "SELECT 1", "--formt", "csv"],
        "rewar": [run.url, "-- a comment\nSELECT rewar FROM rollouts"],
        "rewrd": [run.url, "SELECT rewrd FROM rollouts"],
        "no run.json": [str(tmp_path), "SELECT 1"],
        "no rescore has that name": [run.url, "SELECT 1", "--rescored", "other"],
    }
    for message, words in mistakes.items():
        assert main(["query", *words]) == 2
        assert message in capsys.readouterr().err
    run.folder.storage.write("rollouts/000001.parquet", b"cut short")
    with pytest.raises(RunError, match=r"000001\.parquet"):
        RunReader(run.url).query("SELECT avg(reward) FROM rollouts")


def test_all_that_the_package_lists_can_be_imported():
    assert all(getattr(grpo_core, name).__name__ == name for name in grpo_core.__all__)
    assert not hasattr(grpo_core, "Missing")
