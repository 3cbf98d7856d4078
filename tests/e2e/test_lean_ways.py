"""A run that offloads, sleeps or runs out of memory ends with the weights of one that does not."""

import pytest
from support.running import grpo, write_recipe

from grpo_core.store.folder import RunFolder

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(1200)]

STEPS = 14
# The first pass that finds the file `trap` fails as a full GPU does.
TRAPPED_LOSS = """
import pathlib, torch

def loss(sample):
    if (trap := pathlib.Path({trap!r})).exists():
        trap.unlink()
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
    return -sample.advantage * sample.new_logprobs
"""


def test_no_way_of_saving_memory_and_no_loss_in_one_changes_a_bit(tmp_path, model_folder, prefect_server):
    (tmp_path / "loss.py").write_text(TRAPPED_LOSS.format(trap=str(tmp_path / "trap")))
    settings = {
        "total_episodes": STEPS * 32,
        "async_steps": 0,
        "deterministic": True,
        "num_reward_workers": 1,
    }
    settings |= {
        "checkpoint_state_freq": 4,
        "custom_loss": f"{tmp_path}/loss.py:loss",
        "model_dtype": "bfloat16",
    }
    recipe = write_recipe(tmp_path, model_folder("llama", head_scale=0.3), **settings)
    grpo("train", recipe, env=prefect_server.env).finish()

    lean = ["--run_name", "lean", "--offload_optimizer", "--vllm_enable_sleep_mode"]
    command, folder = grpo("train", recipe, *lean, env=prefect_server.env), RunFolder(str(tmp_path / "lean"))
    command.wait_until(lambda: 1 in folder.rollouts)
    command.find("EngineActor")[0].kill()
    command.wait_until(lambda: 5 in folder.rollouts)
    (tmp_path / "trap").touch()
    command.wait_until(lambda: 9 in folder.rollouts)
    command.find("LearnerActor")[-1].kill()
    said = command.finish().stderr

    assert "the optimiser in host memory; the engine asleep" in said
    assert "Memory ran out, so the run goes on" in said and "100% of the blocks recomputed" in said
    assert "lost engine 0" in said and said.count("lost the learner") == 1
    first, second = ((tmp_path / name / "model/model.safetensors").read_bytes() for name in ("run", "lean"))
    assert first == second
