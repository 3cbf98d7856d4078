"""Models on the transformers back end go through the whole flow on two ranks, and lose no bit to a kill."""

import signal

import pyarrow.dataset as ds
import pytest
from support import architectures
from support.running import grpo, wait_until, write_recipe

from grpo_core.store.folder import RunFolder

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(1800)]

STEPS = 12


def weights(run):
    return (run / "model/model.safetensors").read_bytes()


@pytest.mark.parametrize("model_type", ["gemma3_text", "qwen3_moe"])
def test_a_killed_run_and_its_replay_end_with_the_same_weights(
    architecture_folder, prefect_server, tmp_path, model_type
):
    """The replay starts from the first weights and is never interrupted."""
    model = architecture_folder(model_type, head_scale=0.5)
    settings = {
        "total_episodes": STEPS * 32,
        "async_steps": 0,
        "deterministic": True,
        "num_reward_workers": 1,
    }
    settings |= {"num_learners_per_node": [2], "checkpoint_state_freq": 4}
    run, folder = tmp_path / "run", RunFolder(str(tmp_path / "run"))

    command = grpo("train", write_recipe(tmp_path, model, **settings), env=prefect_server.env)
    command.wait_until(lambda: 6 in folder.rollouts)
    command.process.send_signal(signal.SIGSTOP)  # to list its processes before it goes further
    command.processes()
    command.process.kill()
    wait_until(lambda: not command.processes(), seconds=60)
    said = grpo("resume", run, env=prefect_server.env).finish().stderr
    grpo("replay", run, "--output_dir", tmp_path / "replays", env=prefect_server.env).finish()

    assert "Resuming from a checkpoint of" in said
    (replay,) = (tmp_path / "replays").iterdir()
    assert weights(replay) == weights(run)
    metrics = ds.dataset(run / "metrics").to_table().to_pylist()[:STEPS]
    assert max(row["debug/vllm_vs_local_logprob_diff_max"] for row in metrics) < 1e-3
    assert all(row["experts/replayed_share"] > 0.3 for row in metrics) if "moe" in model_type else True
    before, after = (architectures.load(path).state_dict() for path in (model, run / "model"))
    assert not any(before[name].equal(after[name]) for name in before)
