"""A private Ray cluster on a machine whose cards are described to it."""

import logging
import os

import pytest
import ray

from grpo_core import InputError, RunConfig
from grpo_core.cluster import choosing
from grpo_core.cluster.placement import reserve
from grpo_core.cluster.shell import spawn
from grpo_core.models.shape import shape_at_hand
from grpo_core.planning.hardware import GIB, Gpu

pytestmark = [pytest.mark.slow, pytest.mark.long]


def describe(monkeypatch, cards, usable):
    monkeypatch.setattr(choosing, "visible_gpus", lambda: cards)
    monkeypatch.setattr(choosing, "free_host_bytes", lambda: 256 * GIB)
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
