"""A run on vLLM, with a Prefect server and a Ray cluster that are already there."""

from collections import Counter
from itertools import pairwise

import psutil
import pyarrow.dataset as ds
import pytest
import ray
from support.running import HOLDING_REWARD, grpo, read_from_prefect, wait_until, write_recipe

from grpo_core.cluster.startup import connect

pytestmark = [pytest.mark.slow, pytest.mark.long]


def engine_cores():
    """vLLM does not reap the core of an engine that an earlier test ran in this process."""
    cores = [one for one in psutil.Process().children(recursive=True) if "EngineCor" in one.name()]
    return [core for core in cores if core.status() != psutil.STATUS_ZOMBIE]


def test_it_survives_the_death_of_vllms_own_process_and_shows_its_tasks(
    prefect_server, tmp_path, model_folder, vllm_environment
):
    (tmp_path / "held.py").write_text(HOLDING_REWARD.format(folder=str(tmp_path), after=0))
    settings = {"total_episodes": 3 * 32, "async_steps": 0, "engine": "vllm", "vllm_enforce_eager": True}
    settings |= {"filter_zero_std_samples": False, "stop_strings": ["77"], "reward_functions": ["held.py"]}
    settings |= {"reward_function_timeout": 300, "deterministic": True}
    recipe = write_recipe(tmp_path, model_folder("llama-tied", head_scale=0.3), **settings)

    with pytest.MonkeyPatch.context() as patch:
        for name, value in vllm_environment.items():
            patch.setenv(name, value)
        with connect(None):
            env = prefect_server.env | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
            command = grpo("train", recipe, env=env)
            command.wait_until((tmp_path / "waiting").exists)
            (core,) = engine_cores()
            core.kill()
            (tmp_path / "go").touch()
            assert "Replaced engine 0" in command.finish().stderr

            actors = ray._private.state.actors
            assert len(actors()) == 5, "the run used this cluster"
            wait_until(lambda: {actor["State"] for actor in actors().values()} == {"DEAD"}, 30)
            wait_until(lambda: not engine_cores(), 30)

    metrics = ds.dataset(tmp_path / "run/metrics").to_table()
    assert max(metrics["debug/vllm_vs_local_logprob_diff_max"].to_pylist()) < 1e-3
    assert min(metrics["optim/grad_norm"].to_pylist()) > 0, "the new engine was given changed weights"

    api = prefect_server.url
    flow_run = read_from_prefect(api, "flow_runs", sort="START_TIME_DESC")[0]
    assert (flow_run["name"], flow_run["state_type"]) == ("run", "COMPLETED")
    own = {"flow_runs": {"id": {"any_": [flow_run["id"]]}}}
    each_step = dict.fromkeys(("generate", "score", "filter", "train", "sync_weights"), 3)
    expected = each_step | dict.fromkeys(("prepare", "checkpoint", "export", "report"), 1)
    done = own | {"task_runs": {"state": {"type": {"any_": ["COMPLETED"]}}}}

    def tasks():
        return {task["name"]: task for task in read_from_prefect(api, "task_runs", **done)}

    wait_until(lambda: Counter(name.split()[0] for name in tasks()) == expected, 60)
    runs = tasks()
    for before, after in pairwise(["generate 1.0", "score 1.0", "filter 1.0", "train 1", "sync_weights 2"]):
        sources = {source["id"] for inputs in runs[after]["task_inputs"].values() for source in inputs}
        assert runs[before]["id"] in sources
    logs = read_from_prefect(api, "logs", logs={"flow_run_id": own["flow_runs"]["id"]})
    assert any(log["message"].startswith("Step 2 (3/3)") for log in logs)
    assert not read_from_prefect(
        api, "automations", automations={"name": {"any_": [f"grpo-flow: crash of flow run {flow_run['id']}"]}}
    )

    assert "already finished" in grpo("resume", tmp_path / "run", env=prefect_server.env).finish().stderr
