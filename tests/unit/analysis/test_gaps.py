"""Queries and reports of a run that has lost files, and places where results would not last."""

import json

import pytest
from support.stored import Writer, group

from grpo_core import InputError, RunConfig
from grpo_core.run.preflight import check_outputs_last
from grpo_core.store.folder import RunFolder
from grpo_core.store.metrics import MetricsTable
from grpo_flows.cli.main import main


@pytest.fixture
def run(tmp_path):
    writer, one = Writer(tmp_path / "run"), group("sum", ("1", 0.0), ("7", 10.0))
    writer.evaluation(one).step(one, metrics={"time/total": 1, "eval/stop_rate": 1})
    writer.step(one, metrics={"time/total": 1}).step(one, metrics={"time/total": 1})
    return tmp_path / "run"


def said(capsys, *words):
    assert main(list(map(str, words))) == 0
    return capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rollouts/000000", "rollouts/000001", "rollouts/000002", "eval/000000"])
def test_a_missing_file_is_named_wherever_it_would_have_counted(run, capsys, name):
    sql = f"SELECT count(*) FROM {name.partition('/')[0]}"
    assert said(capsys, "query", run, sql) + said(capsys, "report", run) == ""

    (run / f"{name}.parquet").unlink()

    warning = f"{name}.parquet is missing"
    assert warning in said(capsys, "query", run, sql)
    assert warning in said(capsys, "report", run)
    assert warning in (run / "report.html").read_text()
    assert said(capsys, "query", run, "SELECT count(*) FROM metrics") == ""
    assert main(["status", str(run)]) == main(["ls", str(run)]) == 0
    assert warning in (shown := capsys.readouterr().out) and "Files are missing" in shown


@pytest.mark.parametrize("sign", ["a later file", "the model", "many steps"])
def test_a_missing_metrics_file_is_named(run, capsys, sign):
    folder = RunFolder(str(run))
    if sign == "a later file":
        MetricsTable(folder.storage).record(100, {"time/total": 1})
    elif sign == "the model":
        folder.update_record(model_steps=3)
    else:
        (run / "rollouts/000020.parquet").touch()
    (run / "metrics/000000.parquet").unlink()

    warning = "metrics/000000.parquet is missing"
    assert warning in said(capsys, "query", run, "SELECT count(*) FROM metrics")
    assert main(["ls", str(run), "--json"]) == 0
    assert warning in json.loads(capsys.readouterr().out)[0]["gaps"][-1]


@pytest.mark.parametrize("output", ["memory://", "memory://out", "simplecache::memory://out", "file://"])
def test_an_output_that_would_be_lost_is_refused(run, output, monkeypatch):
    (empty := run.with_name("empty")).mkdir()
    monkeypatch.chdir(empty)
    for words in (["report"], ["export", "--format", "sft"], ["export", "--format", "traces"]):
        assert main([words[0], str(run), *words[1:], "--output", output]) == 2
    assert not list(empty.iterdir())


def test_a_report_replaces_only_a_report(run, capsys):
    page = run.with_name("page.html")
    assert said(capsys, "report", run, "--output", page) + said(capsys, "report", run, "--output", page) == ""

    page.write_text("<title>My notes on grpo-flow</title>")
    assert main(["report", str(run), "--output", str(page)]) == 2
    assert "is not a report" in capsys.readouterr().err and "My notes" in page.read_text()


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-20], lambda data: data[:4] + bytes(60) + data[64:]]
)
def test_damaged_metrics_are_named_and_the_rest_is_reported(run, capsys, damage):
    file = run / "metrics/000000.parquet"
    file.write_bytes(damage(file.read_bytes()))

    warning = "metrics/000000.parquet is damaged"
    assert said(capsys, "report", run).count(warning) == 1
    assert warning in (page := (run / "report.html").read_text()) and '"steps":3' in page
    assert warning in said(capsys, "query", run, "SELECT count(*) FROM metrics")


@pytest.mark.parametrize("setting", ["output_dir", "rollouts_save_path"])
def test_a_place_that_would_be_gone_after_the_run_is_refused(setting):
    def is_refused(url, under_worker):
        try:
            check_outputs_last(RunConfig().with_settings({"output_dir": "/runs", setting: url}), under_worker)
        except InputError as error:
            return setting in str(error)
        return False

    for url in ("out", "./out", "file://out", "file:out", "local://out", "simplecache::file://out"):
        assert is_refused(url, True) and not is_refused(url, False)
    assert is_refused("memory://out", True) and is_refused("memory://out", False)
    assert not any(is_refused(url, True) for url in ("/out", "~/out", "file:///out", "s3://bucket/out"))


def test_a_dry_run_refuses_such_a_place_as_a_start_does(capsys):
    assert main(["train", "quickstart", "--output_dir", "memory://out", "--dry_run"]) == 2
    assert "is in the memory of one process" in capsys.readouterr().err
