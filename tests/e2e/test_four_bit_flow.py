"""A run on a 4-bit base survives a kill, and can be replayed and evaluated."""

import signal

import pyarrow.dataset as ds
import pytest
from support.running import grpo, wait_until, write_recipe

from grpo_core.store.folder import RunFolder

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(1800)]

STEPS = 8


def test_a_killed_run_and_its_replay_end_with_one_model_which_is_evaluated_as_it_is(
    model_folder, prefect_server, tmp_path
):
    settings = {"use_peft": True, "load_in_4bit": True, "total_episodes": STEPS * 32, "async_steps": 0}
    settings |= {"deterministic": True, "num_reward_workers": 1, "checkpoint_state_freq": 2}
    recipe = write_recipe(tmp_path, model_folder("llama", head_scale=0.5), **settings)
    run, folder, env = tmp_path / "run", RunFolder(str(tmp_path / "run")), prefect_server.env

    command = grpo("train", recipe, env=env)
    command.wait_until(lambda: 4 in folder.rollouts)
    command.process.send_signal(signal.SIGSTOP)  # to list its processes before it goes further
    command.processes()
    command.process.kill()
    wait_until(lambda: not command.processes(), seconds=60)
    said = grpo("resume", run, env=env).finish().stderr
    grpo("replay", run, "--output_dir", tmp_path / "replays", env=env).finish()
    grpo("eval", run, "--output_dir", tmp_path / "evaluations", env=env).finish()

    assert "Resuming from a checkpoint of" in said
    (replay,), (evaluation,) = ((tmp_path / name).iterdir() for name in ("replays", "evaluations"))
    assert len({(one / "model/model.safetensors").read_bytes() for one in (run, replay)}) == 1
    metrics = ds.dataset(run / "metrics").to_table().to_pylist()[:STEPS]
    assert max(row["debug/vllm_vs_local_logprob_diff_max"] for row in metrics) < 1e-3
    assert not RunFolder(str(evaluation)).stored_config().model.load_in_4bit
