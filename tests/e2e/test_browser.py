"""Starting, watching, retrying and cancelling runs in Prefect's UI, under `grpo serve`."""

import json
import logging
import re
import sqlite3
import threading
import time
from contextlib import closing
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

import httpx
import pytest
import yaml
from prefect.blocks.notifications import CustomWebhookNotificationBlock
from prefect.client.orchestration import get_client
from support.paths import ROOT
from support.running import HOLDING_REWARD, answers, free_port, read_from_prefect, wait_until, write_recipe

from grpo_core.store.folder import RunFolder
from grpo_flows.cli.main import main
from grpo_flows.server.app import is_worth_logging
from grpo_tasks.support.flow_run import _arm_crash_alarms

pytestmark = pytest.mark.slow


@pytest.fixture
def alerts(prefect_server):
    """The subjects that reach the block custom-webhook/test."""
    subjects = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            subjects.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["subject"])
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        block = CustomWebhookNotificationBlock(
            name="test", url=f"http://127.0.0.1:{server.server_port}", json_data={"subject": "{{subject}}"}
        )
        with prefect_server.connected():
            block.save("test", overwrite=True, _sync=True)  # Playwright keeps an event loop running
        yield subjects
        server.shutdown()


def post(server, path, **body):
    return httpx.post(f"{server.url}/{path}", json=body, timeout=60).raise_for_status().json()


def new_flow_run(server, name, **fields):
    flow = post(server, "flows/", name=name)["id"]
    return post(server, "flow_runs/", flow_id=flow, name=name, **fields)["id"]


def is_second_ui(page):
    """Prefect 3.10 serves no other."""
    return "/v2/" in page.url


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_a_run_is_started_killed_retried_cancelled_and_finished_by_a_new_server(
    prefect_server, browser, alerts, tmp_path, model_folder
):
    api, site = prefect_server.url, prefect_server.site
    (tmp_path / "held.py").write_text(HOLDING_REWARD.format(folder=str(tmp_path), after=2))
    settings = {"total_episodes": 5 * 32, "async_steps": 0, "reward_functions": ["held.py"]}
    settings |= {"reward_function_timeout": 500, "alert_block": "custom-webhook/test", "run_name": "watched"}
    recipe = write_recipe(
        tmp_path, model_folder("llama", head_scale=0.3), stall_alert_minutes=0.1, **settings
    )
    deployment = httpx.get(f"{api}/deployments/name/grpo-train/train").json()["id"]
    chosen = {"parameters": {"recipe": recipe, "overrides": {}}}
    httpx.patch(f"{api}/deployments/{deployment}", json=chosen, timeout=60).raise_for_status()
    folder, waiting = RunFolder(str(tmp_path / "watched")), tmp_path / "waiting"
    page = browser.new_page(viewport={"width": 1400, "height": 1000})
    page.set_default_timeout(120_000)

    earlier = {run["id"] for run in read_from_prefect(api, "flow_runs")}  # of other tests

    def flow_runs():
        return [run for run in read_from_prefect(api, "flow_runs") if run["id"] not in earlier]

    def reaches(state):
        wait_until(lambda: [run["state_type"] for run in flow_runs()] == [state], 200)

    def press(button):
        page.goto(url)
        page.get_by_role("tablist").first.wait_for()
        if is_second_ui(page):
            page.get_by_role("button", name="Open menu").first.click()
        page.get_by_role("menuitem" if is_second_ui(page) else "button", name=button).first.click()
        dialog = page.get_by_role("dialog").or_(page.get_by_role("alertdialog"))
        dialog.get_by_role("button", name=re.compile(f"{button}|Confirm")).last.click()
        dialog.wait_for(state="hidden")

    page.goto(f"{site}/deployments/deployment/{deployment}")
    page.locator("input[type=password]").fill(prefect_server.password)
    page.get_by_role("button", name="Login").click()
    page.get_by_role("button", name="Run", exact=True).click()
    page.get_by_text("Quick run").click()
    wait_until(flow_runs, 60)
    url = f"{site}/runs/flow-run/{flow_runs()[0]['id']}"
    page.goto("about:blank")  # an open page polls, and would take a core from the run
    wait_until(lambda: "watched has stalled" in alerts and waiting.exists())
    wait_until(
        lambda: read_from_prefect(
            api,
            "artifacts",
            artifacts={"key": {"any_": ["samples"]}},
            flow_runs={"id": {"any_": [flow_runs()[0]["id"]]}},
        ),
        60,
    )
    page.goto(url)
    page.get_by_role("tablist").get_by_text("Task Runs").click()
    page.get_by_role("link", name="train 2").first.wait_for()
    page.get_by_role("tablist").get_by_text("Artifacts").click()
    for key in ("progress", "reward", "metrics", "samples", "warnings", "files"):
        name = re.compile(f"{key} .*Created") if is_second_ui(page) else f"{key} Created"
        page.get_by_role("link", name=name).wait_for()
    page.screenshot(path=tmp_path / "artifacts.png")
    page.goto("about:blank")

    (driver,) = prefect_server.find("prefect.engine")
    driver.kill()
    reaches("CRASHED")
    wait_until(lambda: "watched has crashed" in alerts, 120)
    waiting.unlink()
    press("Retry")
    reaches("RUNNING")
    page.goto("about:blank")
    wait_until(waiting.exists)

    (driver,) = prefect_server.find("prefect.engine")
    (server,) = prefect_server.find("server.app")
    server.kill()
    wait_until(
        lambda: prefect_server.find("server.app") not in ([], [server]) and answers(f"{site}/api/health")
    )
    reaches("RUNNING")
    assert prefect_server.find("prefect.engine") == [driver]

    press("Cancel")
    reaches("CANCELLED")
    wait_until(lambda: not prefect_server.find("ray"), 30)
    logs = read_from_prefect(api, "logs", logs={"flow_run_id": {"any_": [flow_runs()[0]["id"]]}})
    assert not [log["message"] for log in logs if "Crash detected" in log["message"]]
    assert folder.checkpoints.versions() == [3]

    waiting.unlink()
    press("Retry")
    reaches("RUNNING")
    page.goto("about:blank")
    wait_until(waiting.exists)
    assert alerts.count("watched has crashed") == 1
    prefect_server.process.terminate()
    assert prefect_server.finish().processes() == []
    prefect_server.start()
    assert [run["state_type"] for run in flow_runs()] == ["CRASHED"]

    (tmp_path / "go").touch()
    press("Retry")
    reaches("RUNNING")
    page.goto("about:blank")
    reaches("COMPLETED")
    assert (flow_runs()[0]["run_count"], folder.rollouts.steps()) == (4, list(range(5)))
    assert alerts[-1] == "watched has finished"
    page.goto(url)
    page.get_by_text("Step 0 (1/5)").first.wait_for()
    page.close()


@pytest.mark.long
def test_the_form_of_the_settings_opens_one_section_at_a_time(prefect_server, browser, tmp_path):
    deployment = httpx.get(f"{prefect_server.url}/deployments/name/grpo-sft/sft", timeout=60).json()["id"]
    page = browser.new_page(viewport={"width": 1400, "height": 1000})
    page.set_default_timeout(120_000)
    page.goto(f"{prefect_server.site}/deployments/deployment/{deployment}")
    page.locator("input[type=password]").fill(prefect_server.password)
    page.get_by_role("button", name="Login").click()
    page.get_by_role("button", name="Run", exact=True).click()
    page.get_by_text("Custom run").click()

    role = "tab" if is_second_ui(page) else "button"
    page.locator("form").get_by_role(role, name="Settings", exact=True).click()
    page.get_by_role(role, name="TrackingConfig").wait_for()
    assert page.get_by_role("button", name="Submit").bounding_box()["y"] < 4000
    page.screenshot(path=tmp_path / "form.png")
    page.get_by_role(role, name="ModelConfig").click()
    page.get_by_text(re.compile("model.name.or.path", re.IGNORECASE)).first.wait_for()
    page.close()


def test_a_crash_that_the_server_handles_twice_is_one_alert(prefect_server, alerts):
    api = prefect_server.url
    run = new_flow_run(prefect_server, "twice")
    with prefect_server.connected(), get_client(sync_client=True) as client:
        _arm_crash_alarms(client, run, "custom-webhook/test")
    crash = {"event": "prefect.flow-run.Crashed", "occurred": datetime.now(UTC).isoformat()}
    crash |= {"resource": {"prefect.resource.id": f"prefect.flow-run.{run}"}}

    def crash_is_heard():
        httpx.post(f"{api}/events", json=[crash | {"id": str(uuid4())}], timeout=60).raise_for_status()
        time.sleep(2)
        return alerts

    wait_until(crash_is_heard, 60)
    crash_is_heard()
    assert crash_is_heard() == ["twice has crashed"]


@pytest.mark.parametrize(
    ("before", "end", "message", "is_late"),
    [
        ("SCHEDULED", "CRASHED", "Flow run infrastructure exited with non-zero status code -9.", True),
        ("RUNNING", "CRASHED", "Flow run infrastructure exited with non-zero status code -9.", False),
        ("SCHEDULED", "CANCELLED", "Flow run was cancelled successfully.", True),
        ("RUNNING", "CANCELLED", "Flow run was cancelled successfully.", True),
        ("CANCELLING", "CANCELLED", "Flow run was cancelled successfully.", False),
        ("SCHEDULED", "CANCELLED", None, False),
    ],
)
def test_a_workers_late_report_does_not_undo_a_retry(before, end, message, is_late, prefect_server):
    run = new_flow_run(prefect_server, "late", state={"type": "RUNNING"})
    path = f"flow_runs/{run}/set_state"
    post(prefect_server, path, state={"type": before}, force=True)

    post(prefect_server, path, state={"type": end, "message": message}, force=end == "CANCELLED")

    state = httpx.get(f"{prefect_server.url}/flow_runs/{run}", timeout=60).json()["state_type"]
    assert state == (before if is_late else end)


def test_an_automation_counts_an_event_that_comes_while_another_writes(prefect_server):
    """As the crash alarm must count a run's last change of state."""
    resource = {"prefect.resource.id": f"test.{uuid4()}"}
    trigger = {"type": "event", "posture": "Reactive", "match": resource, "threshold": 9, "within": 600}
    trigger |= {"after": ["began"], "expect": ["ended"]}
    automation = {"name": "counting", "trigger": trigger, "actions": [{"type": "do-nothing"}]}
    made = post(prefect_server, "automations/", **automation)

    def emit(name):
        event = {"event": name, "resource": resource, "id": str(uuid4())}
        event["occurred"] = datetime.now(UTC).isoformat()
        httpx.post(f"{prefect_server.url}/events", json=[event], timeout=60).raise_for_status()
        time.sleep(1)

    with closing(sqlite3.connect(prefect_server.home / "prefect.db", timeout=60)) as database:

        def counts():
            query = "SELECT count FROM automation_bucket WHERE automation_id = ?"
            return database.execute(query, [made["id"]]).fetchall()

        wait_until(lambda: emit("began") or counts(), 60)
        database.execute("BEGIN IMMEDIATE")
        emit("ended")
        database.rollback()
        wait_until(lambda: counts() == [(1,)], 30)


@pytest.mark.parametrize("path", ["/deployments", "/v2/deployments"])
def test_each_ui_takes_the_password_and_may_call_no_other_host(prefect_server, browser, path):
    page, outside = browser.new_page(), []
    page.set_default_timeout(120_000)
    # A request that the page's policy allowed would be noted here, and still go nowhere.
    page.route(
        lambda url: not url.startswith(prefect_server.site),
        lambda r: outside.append(r.request.url) or r.abort(),
    )
    page.goto(prefect_server.site + path)
    page.locator("input[type=password]").fill(prefect_server.password)
    page.get_by_role("button", name="Login").click()
    page.get_by_text("quickstart").first.wait_for()
    page.evaluate("port => fetch(`http://127.0.0.1:${port}/`).catch(() => {})", free_port())
    page.close()
    assert outside == []


@pytest.mark.parametrize(("error", "is_logged"), [("database is locked", False), ("disk I/O error", True)])
def test_serve_hides_only_the_locks_that_prefect_retries(error, is_logged):
    record = logging.makeLogRecord({"exc_info": (sqlite3.Error, sqlite3.OperationalError(error), None)})
    assert is_worth_logging(record) == is_logged


def test_each_deployment_is_listed_once_and_only_the_quick_start_has_a_recipe():
    deployments = yaml.safe_load((ROOT / "prefect.yaml").read_text())["deployments"]
    assert len({one["name"] for one in deployments}) == len(deployments)
    assert [one["name"] for one in deployments if "parameters" in one] == ["quickstart"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--host 0.0.0.0", "PREFECT_SERVER_API_AUTH_STRING"),
        ("--port 99999", "--port"),
        ("--limit 0", "--limit"),
    ],
)
def test_serve_refuses_an_open_door_or_a_bad_flag(flags, message, capsys, monkeypatch):
    monkeypatch.delenv("PREFECT_SERVER_API_AUTH_STRING", raising=False)
    assert main(["serve", "--port", str(free_port()), *flags.split()]) == 2
    assert message in capsys.readouterr().err
