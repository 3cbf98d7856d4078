"""One run's day under `grpo serve`: it is stopped, suspended, broken and evaluated."""

import json
import os
import signal
import time
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import httpx
import pytest
from support.pages import report_data
from support.running import grpo, read_from_prefect, wait_until, write_recipe

from grpo_core.analysis.status import run_status
from grpo_flows.cli.main import main

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(1800)]

# The held-out reward is at its best after 2 steps. A file called `broken` makes every score an error.
REWARD = """
import pathlib, time
HERE = pathlib.Path({folder!r})

def reward(samples):
    assert not (HERE / "broken").exists(), "the reward is broken"
    if samples[0].row["number"] < 0:
        return [1 + 8 * (len(list(HERE.glob("day/eval/*.parquet"))) == 0)] * len(samples)
    time.sleep(0.5)
    return [sum(sample.response.encode()) % 5 for sample in samples]
"""


@pytest.fixture(scope="module")
def day(prefect_server, model_folder):
    folder = prefect_server.home / "output"
    folder.mkdir()
    (folder / "reward.py").write_text(REWARD.format(folder=str(folder)))
    (folder / "held_out.jsonl").write_text(json.dumps({"prompt": "held out", "number": -1}))
    settings = {"run_name": "day", "total_episodes": 10**6, "verifier": None, "num_reward_workers": 1}
    settings |= {"reward_functions": ["reward.py"], "dataset_mixer_eval_list": ["held_out.jsonl", 1.0]}
    settings |= {"local_eval_every": 2, "checkpoint_state_freq": 3, "keep_last_n_checkpoints": 1}
    recipe = write_recipe(folder, model_folder("llama", head_scale=0.3), **settings)
    url, command = str(folder / "day"), grpo("train", recipe, env=prefect_server.env)
    try:
        command.wait_until((folder / "day/rollouts/000007.parquet").exists)
        live = run_status(url)
        assert main(["stop", url]) == 0
        yield SimpleNamespace(folder=folder, url=url, live=live, command=command.finish())
    finally:
        command.kill_all()


class FlowRun:
    def __init__(self, server, id):
        self._api, self._id = server.url, id

    @classmethod
    def start(cls, server, deployment, **fields):
        found = httpx.get(f"{server.url}/deployments/name/{deployment}", timeout=60).json()["id"]
        made = httpx.post(f"{server.url}/deployments/{found}/create_flow_run", json=fields, timeout=60)
        return cls(server, made.raise_for_status().json()["id"])

    def post(self, action, **body):
        httpx.post(f"{self._api}/flow_runs/{self._id}/{action}", json=body, timeout=60).raise_for_status()

    def read(self):
        return httpx.get(f"{self._api}/flow_runs/{self._id}", timeout=60).json()

    def reaches(self, state):
        wait_until(lambda: time.sleep(1) or self.read()["state_type"] == state)

    def log(self):
        logs = read_from_prefect(self._api, "logs", logs={"flow_run_id": {"any_": [self._id]}})
        return "\n".join(log["message"] for log in logs)

    def artifacts(self):
        found = read_from_prefect(self._api, "artifacts", flow_runs={"id": {"any_": [self._id]}})
        return {one["key"]: one for one in found}


def newest(server):
    return FlowRun(server, read_from_prefect(server.url, "flow_runs", sort="START_TIME_DESC")[0]["id"])


def test_a_stop_is_clean_and_no_failure(day, prefect_server):
    status, flow_run = run_status(day.url), newest(prefect_server)
    assert day.live.state == "running" and day.live.seconds_left > 3600
    assert status.state == "stopped" and status.reason in day.command.stderr
    assert status.checkpoints == [2, status.step] and status.best_step == 2
    assert day.command.stderr.count("The held-out reward has fallen from its best") == 1
    assert (day.folder / "day/report.html").exists() and day.command.processes() == []
    assert (flow_run.read()["name"], flow_run.read()["state_type"]) == ("day", "CANCELLED")
    assert "Step 3 (4/" in (log := flow_run.log())
    assert not any(noise in log for noise in ("Completed()", "Crash", "Traceback")), log
    assert "fallen from its best" in flow_run.artifacts()["warnings"]["data"]


def test_the_best_checkpoint_is_evaluated_with_the_runs_settings(day, prefect_server):
    command = grpo("eval", day.url, "--step", "best", env=prefect_server.env).finish()

    (evaluation,) = day.folder.glob("day__step2__eval__*")
    record = json.loads((evaluation / "run.json").read_text())
    assert record["model"]["name"] == f"{day.url}/exports/000002"
    assert json.loads(command.stdout)["eval/scores"] == run_status(str(evaluation)).scores["held_out"] == 10
    assert set(newest(prefect_server).artifacts()) == {"metrics", "samples", "files"}


@pytest.mark.parametrize(
    ("sent", "reason"), [(signal.SIGTERM, "It was sent SIGTERM"), (signal.SIGINT, "with Ctrl-C")]
)
def test_a_signal_leaves_a_checkpoint_and_a_report(day, prefect_server, sent, reason):
    (report := day.folder / "day/report.html").unlink()
    command = grpo("resume", day.url, env=prefect_server.env, head_start=True)
    goal = run_status(day.url).step + 1
    try:
        command.wait_until(lambda: time.sleep(1) or run_status(day.url).step >= goal)
        os.killpg(command.process.pid, sent)
        command.finish(1)
    finally:
        command.kill_all()

    status = report_data(report)[0]["status"]
    assert status["state"] == "stopped" and reason in status["reason"]
    assert max(status["checkpoints"]) >= goal
    assert newest(prefect_server).read()["state_type"] == "CANCELLED"


def test_a_deployment_resumes_it_by_relative_paths_and_is_suspended_stopped_and_broken(day, prefect_server):
    def trains():
        goal = run_status(day.url).step + 2
        wait_until(lambda: time.sleep(1) or run_status(day.url).step >= goal)

    def ends(state):
        wait_until(lambda: time.sleep(1) or not prefect_server.find("prefect.engine"))
        status = run_status(day.url)
        assert status.state == state
        return status

    parameters = {"recipe": "output/recipe.yaml", "overrides": {"output_dir": "output"}}
    flow_run = FlowRun.start(prefect_server, "grpo-train/train", name="my-trial", parameters=parameters)
    trains()
    wait_until(lambda: time.sleep(1) or "left: ends" in str(flow_run.artifacts().get("progress")))
    limit = {
        "pause_reschedule": True,
        "pause_timeout": (datetime.now(UTC) + timedelta(minutes=5)).isoformat(),
    }
    flow_run.post("set_state", state={"type": "PAUSED", "name": "Suspended", "state_details": limit})
    status, state = ends("stopped"), flow_run.read()["state"]
    assert status.checkpoints[-1] == status.step
    assert (state["name"], state["state_details"]["pause_timeout"]) == ("Suspended", None)
    assert f"Step {status.step - 2} (" in (day.folder / "day/train.log").read_text()

    flow_run.post("resume")
    trains()
    assert main(["stop", day.url, "--now"]) == 0
    assert "grpo stop" in ends("stopped").reason
    assert (flow_run.read()["name"], flow_run.read()["state_type"]) == ("my-trial", "CANCELLED")

    (day.folder / "broken").touch()
    (day.folder / "day/report.html").unlink()
    flow_run.post("set_state", state={"type": "SCHEDULED", "name": "AwaitingRetry"})
    flow_run.reaches("FAILED")
    assert "the reward is broken" in ends("failed").reason and (day.folder / "day/report.html").exists()
    assert not any(noise in flow_run.log() for noise in ("Crash detected", "Traceback")), flow_run.log()


def test_a_missing_file_takes_a_line_or_two_of_the_page(prefect_server):
    config = {"model": {"model_name_or_path": "./absent"}, "loss": None}
    config |= {"data": {"dataset_mixer_list": ["absent.jsonl", "1.0"], "verifier": "gsm8k"}}
    flow_run = FlowRun.start(
        prefect_server, "grpo-train/train", parameters={"recipe": None, "config": config}
    )
    flow_run.reaches("FAILED")
    wait_until(lambda: "absent.jsonl: no such file" in flow_run.log(), 30)
    assert "Traceback" not in flow_run.log()
