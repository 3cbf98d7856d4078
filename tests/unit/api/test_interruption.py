"""Ctrl-C or SIGTERM may land anywhere, also in Prefect's own code."""

import shutil
from types import SimpleNamespace

import pytest
from prefect import task_engine
from prefect.exceptions import Pause, TerminationSignal
from prefect.settings import PREFECT_API_URL, PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED, temporary_settings
from support.pages import report_data
from support.paths import ROOT
from support.running import free_port

from grpo_core.store.folder import RunFolder
from grpo_core.store.lease import hold_lease
from grpo_tasks.report import ending_with_report
from grpo_tasks.support.decorator import run_task


@pytest.mark.parametrize("interruption", [KeyboardInterrupt(), TerminationSignal(15)])
def test_an_interruption_as_a_task_begins_stays_one(interruption, monkeypatch):
    def interrupted(**_):
        raise interruption

    monkeypatch.setattr(task_engine, "_create_task_run_locally", interrupted)
    url = f"http://127.0.0.1:{free_port()}/api"  # which nothing gets as far as calling
    settings = {PREFECT_API_URL: url, PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED: False}
    with temporary_settings(settings), pytest.raises(type(interruption)):
        run_task("idle", "")(lambda: None)()


@pytest.mark.slow
@pytest.mark.parametrize("interruption", [TerminationSignal(15), Pause()])
def test_a_run_that_is_interrupted_writes_its_report_without_prefect(interruption, tmp_path):
    folder = RunFolder(str(shutil.copytree(ROOT / "tests/format_2/run", tmp_path / "run")))
    setup = SimpleNamespace(folder=folder, objective=SimpleNamespace(trains=True))
    with pytest.raises(type(interruption)), ending_with_report(setup), hold_lease(folder.url, 60, 0):
        raise interruption
    assert report_data(tmp_path / "run/report.html")[0]["status"]["step"] == 3
