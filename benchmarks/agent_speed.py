"""Sampled tokens per second of agents at the endpoint, over those of our own episodes.

    python benchmarks/agent_speed.py --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct

Other flags are those of `grpo train`. One engine, in an actor as in a run, serves the same episodes in each
way: a question and four turns of full length, with "go on" between them. `openai` is an agent on the bare
client's Chat Completions, and `agents_sdk` one of the Agents SDK, on the Responses API. Nothing trains.
"""

import argparse
import asyncio
import gc
import json
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import ray
from agent_rollouts import TURNS
from ray.actor import ActorHandle

from grpo_core import RunConfig
from grpo_core.cluster.actors import EngineActor
from grpo_core.cluster.shell import spawn
from grpo_core.cluster.startup import connect
from grpo_core.common.rollouts import Completion, Prompt
from grpo_core.config.loading import load_config
from grpo_core.engines.interface import Request
from grpo_core.envs.rows import Setup
from grpo_core.envs.toolbox import Toolbox
from grpo_core.learner.pretrained import resolve_model
from grpo_core.models.shape import ModelShape
from grpo_core.planning.hardware import Hardware
from grpo_core.planning.plan import plan
from grpo_core.sampling.agents.runner import AgentRunner
from grpo_core.sampling.chat import Chat
from grpo_core.sampling.episode import EpisodeRunner
from grpo_core.sampling.episode_setup import find_agent, prepare_agent, prepare_episodes
from grpo_core.sampling.producer import Rollout

AGENTS = Path(__file__).with_name("agent_rollouts.py")
DEFAULTS = {"num_unique_prompts_rollout": 16, "num_samples_per_prompt_rollout": 16, "async_steps": 0}
DEFAULTS |= {"max_steps": TURNS, "max_prompt_token_length": 64, "response_length": 1200}


def groups_of(config: RunConfig, chat: Chat, way: str) -> Iterator[tuple[Prompt, Request]]:
    sampling, setup = config.sampling, Setup({"listener": {}}, []).to_json()
    for number in range(sampling.num_unique_prompts_rollout):
        messages = [{"role": "user", "content": f"Tell me a long story about the number {number}."}]
        tokens_P = np.array(chat.encode(chat.prompt(messages, [], {}), is_start=True), np.int32)
        prompt = Prompt("", tokens_P, (), (), json.dumps({"messages": messages, "way": way}), setup)
        size = sampling.num_samples_per_prompt_rollout
        yield prompt, Request(tokens_P, size, sampling.response_length, seed=(number,))


async def measure(
    rollout: Rollout, engine: ActorHandle, groups: Iterable[tuple[Prompt, Request]], turn: int, rounds: int
) -> dict[str, float]:
    """All the groups run at once, and each is played `rounds` times in a row, with `turn` tokens a turn."""

    async def generate(request: Request) -> list[Completion]:
        return await engine.generate.remote(replace(request, max_tokens=turn))

    async def play(prompt: Prompt, request: Request) -> int:
        episodes = [one for _ in range(rounds) for one in await rollout(generate, prompt, request)]
        if odd := [one for one in episodes if one.error or one.earlier or one.sampled_tokens != TURNS * turn]:
            raise SystemExit(f"An episode is not one sequence of {TURNS} full turns: {odd[0]}")
        return sum(one.sampled_tokens for one in episodes)

    playing = [play(*group) for group in groups]
    started, busy = time.monotonic(), time.process_time()
    tokens = sum(await asyncio.gather(*playing))
    seconds, busy = time.monotonic() - started, time.process_time() - busy
    return {
        "tokens": tokens,
        "per_second": round(tokens / seconds),
        "sampler_cores": round(busy / seconds, 2),
    }


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--turns", type=int, nargs="+", default=[256, 64], help="tokens a turn, to compare")
    parser.add_argument("--rounds", type=int, default=2, help="times that each group is played")
    options, flags = parser.parse_known_args()
    config = load_config(None, flags, overrides=DEFAULTS, required=["model_name_or_path"])
    with_tool = config.with_settings({"tools": [f"{AGENTS}:Listener"]})
    with_agent = config.with_settings({"rollout": f"{AGENTS}:writer"})
    source = resolve_model(config.model)
    shape = ModelShape.of(source.hf_config().get_text_config())
    gpus = min(int(ray.cluster_resources().get("GPU", 0)), 1)
    engine = spawn(EngineActor, {"num_gpus": gpus})
    engine.ping.options(concurrency_group="heartbeat").remote(86400)  # or it would exit, as if orphaned
    planned = plan(with_tool, shape, Hardware(gpus))
    await engine.import_libraries.remote(config, planned.layout.engine)
    starting = engine.start.remote(config, source, shape, planned, 0)
    tokenizer = source.tokenizer()
    spec = prepare_episodes(with_tool, Toolbox(with_tool.tools), frozenset(["listener"]), tokenizer)
    own, chat = EpisodeRunner(spec), Chat(spec.chat)
    agent = AgentRunner(prepare_agent(with_agent, find_agent(with_agent.tools), tokenizer))
    ways = {"own": own.rollout, "openai": agent.rollout, "agents_sdk": agent.rollout}
    gc.set_threshold(50_000)  # as in the sampler's actor
    try:
        await starting
        for way, rollout in ways.items():  # to warm up
            await measure(rollout, engine, groups_of(config, chat, way), 2, 1)
        for turn in options.turns:
            results = {}
            for way, rollout in ways.items():
                results[way] = await measure(
                    rollout, engine, groups_of(config, chat, way), turn, options.rounds
                )
                ratio = round(results[way]["per_second"] / results["own"]["per_second"], 3)
                print(json.dumps({"turn": turn, "way": way, **results[way], "ratio": ratio}), flush=True)
    finally:
        await own.close()
        await agent.close()


if __name__ == "__main__":
    with connect(None):
        asyncio.run(main())
