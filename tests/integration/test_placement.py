"""Who gets which GPU, on a real Ray cluster that is told it has five."""

import os
from contextlib import closing

import pytest
import ray

from grpo_core import RunConfig, RunError
from grpo_core.cluster.actors import LearnerActor, ScorerActor
from grpo_core.cluster.choosing import connect_and_choose
from grpo_core.cluster.placement import rank_order, reserve
from grpo_core.cluster.shell import spawn
from grpo_core.cluster.startup import connect
from grpo_core.cluster.supervisor import Supervisor, WorkerManager
from grpo_core.config.run_config import ModelConfig
from grpo_core.models.shape import shape_at_hand

pytestmark = pytest.mark.slow

SHAPE = shape_at_hand(ModelConfig(model_name_or_path="Qwen/Qwen3-1.7B"))


@pytest.fixture(scope="module", autouse=True)
def five_gpus():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 5}')
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        with connect(None):
            yield


def visible_gpus(**settings):
    """Of each learner, and then each engine."""

    class Probe:
        def devices(self):
            return os.environ["CUDA_VISIBLE_DEVICES"].split(",")

    with reserve(RunConfig().with_settings(settings), SHAPE, with_engines=True) as placement:
        probes = [spawn(Probe, options) for options in placement.learners + placement.engines]
        return ray.get([probe.devices.remote() for probe in probes], timeout=120)


def test_learners_and_tensor_parallel_engines_get_gpus_of_their_own():
    devices = visible_gpus(num_learners_per_node=[2, 1], vllm_tensor_parallel_size=2)
    assert list(map(len, devices)) == [1, 1, 1, 2]
    assert len({gpu for own in devices for gpu in own}) == 5


def test_ranks_follow_their_gpus_in_whatever_order_ray_gave_those_out():
    config = RunConfig().with_settings({"num_learners_per_node": [3]})
    with reserve(config, SHAPE, with_engines=False) as placement:
        learners = [spawn(LearnerActor, place, config, True) for place in placement.learners]
        places = ray.get([learner.location.remote() for learner in learners], timeout=120)[::-1]
    gpus = [int(places[index][1]) for index in rank_order(places)]
    assert gpus == sorted(set(gpus))
    assert rank_order([("b", "10"), ("a", "0"), ("b", "9")]) == [2, 0, 1]


def test_single_gpu_mode_puts_both_on_the_same_one():
    learner, engine = visible_gpus(single_gpu_mode=True)
    assert learner == engine


@pytest.mark.long
def test_shared_gpus_each_hold_one_learner_and_one_engine():
    devices = visible_gpus(share_gpus=True, num_learners_per_node=[3], vllm_num_engines=3)
    assert devices[:3] == devices[3:]
    assert len({gpu for (gpu,) in devices}) == 3


def test_a_run_that_joins_takes_only_what_it_needs_and_waits_for_what_it_was_given(caplog):
    with connect_and_choose(RunConfig(), SHAPE, with_engines=True) as split:
        assert (split.layout.gpus, split.layout.shared) == (1, True)
    counts = {"num_learners_per_node": [3], "vllm_num_engines": 3, "resource_timeout": 0.5}
    with (
        pytest.raises(RunError, match=r"needs 6 GPUs.*after 0.5 s.*of 5"),
        connect_and_choose(RunConfig().with_settings(counts), SHAPE, with_engines=True) as split,
        reserve(split.config, SHAPE, with_engines=True),
    ):
        pass
    assert "grow from 5 GPUs to 6" in caplog.text


def test_the_start_goes_on_without_an_engine_that_finds_no_place(caplog):
    def hire():
        return [spawn(ScorerActor, {"num_gpus": 6})]

    with closing(Supervisor(RunConfig().with_settings({"resource_timeout": 0.5}).cluster)) as supervisor:
        post = WorkerManager(supervisor, "engine 1", hire, print, print, can_wait=lambda: True)
        post.open()
        post.await_start()
        assert post.ready is None
    assert "Going on without it" in caplog.text
