"""Agents through the `grpo` command: a kill in mid-episode, and the shipped examples."""

import json
import os
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack

import httpx
import pyarrow.dataset as ds
import pytest
from support.agents import HEADER, SHOPPER, calling_model
from support.paths import ROOT
from support.running import free_port, grpo, wait_until, write_recipe

from grpo_core import RunReader

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(1200)]

HELD = """
import pathlib
HERE = pathlib.Path(__file__).parent

def pause():
    if (HERE / "hold").exists() and (HERE / "run/rollouts/000001.parquet").exists():
        (HERE / "held").touch()
        time.sleep(600)

async def held(row, client):
    with open(HERE / "played", "a") as file:
        print(row["number"], file=file)
    return await shopper(row, client, pause)
"""


def test_a_run_killed_in_mid_episode_resumes_and_plays_no_stored_episode_again(
    tmp_path, vllm_environment, prefect_server
):
    calling_model(tmp_path / "model", "add", [{"a": a} for a in range(8)])
    for name, numbers in (("rows", range(8)), ("held_out", (100, 101))):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps({"number": n}) + "\n" for n in numbers))
    (tmp_path / "agent.py").write_text(HEADER + SHOPPER + HELD)
    (tmp_path / "hold").touch()
    settings = {"dataset_mixer_list": ["rows.jsonl", 1.0], "dataset_mixer_eval_list": ["held_out.jsonl", 1.0]}
    settings |= {"verifier": None, "stop_strings": [], "max_prompt_token_length": 300, "async_steps": 0}
    settings |= {"num_unique_prompts_rollout": 2, "max_train_steps": 4, "eval_pass_at_k": 2}
    recipe, run = write_recipe(tmp_path, str(tmp_path / "model"), **settings), tmp_path / "run"

    flags = ["--engine", "builtin", "--rollout", "agent.py:held"]
    first = grpo("train", recipe, *flags, cwd=tmp_path, env=prefect_server.env)
    first.wait_until((tmp_path / "held").exists)
    assert first.listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    first.process.kill()
    wait_until(lambda: not first.processes(), seconds=120)
    stored = {path: path.read_bytes() for path in (run / "rollouts").glob("*.parquet")}
    for name in ("hold", "played"):
        (tmp_path / name).unlink()
    flags = ["--engine", "vllm", "--vllm_enforce_eager"]
    grpo("resume", run, *flags, env=vllm_environment | prefect_server.env).finish()

    assert len(stored) == 2 and all(path.read_bytes() == content for path, content in stored.items())
    assert (run / "report.html").exists()
    reader = RunReader(run)
    episodes = reader.query("SELECT step, columns, error FROM rollouts").to_pylist()
    numbers = [json.loads(episode["columns"])["number"] for episode in episodes]
    assert Counter(numbers) == dict.fromkeys(range(8), 8) and not any(one["error"] for one in episodes)
    played = Counter(number for number in map(int, (tmp_path / "played").read_text().split()) if number < 100)
    assert played == Counter(n for n, episode in zip(numbers, episodes, strict=True) if episode["step"] >= 2)
    assert len(reader.query("SELECT reward FROM eval WHERE step = 4 AND reward IS NOT NULL")) == 4
    segments = ds.dataset(run / "rollouts").to_table().to_pylist()
    metrics = reader.query("FROM metrics WHERE step < 4 ORDER BY step").to_pylist()
    assert [row["step"] for row in metrics] == [0, 1, 2, 3]
    for row in metrics:
        trained = [one for one in segments if one["step"] == row["step"] and one["status"] == "trained"]
        assert row["learner_loss_tokens"] == sum(sum(one["loss_mask"]) for one in trained)
        assert row["debug/vllm_vs_local_logprob_diff_max"] < 1e-3 and row["agent/segments"] > 1


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("agents_sdk", None),
        ("verifiers", ["reverse_words"]),
        ("openenv", []),
        ("reasoning_gym", ["letter_counting"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_example_trains(name, arguments, tmp_path, prefect_server):
    """GRPO_TEST_VENVS is a folder with an environment for each package, named as its example is."""
    python, port = f"{os.environ.get('GRPO_TEST_VENVS')}/{name}/bin/python", free_port()
    if arguments is not None and not os.path.exists(python):
        pytest.skip(f"needs an environment with {name} in GRPO_TEST_VENVS")
    calling_model(tmp_path / "model", "price", [{"item": item} for item in ("apple", "milk", "rice")], 0.3)
    flags = ["--model_name_or_path", tmp_path / "model", "--output_dir", tmp_path, "--run_name", "run"]
    flags += ["--response_length", 6, "--num_unique_prompts_rollout", 4, "--max_train_steps", 3]
    url = f"http://127.0.0.1:{port}"
    with ExitStack() as stack:
        if arguments is not None:
            command = [python, "-B", ROOT / f"examples/{name}_server.py", *arguments, "--port", str(port)]
            own = {"HOME": str(tmp_path), "PYTHONPATH": ""}
            server = stack.enter_context(subprocess.Popen(command, env=os.environ | own, stdout=sys.stderr))
            stack.callback(server.kill)
            wait_until(lambda: server.poll() is not None or _is_up(url))
        environment = prefect_server.env | {"EXAMPLE_SERVER": url}
        grpo("train", ROOT / f"examples/{name}.yaml", *flags, "--async_steps", 0, env=environment).finish()

    metrics = RunReader(tmp_path / "run").query("FROM metrics ORDER BY step").to_pylist()
    assert [(row["batch/error_rate"], row["optim/grad_norm"] > 0) for row in metrics] == [(0, True)] * 3


def _is_up(url):
    try:
        return bool(httpx.get(url, trust_env=False))
    except httpx.TransportError:
        return False
