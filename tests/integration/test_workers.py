"""Real actors: calls can be repeated, and a death in mid-sync leaves no engine with half the weights."""

import pytest
import ray
from support.running import wait_until, write_recipe

from grpo_core import RunError
from grpo_core.cluster.waiting import wait_for
from grpo_core.cluster.workers import start_workers
from grpo_core.common.errors import ProcessLost
from grpo_core.config.loading import load_config
from grpo_core.run.claim import record_run
from grpo_core.run.setup import check_run
from grpo_core.sampling.sampler import SamplingRound

pytestmark = [pytest.mark.slow, pytest.mark.long]

GAP = "debug/vllm_vs_local_logprob_diff_max"
SLOW = """
import time

def reward(sample):
    return time.sleep(0.2) or len(sample.response)

class Game:
    def reset(self): time.sleep(0.2)
    def respond(self, text): return "7"
"""


def test_three_ranks_repeat_every_call_and_then_lose_an_engine_in_mid_sync(
    tmp_path, model_folder, monkeypatch
):
    settings = {"num_learners_per_node": [3], "async_steps": 0}
    settings |= {"verifier": "max_length", "response_length": 100, "vllm_num_engines": 2}
    setup = check_run(load_config(write_recipe(tmp_path, model_folder("olmo2", head_scale=0.3), **settings)))
    record_run(setup)

    with start_workers(setup) as workers:
        sampling, learners, weights = workers.sampling, workers.learners, workers.weights

        def train_on(step):
            for call in (sampling.generate, sampling.score, sampling.filter):
                assert call(SamplingRound(step, 0)) == call(SamplingRound(step, 0))
            assert learners.train(step) == learners.train(step)
            assert learners.train(step)[GAP] < 1e-4

        def sync(version):
            weights.sync(), sampling.advance(version, 0)

        for step in range(2):
            sync(step), sync(step)
            train_on(step)
            learners.checkpoint(step + 1, wait=False), learners.checkpoint(step + 1, wait=True)
        assert setup.folder.rollouts.footer(1).cursor == 8

        doomed, survivor = sampling.engines()
        with pytest.raises(RunError, match=r"Gave up waiting for a miracle after 0 s"):
            wait_for("a miracle", survivor.submit("abandon"), 0)
        send = weights._send

        def die_first(what, learner, engines, version):
            """The ranks start a broadcast that one of its members will never join."""
            ray.kill(doomed.actors[0])
            learner.submit("send_weights", version)
            monkeypatch.undo()
            send(what, learner, engines, version)

        monkeypatch.setattr(weights, "_send", die_first)
        with pytest.raises(ProcessLost):
            sync(2)
        sync(2)
        train_on(2)
        assert survivor in sampling.engines()

        with pytest.raises(RunError, match=r"Step 3 has lost the scorer twice"):
            for _ in range(2):
                scorer = sampling._scorer.group()
                ray.kill(scorer.actors[0])
                wait_until(scorer.lost.done)
            workers.supervisor.pause(60)


@pytest.mark.parametrize(
    "limit",
    [
        {"reward_functions": ["slow.py:reward"], "verifier": None, "num_reward_workers": 1},
        {"tools": ["slow.py:Game"], "pool_size": 1, "max_steps": 1, "response_length": 40},
    ],
)
def test_samples_do_not_age_while_a_reward_or_a_tool_is_the_limit(tmp_path, model_folder, limit):
    (tmp_path / "slow.py").write_text(SLOW)
    settings = {"num_unique_prompts_rollout": 2, "num_samples_per_prompt_rollout": 2, "max_train_steps": 20}
    settings["filter_zero_std_samples"] = False  # so that each step takes one round
    setup = check_run(load_config(write_recipe(tmp_path, model_folder("llama"), **settings, **limit)))
    record_run(setup)

    with start_workers(setup) as workers:
        for step in range(10):
            workers.weights.sync(), workers.sampling.advance(step, 0)
            workers.sampling.filter(SamplingRound(step, 0))
            workers.learners.train(step)

    versions = setup.folder.rollouts.read(9)[0]["policy_versions"].to_pylist()
    assert min(version for row in versions for version in row if version >= 0) >= 5, "async_steps is 8"
