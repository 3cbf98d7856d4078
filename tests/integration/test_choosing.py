"""A private Ray cluster on a machine whose cards are described to it."""

import logging
import os
from concurrent.futures import Future
from contextlib import closing, nullcontext
from types import SimpleNamespace

import pytest
import ray

from grpo_core import InputError, RunConfig
from grpo_core.cluster import choosing, head_start, workers
from grpo_core.cluster.actor_group import WorkerGroup
from grpo_core.cluster.actors import EngineActor, LearnerActor
from grpo_core.cluster.placement import reserve
from grpo_core.cluster.shell import spawn
from grpo_core.cluster.sync import WeightSync
from grpo_core.models.shape import shape_at_hand
from grpo_core.planning.hardware import GIB, Gpu

pytestmark = [pytest.mark.slow, pytest.mark.long]


def describe(monkeypatch, cards, usable):
    for module in (choosing, head_start):
        monkeypatch.setattr(module, "visible_gpus", lambda: cards)
        monkeypatch.setattr(module, "free_host_bytes", lambda: 256 * GIB)
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", f'{{"GPU": {usable}}}')
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_the_actors_are_given_the_idle_gpus_and_no_other(monkeypatch, caplog):
    class Probe:
        def devices(self):
            return os.environ["CUDA_VISIBLE_DEVICES"]

    caplog.set_level(logging.INFO, "grpo")
    describe(monkeypatch, {"0": Gpu(50 * GIB, taken_bytes=30 * GIB), "1": Gpu(), "3": Gpu()}, usable=2)
    config = RunConfig().with_settings({"model_name_or_path": "Qwen/Qwen3-1.7B"})
    shape = shape_at_hand(config.model)
    with (
        choosing.connect_and_choose(config, shape, with_engines=True) as split,
        reserve(split.config, shape, with_engines=True) as placement,
    ):
        probes = [spawn(Probe, options) for options in placement.learners + placement.engines]
        assert set(ray.get([probe.devices.remote() for probe in probes], timeout=120)) == {"1", "3"}
    assert "30.0 GiB of GPU 0, so the run leaves it alone" in caplog.text
    assert "CUDA_VISIBLE_DEVICES" not in os.environ


def test_a_run_that_does_not_fit_the_free_part_of_its_one_gpu_is_told_what_would(monkeypatch):
    describe(monkeypatch, {"0": Gpu(22 * GIB, taken_bytes=58 * GIB)}, usable=1)
    config = RunConfig().with_settings({"model_name_or_path": "Qwen/Qwen3-8B"})
    with (
        pytest.raises(InputError, match=r"(?s)has 22\.0 free.*any one of.*--use_peft --load_in_4bit"),
        choosing.connect_and_choose(config, shape_at_hand(config.model), with_engines=True),
    ):
        pass


def test_with_a_choice_of_gpus_there_is_no_head_start(monkeypatch):
    describe(monkeypatch, {"0": Gpu(), "1": Gpu()}, usable=2)
    with closing(head_start.HeadStart()) as early:
        early.begin(RunConfig(), with_engines=True)
        assert not (ray.is_initialized() or early.spares)


def test_actors_with_a_head_start_see_the_one_gpu_and_the_plan_is_for_that_card(monkeypatch):
    describe(monkeypatch, {"3": (card := Gpu(70 * GIB))}, usable=1)
    config = RunConfig().with_settings({"model_name_or_path": "Qwen/Qwen3-1.7B", "engine": "builtin"})
    inputs, objective = SimpleNamespace(shape=shape_at_hand(config.model)), config.objective
    setup = SimpleNamespace(config=config, inputs=inputs, objective=objective)
    monkeypatch.setattr(workers, "workers_on", lambda setup, placement: nullcontext(placement))

    with closing(head_start.HeadStart()) as early:
        early.begin(config, with_engines=True)
        with workers.start_workers(setup, head_start=early) as placement:
            spares = [placement.spares[shell] for shell in (LearnerActor, EngineActor)]
            calls = [one.__ray_call__.remote(lambda _: os.environ["CUDA_VISIBLE_DEVICES"]) for one in spares]
            assert ray.get(calls, timeout=300) == ["3", "3"]
            planned = workers._planner(setup, placement).plan
            assert planned.layout.shared and planned.hardware.gpu == card

            # An engine's replacement has a place in Ray, and must still get this learner's weights.
            actors = (spares[0], spawn(EngineActor, placement.engines[0]))
            learner, engine = (WorkerGroup("", [one], config.cluster, Future()) for one in actors)
            sync = SimpleNamespace(_is_shared=True)
            assert WeightSync._senders(sync, "a sync", learner, [engine]) == [(actors[0], [actors[1]])]
        assert not ray.is_initialized()
