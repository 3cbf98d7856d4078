"""Alerts, through each kind of notification block, to a local webhook."""

import httpx
import pytest
from prefect.blocks.abstract import NotificationBlock
from prefect.blocks.notifications import MattermostWebhook
from support.scripted_service import Reply, serving

from grpo_core.common.errors import RunStopped
from grpo_core.config import RunConfig
from grpo_core.tracking.warnings import RunWarning
from grpo_tasks.support import alerts


class OwnWebhook(NotificationBlock):
    url: str

    async def notify(self, body, subject=None):
        async with httpx.AsyncClient() as client:
            (await client.post(self.url, json={"text": f"{subject}: {body}"})).raise_for_status()


BLOCKS = {
    "async": lambda service: OwnWebhook(url=service.url),
    "apprise": lambda service: MattermostWebhook(hostname="127.0.0.1", port=service.server_port, token="a"),
}


@pytest.mark.slow
@pytest.mark.parametrize("status", [200, 500])
@pytest.mark.parametrize("kind", BLOCKS)
def test_a_failure_is_sent_or_else_warned_of(kind, status, monkeypatch, caplog):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    config = RunConfig().with_settings({"alert_block": "some/block", "run_name": "maths"})
    with serving() as service:
        service.script(Reply({}, status))
        monkeypatch.setattr(alerts, "_load", lambda slug: BLOCKS[kind](service))
        with pytest.raises(MemoryError), alerts.Alerts(config).of_the_outcome():
            raise MemoryError
    (request,) = service.requests
    assert "maths has failed" in request.body["text"] and "MemoryError" in request.body["text"]
    assert ("could not be sent" in caplog.text) == (status == 500)


@pytest.mark.slow
def test_a_warning_is_sent_and_a_stop_that_was_asked_for_is_not(monkeypatch, caplog):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with serving() as service:
        service.script(Reply({}, 200))
        monkeypatch.setattr(alerts, "_load", lambda slug: OwnWebhook(url=service.url))
        told = alerts.Alerts(RunConfig().with_settings({"alert_block": "some/block", "run_name": "maths"}))
        with pytest.raises(RunStopped), told.of_the_outcome():
            told.warn(RunWarning("Every group ties", "Since step 3.", "batch/tied_share", 3))
            raise RunStopped("Enough.")
    (request,) = service.requests
    assert request.body["text"] == "maths has a warning: Every group ties. Since step 3."
    assert "Every group ties" in caplog.text
