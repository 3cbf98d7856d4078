"""A synchronous run comes out the same, bit for bit, however it is interrupted, replayed or branched."""

import json
import os
import signal
from collections import Counter

import httpx
import pyarrow.dataset as ds
import pytest
from support.running import grpo, wait_until, write_recipe

from grpo_core.store.folder import RunFolder

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(1200)]

STEPS = 40


def rows(path):
    return ds.dataset(path).to_table().to_pylist()


def weights(run):
    return (run / "model/model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, model_folder):
    settings = {"total_episodes": STEPS * 32, "async_steps": 0, "deterministic": True}
    settings |= {"checkpoint_state_freq": 8, "keep_last_n_checkpoints": -1, "num_reward_workers": 1}
    settings |= {"dataset_mixer_eval_list": ["prompts.jsonl", 4], "local_eval_every": 10}
    settings |= {"keep_best_checkpoint": False}  # so that the tests know which checkpoints there are
    return write_recipe(tmp_path_factory.mktemp("same"), model_folder("llama", head_scale=0.3), **settings)


@pytest.fixture(scope="module")
def calm(recipe, prefect_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calm")
    grpo("train", recipe, "--output_dir", folder, env=prefect_server.env).finish()
    return folder / "run"


def cancel_the_running_flow(api):
    running = {"flow_runs": {"state": {"type": {"any_": ["RUNNING"]}}}, "sort": "START_TIME_DESC"}
    newest = httpx.post(f"{api}/flow_runs/filter", json=running, timeout=60).json()[0]["id"]
    httpx.post(f"{api}/flow_runs/{newest}/set_state", json={"state": {"type": "CANCELLING"}}, timeout=60)
    return lambda: httpx.get(f"{api}/flow_runs/{newest}", timeout=60).json()["state_type"]


def test_kills_a_damaged_checkpoint_and_a_signal_change_no_bit(recipe, calm, prefect_server, tmp_path):
    run, folder = tmp_path / "run", RunFolder(str(tmp_path / "run"))

    def train_until(step):
        command = grpo("train", recipe, "--output_dir", tmp_path, env=prefect_server.env)
        wait_until(lambda: step in folder.rollouts or command.process.poll() is not None)
        return command

    for step in (4, 11, 18):
        command = train_until(step)
        command.process.send_signal(signal.SIGSTOP)  # to list its processes before it goes further
        command.processes()
        command.process.kill()
        wait_until(lambda command=command: not command.processes(), seconds=15)
    shard = run / "checkpoints/000016/__0_0.distcp"
    shard.write_bytes(shard.read_bytes()[::-1])

    command = train_until(22)
    command.find("LearnerActor")[0].kill()
    stored = len(folder.rollouts.steps())
    command.wait_until(lambda: len(folder.rollouts.steps()) > max(26, stored + 2))
    os.killpg(command.process.pid, signal.SIGTERM)
    said = command.finish(status=1).stderr
    assert "000016/__0_0.distcp is not as it was written" in said
    assert "Resuming from a checkpoint of 8 steps" in said
    assert "Replaced the learner" in said
    assert command.processes() == []
    stopped_at = folder.checkpoints.latest()
    assert stopped_at >= max(len(folder.rollouts.steps()) - 1, 26)

    said = grpo("resume", run, "--checkpoint_state_minutes", 1e-9, env=prefect_server.env).finish().stderr

    assert f"Resuming from a checkpoint of {stopped_at} steps" in said
    assert set(folder.checkpoints.versions()) >= set(range(stopped_at, STEPS + 1))
    assert weights(run) == weights(calm)
    scores = [row["unfiltered_scores"] for row in rows(run / "metrics")[:STEPS]]
    assert sum(scores[-5:]) > sum(scores[:5]) + 10, "it is really learning"
    assert [row["response_tokens"] for row in rows(run / "eval")] == [
        row["response_tokens"] for row in rows(calm / "eval")
    ]


def test_a_replay_of_the_last_steps_reproduces_the_run(calm, prefect_server, tmp_path):
    grpo("replay", calm, "--first_step", 21, "--output_dir", tmp_path, env=prefect_server.env).finish()

    (run,) = tmp_path.iterdir()
    assert weights(run) == weights(calm)
    assert [row["step"] for row in rows(run / "metrics") if row["lr"] is not None] == list(range(STEPS))


def test_a_branch_takes_new_data_and_ranks_and_can_be_cancelled(calm, prefect_server, tmp_path):
    lines = (json.dumps({"prompt": f"new {i}", "answer": 3}) for i in range(9))
    (tmp_path / "new.jsonl").write_text("\n".join(lines))
    flags = ["--dataset_mixer_list", tmp_path / "new.jsonl", "1.0", "--total_episodes", 10**6]
    flags += ["--num_learners_per_node", 2, "--output_dir", tmp_path, "--run_name", "branch"]
    flags += ["--filter_zero_std_samples", "false"]
    run, folder = tmp_path / "branch", RunFolder(str(tmp_path / "branch"))

    command = grpo("train", "--from", calm, "--step", 10, *flags, env=prefect_server.env)
    command.wait_until(lambda: 15 in folder.rollouts)
    state = cancel_the_running_flow(prefect_server.url)

    assert "Resuming from a checkpoint of 8 steps, with 2 more" in command.finish().stderr
    assert (state(), command.processes()) == ("CANCELLED", [])
    assert folder.checkpoints.latest() >= 15
    samples = rows(run / "rollouts")
    assert [s for s in samples if s["step"] < 10] == [s for s in rows(calm / "rollouts") if s["step"] < 10]
    assert {s["ground_truth"][0] for s in samples if s["step"] >= 10} == {"3"}
    assert set(Counter(s["group_id"] for s in samples).values()) == {8}
    metrics = rows(run / "metrics")
    assert metrics[10]["debug/vllm_vs_local_logprob_diff_max"] < 1e-4, "the engine got the rebuilt weights"
    assert metrics[10]["eval/scores"] == rows(calm / "metrics")[10]["eval/scores"]
