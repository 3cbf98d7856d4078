"""Ctrl-C or SIGTERM may land anywhere, also in Prefect's own code."""

import pytest
from prefect import task_engine
from prefect.exceptions import TerminationSignal
from prefect.settings import PREFECT_API_URL, PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED, temporary_settings
from support.running import free_port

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
