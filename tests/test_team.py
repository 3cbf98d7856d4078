"""Real actors: calls can be repeated, and no wait outlives the process that it depends on."""

import pytest
import ray
from running import write_recipe

from grpo_core import RunError
from grpo_core.cluster.team import start_team
from grpo_core.cluster.waiting import wait_for
from grpo_core.config.loading import load_config
from grpo_core.generation.sampler import Draw
from grpo_core.run.setup import check_run, record_run

pytestmark = pytest.mark.slow


def test_three_ranks_repeat_every_call_and_then_lose_their_engine_in_mid_sync(tmp_path, model_folder):
    settings = {"num_learners_per_node": [3], "weight_transport": "broadcast", "async_steps": 0}
    settings |= {"verifier": "max_length", "response_length": 100}
    setup = check_run(load_config(write_recipe(tmp_path, model_folder("olmo2", head_scale=0.3), **settings)))
    record_run(setup)

    with start_team(setup) as team:
        for step in range(2):
            draw = Draw(step, 0, 4)
            calls = [
                (team.sync_weights, step),
                (team.generate, draw),
                (team.score, draw),
                (team.filter, draw),
            ]
            for call, argument in [*calls, (team.train, step), (team.checkpoint, step + 1)]:
                first, second = call(argument), call(argument)
                assert first == second or call == team.sync_weights
            assert team.train(step)["debug/vllm_vs_local_logprob_diff_max"] < 1e-4
        assert setup.folder.rollouts.footer(1).cursor == 8

        (engine,) = team._engines
        with pytest.raises(RunError, match=r"Gave up waiting for a miracle after 0.1 s"):
            wait_for("a miracle", [engine.watch.remote()], 0.1)
        wait_for("the pause", [engine.begin_update.remote(False)], 60)
        ray.kill(engine)
        sending = [learner.send_weights.remote(2) for learner in team._learners]
        with pytest.raises(RunError, match=r"died during the sync.*EngineActor"):
            team._wait("the sync", sending)
