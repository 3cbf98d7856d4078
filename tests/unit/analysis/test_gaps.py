"""Queries and reports of a run that has lost files, and places where results would not last."""

import pytest
from support.stored import Writer, group

from grpo_core import InputError, RunConfig
from grpo_core.run.preflight import check_outputs_last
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
