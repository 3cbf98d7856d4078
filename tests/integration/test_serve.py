"""`grpo serve` through its API: who may use it, and what it keeps."""

import json
import stat
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import httpx
import pytest
from support.paths import ROOT
from support.running import Command, wait_until
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from grpo_flows.server.deployments import WORKER
from grpo_flows.server.password import HEADER

pytestmark = pytest.mark.slow


@pytest.fixture
def api(prefect_server):
    with httpx.Client(base_url=prefect_server.url, timeout=120) as client:
        yield client


def test_only_its_owner_and_its_own_pages_may_use_it(prefect_server, api):
    assert httpx.post(f"{prefect_server.site}/api/logs/filter", timeout=60).status_code == 401
    for name in ("profiles.toml", "prefect.db", "grpo-password"):
        assert stat.S_IMODE((prefect_server.home / name).stat().st_mode) == 0o600
    assert (
        "access-control-allow-origin"
        not in api.get("/health", headers={"Origin": "http://a.invalid"}).headers
    )
    assert "grpo" in Command("prefect", "work-pool", "ls", env=prefect_server.env).finish().stdout


def test_it_keeps_its_memo_in_its_own_home(prefect_server):
    if hasattr(
        import_module("prefect.server.models.block_registration"), "read_block_auto_registration_hash"
    ):
        pytest.skip("this Prefect keeps its memo in the database")
    assert "block_auto_registration" in (prefect_server.home / "memo_store.toml").read_text()


def test_our_header_is_checked_as_a_password(prefect_server):
    def hello(password):
        url = f"{prefect_server.site}/api/events/in".replace("http", "ws")
        with connect(
            url, subprotocols=["prefect"], additional_headers={HEADER: password}, proxy=None
        ) as socket:
            socket.send(json.dumps({"type": "auth", "token": None}))
            return json.loads(socket.recv(60))["type"]

    assert hello(prefect_server.password) == "auth_success"
    with pytest.raises(ConnectionClosed):
        hello("grpo:wrong")
    wrong = httpx.post(f"{prefect_server.site}/api/logs/filter", headers={HEADER: "grpo:wrong"}, timeout=60)
    assert wrong.status_code == 401


ASK = """
from prefect.client.orchestration import get_client
from prefect.settings import PREFECT_API_KEY, PREFECT_API_URL, temporary_settings
from grpo_flows.server.password import stored_password

assert stored_password("a") == stored_password("b")
with temporary_settings({PREFECT_API_URL: "http://127.0.0.1:1/api", PREFECT_API_KEY: "pnu_1"}):
    print(get_client(sync_client=True)._client.headers["Authorization"])
"""


@pytest.mark.parametrize(
    ("theirs", "sent"),
    [
        ({"PREFECT_API_URL": "http://127.0.0.1:1/api"}, "Bearer pnu_1"),
        (
            {"PREFECT_API_AUTH_STRING": "me:mine", "PREFECT_CLIENT_CUSTOM_HEADERS": '{"a": "b"}'},
            "Basic bWU6bWluZQ==",
        ),
    ],
)
def test_a_profile_goes_on_working_for_other_servers(theirs, sent, tmp_path):
    lines = ['active = "work"', "[profiles.work]", *(f"{name} = {value!r}" for name, value in theirs.items())]
    (tmp_path / "profiles.toml").write_text("\n".join(lines))
    (tmp_path / "ask.py").write_text(ASK)

    assert Command("ask", cwd=tmp_path, env={"PREFECT_HOME": str(tmp_path)}).finish().stdout.strip() == sent

    password = (tmp_path / "grpo-password").read_text().strip()
    if "PREFECT_API_URL" not in theirs:
        theirs = theirs | {"PREFECT_CLIENT_CUSTOM_HEADERS": json.dumps({"a": "b", HEADER: password})}
    stored = tomllib.loads((tmp_path / "profiles.toml").read_text())
    assert stored == {"active": "work", "profiles": {"work": theirs}} and "mine" not in password


def test_submissions_that_race_each_other_and_the_worker_are_all_taken(api):
    deployment = api.get("/deployments/name/grpo-eval/eval").json()["id"]
    later = {"state": {"type": "SCHEDULED", "state_details": {"scheduled_time": "2100-01-01T00:00:00Z"}}}
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(
            lambda _: api.post(f"/deployments/{deployment}/create_flow_run", json=later), range(40)
        )
        assert {reply.status_code for reply in replies} == {201}


def test_edits_that_race_each_other_and_the_worker_are_all_taken(api):
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda n: api.patch("/work_pools/grpo", json={"description": str(n)}), range(40))
        assert {reply.status_code for reply in replies} == {204}


def test_the_alarms_of_runs_that_start_and_end_together_do_not_freeze_it(api):
    """It goes on for longer than the 5 s between the server's own reloads of its automations."""
    alarm = {"name": "alarm", "trigger": {"type": "event", "expect": ["never"], "posture": "Reactive"}}
    deadline = time.monotonic() + 7

    def come_and_go(_):
        while time.monotonic() < deadline:
            made = api.post("/automations/", json=alarm | {"actions": []}, timeout=25).raise_for_status()
            api.delete(f"/automations/{made.json()['id']}", timeout=25).raise_for_status()

    with ThreadPoolExecutor(32) as pool:
        list(pool.map(come_and_go, range(32)))
    assert "alarm" not in [left["name"] for left in api.post("/automations/filter").json()]


def test_a_restart_after_a_kill_ends_its_own_runs_and_keeps_what_was_saved(prefect_server, api):
    deployment = api.get("/deployments/name/grpo-sft/sft").json()
    saved = {"parameters": {"overrides": {"system_prompt": "{{ kept }}"}}, "tags": ["mine"]}
    api.patch(f"/deployments/{deployment['id']}", json=saved).raise_for_status()
    api.patch("/work_pools/grpo", json={"concurrency_limit": 7}).raise_for_status()
    runs = [
        {
            "flow_id": deployment["flow_id"],
            "state": {"type": state},
            "labels": {"prefect.worker.name": worker},
        }
        for state, worker in (("RUNNING", WORKER), ("CANCELLING", WORKER), ("RUNNING", "another"))
    ]
    ids, password = [api.post("/flow_runs/", json=run).json()["id"] for run in runs], prefect_server.password

    prefect_server.process.kill()
    wait_until(lambda: not prefect_server.processes(), 30)
    prefect_server.start()

    assert [api.get(f"/flow_runs/{one}").json()["state_type"] for one in ids] == [
        "CRASHED",
        "CANCELLED",
        "RUNNING",
    ]
    after = api.get(f"/deployments/{deployment['id']}").json()
    assert {name: after[name] for name in saved} == saved
    assert (api.get("/work_pools/grpo").json()["concurrency_limit"], prefect_server.password) == (7, password)


@pytest.mark.long
def test_prefect_deploy_makes_the_same_deployments(prefect_server, api, tmp_path):
    def forms():
        listed = api.post("/deployments/filter").json()
        return {
            one["name"]: {k: v for k, v in one["parameter_openapi_schema"].items() if v} for one in listed
        }

    before, file = forms(), ROOT / "prefect.yaml"
    words = ["--no-prompt", "deploy", "--all", "--prefect-file", file]
    Command("prefect", *words, env=prefect_server.env, cwd=tmp_path).finish()
    assert forms() == before
