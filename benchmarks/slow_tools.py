"""Sampled tokens per second when an environment takes a second to answer, over the same with an instant one.

    python benchmarks/slow_tools.py --model_name_or_path Qwen/Qwen3-0.6B --per_turn_max_tokens 256

Other flags are those of `grpo train`. As in a run, (async_steps + 1) x num_unique_prompts_rollout groups are
in flight. Every turn has its full length. One engine and the runner share this process, and nothing trains.
"""

import argparse
import asyncio
import itertools
import json
import time
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from grpo_core import RunConfig
from grpo_core.cluster.probing import describe_gpu
from grpo_core.common.rollouts import Prompt
from grpo_core.config.loading import load_config
from grpo_core.engines.interface import Engine, Request
from grpo_core.engines.starting import start_engine
from grpo_core.envs.rows import Setup
from grpo_core.envs.toolbox import Toolbox
from grpo_core.learner.pretrained import resolve_model
from grpo_core.models.shape import ModelShape
from grpo_core.planning.hardware import Hardware
from grpo_core.planning.plan import plan
from grpo_core.sampling.episode import EpisodeRunner
from grpo_core.sampling.episode_setup import prepare_episodes

DEFAULTS = {"num_unique_prompts_rollout": 16, "num_samples_per_prompt_rollout": 16, "async_steps": 3}
DEFAULTS |= {"max_steps": 4, "per_turn_max_tokens": 256, "response_length": 1200}


class Waiting:
    def reset(self, seconds: float) -> None:
        self._seconds = seconds

    def respond(self, text: str) -> str:
        time.sleep(self._seconds)
        return "go on"


async def speed(
    config: RunConfig, engine: Engine, runner: EpisodeRunner, delay: float, window: float
) -> float:
    """Counted over `window` seconds, after half as long to fill the engine."""
    sampling, seeds = config.sampling, itertools.count()

    async def keep_sampling() -> None:
        setup = Setup({"waiting": {"seconds": delay}}, []).to_json()
        while True:
            seed = next(seeds)
            tokens_P = np.random.default_rng(seed).integers(3, 40, 32, dtype=np.int32)
            request = Request(tokens_P, sampling.num_samples_per_prompt_rollout, sampling.response_length)
            await runner.rollout(
                engine.generate, Prompt("", tokens_P, (), (), setup=setup), replace(request, seed=(seed,))
            )

    groups = (sampling.async_steps + 1) * sampling.num_unique_prompts_rollout
    sampling = asyncio.gather(*(keep_sampling() for _ in range(groups)))
    await asyncio.sleep(window / 2)
    before, started = engine.sampled_tokens, time.monotonic()
    await asyncio.sleep(window)
    rate = (engine.sampled_tokens - before) / (time.monotonic() - started)
    sampling.cancel()
    with suppress(asyncio.CancelledError):
        await sampling
    return rate


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--window", type=float, default=60, help="seconds that each rate is counted over")
    options, flags = parser.parse_known_args()
    overrides = DEFAULTS | {"tools": [f"{__file__}:Waiting"]}
    config = load_config(None, flags, overrides=overrides, required=["model_name_or_path"])
    source = resolve_model(config.model)
    spec = prepare_episodes(config, Toolbox(config.tools), frozenset(["waiting"]), source.tokenizer())
    on_gpu, runner = torch.cuda.is_available(), EpisodeRunner(spec)
    shape = ModelShape.of(source.hf_config().get_text_config())
    hardware = (
        Hardware(2, describe_gpu("0")) if on_gpu else Hardware(0)
    )  # with two, the engine has a GPU to itself
    engine = await start_engine(config, source, shape, plan(config, shape, hardware))
    try:
        instant, slow = [await speed(config, engine, runner, delay, options.window) for delay in (0, 1)]
    finally:
        await runner.close()
        engine.close()
    print(
        json.dumps({"instant": round(instant), "one_second": round(slow), "ratio": round(slow / instant, 3)})
    )


if __name__ == "__main__":
    asyncio.run(main())
