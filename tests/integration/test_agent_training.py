"""An agent of the Agents SDK on a real engine, through the scorer and the log to the gradient."""

import asyncio
from contextlib import closing

import numpy as np
import pytest
import torch
from support import learning, tiny
from support.agents import SHOPPER, Theatre, calling_model, turns_of, turns_sampled
from support.episodes import info

from grpo_core.algorithm.filters import filter_group
from grpo_core.common.rollouts import Group, Prompt, Slot
from grpo_core.config.hardware import EngineConfig
from grpo_core.engines.builtin import BuiltinEngine
from grpo_core.engines.interface import EngineSpec
from grpo_core.planning.memory import EngineMemory
from grpo_core.rewards.scorer import Scorer, prepare_scoring
from grpo_core.store.folder import RunFolder
from grpo_core.store.log import Footer
from grpo_core.store.schema import SAMPLE_COLUMNS, to_table, trained_samples

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_rank")]

GROUPS, SAMPLES, TEMPERATURE = 4, 4, learning.BASE["temperature"]
PROMPT = Prompt("id", np.empty(0, np.int32), (), ())


async def start_engine(kind, folder):
    spec = EngineSpec(str(folder), "float32", max_length=512, max_samples=64)
    if kind == "builtin":
        return BuiltinEngine(spec, torch.device("cpu"))
    from grpo_core.engines.vllm.engine import VllmEngine

    return VllmEngine(spec, EngineConfig(vllm_enforce_eager=True), EngineMemory(0.02, 2**26))


async def scored_groups(theatre, engine):
    tokenizer_json = theatre.tokenizer.backend_tokenizer.to_str()
    spec = prepare_scoring(theatre.config.rewards, [""], tokenizer_json, environment_rewards=True)
    playing = [theatre.group("", engine.generate, SAMPLES, number=number) for number in range(GROUPS)]
    with closing(Scorer(spec)) as scorer:
        return [
            Group(Slot(0, number), PROMPT, tuple(episodes), tuple(await scorer.score(PROMPT, episodes)))
            for number, episodes in enumerate(await asyncio.gather(*playing))
        ]


def plain_gradient(model, sampled, filtered):
    """Each call that the engine answered, on its own. Every episode weighs the same."""
    losses = []
    for number, group in enumerate(filtered):
        for sample, advantage in enumerate(group.advantages_G):
            calls = [pair for pair in sampled if pair[0].seed[:2] == (number, sample)]
            parts = [tiny.logprobs(model, asked.prompt_P, one.tokens_T, TEMPERATURE) for asked, one in calls]
            losses.append(-advantage * torch.cat(parts).mean())
    torch.stack(losses).mean().backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("kind", ["builtin", pytest.param("vllm", marks=pytest.mark.long)])
def test_the_sampled_ids_are_stored_and_give_the_gradient_of_each_call_alone(kind, tmp_path, importing_vllm):
    model, tokenizer = calling_model(tmp_path / "model", "add", [{"a": a} for a in range(8)], head_scale=1.5)
    settings = {"response_length": 5, "temperature": TEMPERATURE, "filter_zero_std_samples": False}
    with closing(Theatre(tmp_path, SHOPPER, tokenizer, "shopper", **settings)) as theatre:
        with importing_vllm():
            engine = theatre.run(start_engine(kind, tmp_path / "model"))
        with closing(engine):
            groups = theatre.run(scored_groups(theatre, engine))
    filtered = [filter_group(group, theatre.config.filters) for group in groups]
    log = RunFolder(str(tmp_path / "run")).rollouts
    log.commit(0, to_table(0, filtered, GROUPS), Footer({}, {}))
    samples = trained_samples(log.read(0, SAMPLE_COLUMNS)[0])

    assert [score.error for group in groups for score in group.scores] == [None] * GROUPS * SAMPLES
    stored = turns_of((sample.prompt_P, sample.response_T, sample.loss_mask_T) for sample in samples)
    assert stored == turns_sampled(theatre.sampled)
    for group in groups:  # Each API, streamed or not, went on from a tool call in one sequence.
        assert any(len(info(episode.segments[0])["turns"]) > 1 for episode in group.completions)
        assert {len(one.segments) for one in group.completions if not one.agent.failure} <= {3}

    expected, work = plain_gradient(model, theatre.sampled, filtered), []
    for split in ({"pack_length": 4000}, {"pack_length": 232}, {"share_prompts": False}):
        state = learning.state(str(tmp_path / "model"), loss_denominator="sample", **split)
        got, metrics = learning.gradient(state, samples)
        assert learning.relative_error(got, expected) < 1e-3
        assert metrics["debug/vllm_vs_local_logprob_diff_max"] < 1e-3
        assert metrics["learner_loss_tokens"] == sum(len(one.tokens_T) for _, one in theatre.sampled)
        work.append(metrics["learner_row_tokens"])
    assert work[0] < 0.7 * work[2]
