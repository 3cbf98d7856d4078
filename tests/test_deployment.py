"""prefect.yaml, on a real Prefect server and worker, with a Ray cluster that is already running."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from itertools import pairwise
from pathlib import Path

import httpx
import pyarrow.dataset as ds
import pytest
import ray
from running import Command, grpo, wait_until, write_recipe

from grpo_core.cluster.startup import connect

pytestmark = pytest.mark.slow


def read(api, kind, **filters):
    return httpx.post(f"{api}/{kind}/filter", json=filters, timeout=60).raise_for_status().json()


def test_a_deployment_trains_on_the_given_servers_and_shows_its_tasks(
    prefect_server, tmp_path, model_folder, vllm_environment
):
    api = prefect_server.url
    settings = {"total_episodes": 3 * 32, "async_steps": 0, "engine": "vllm", "vllm_enforce_eager": True}
    settings |= {"filter_zero_std_samples": False, "stop_strings": ["77"]}
    recipe = write_recipe(tmp_path, model_folder("llama-tied", head_scale=0.3), **settings)
    shutil.copy(Path(__file__).parents[1] / "prefect.yaml", tmp_path)

    def prefect(*words):
        command = [sys.executable, "-m", "prefect", "--no-prompt", *words]
        subprocess.run(command, env=os.environ | {"PREFECT_API_URL": api}, cwd=tmp_path, check=True)

    prefect("work-pool", "create", "grpo", "--type", "process")
    prefect("deploy", "--all")
    overrides = json.dumps({"output_dir": str(tmp_path / "runs")})
    prefect("deployment", "run", "grpo-train/train", "-p", f"recipe={recipe}", "-p", f"overrides={overrides}")

    with pytest.MonkeyPatch.context() as patch:
        for name, value in vllm_environment.items():
            patch.setenv(name, value)
        with connect(None):
            env = {"PREFECT_API_URL": api, "RAY_ADDRESS": ray.get_runtime_context().gcs_address}
            words = ("worker", "start", "--pool", "grpo", "--run-once", "--install-policy", "never")
            worker = Command("prefect", *words, env=env).finish()
            actors = ray._private.state.actors().values()
            assert len(actors) == 4, "the run used this cluster"
            wait_until(
                lambda: {actor["State"] for actor in ray._private.state.actors().values()} == {"DEAD"}, 30
            )

    (flow_run,) = read(api, "flow_runs", deployments={"name": {"any_": ["train"]}})
    own = {"flow_runs": {"id": {"any_": [flow_run["id"]]}}}
    assert flow_run["state_type"] == "COMPLETED", worker.stderr
    each_step = dict.fromkeys(("generate", "score", "filter", "train", "sync_weights"), 3)
    expected = each_step | {"prepare": 1, "checkpoint": 1, "export": 1, "report": 1}
    done = {"task_runs": {"state": {"type": {"any_": ["COMPLETED"]}}}} | own
    wait_until(
        lambda: Counter(run["name"].split()[0] for run in read(api, "task_runs", **done)) == expected, 60
    )
    runs = {run["name"]: run for run in read(api, "task_runs", **own)}
    chain = ["generate 1.0", "score 1.0", "filter 1.0", "train 1", "sync_weights 2"]
    for before, after in pairwise(chain):
        assert runs[before]["id"] in {
            source["id"] for inputs in runs[after]["task_inputs"].values() for source in inputs
        }
    assert any(
        log["message"].startswith("Step 2 (3/3)")
        for log in read(api, "logs", logs={"flow_run_id": own["flow_runs"]["id"]})
    )

    metrics = ds.dataset(tmp_path / "runs/run/metrics").to_table()
    assert max(metrics["debug/vllm_vs_local_logprob_diff_max"].to_pylist()) < 1e-3
    assert max(metrics["optim/grad_norm"].to_pylist()[:-1]) > 0, "the engine followed a real change"

    before = len(read(api, "flow_runs"))
    again = grpo("resume", tmp_path / "runs/run", env={"PREFECT_API_URL": api}).finish()
    assert "already finished" in again.stderr
    assert len(read(api, "flow_runs")) == before + 1
