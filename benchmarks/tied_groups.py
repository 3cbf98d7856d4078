"""What `skip_tied_prompts` saves, in steps and sampled tokens to a held-out score.

    python benchmarks/tied_groups.py --variants "" "--skip_tied_prompts true" "--active_sampling true"

A tiny model learns by GRPO to sort digits. It was taught from examples that often only copy them, the more
often the lower the first digit, so it starts nearly always right on some lists and wrong on others. The
sampler, the built-in engine and the learner run in turn, on one core. Other flags are those of `grpo train`.
Each run prints a line of JSON, and so does each variant.
"""

import argparse
import asyncio
import json
import random
import shlex
import tempfile
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from olmo_core.distributed import parallel
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from grpo_core.common.rollouts import Completion, Prompt, Score
from grpo_core.config import RunConfig
from grpo_core.config.loading import load_config
from grpo_core.engines.starting import start_engine
from grpo_core.learner.learner import Learner, join_ranks
from grpo_core.models.shape import shape_of
from grpo_core.models.source import ModelSource
from grpo_core.objectives.grpo_update import UPDATE
from grpo_core.planning.hardware import Hardware
from grpo_core.planning.plan import plan
from grpo_core.sampling.evaluation import evaluate
from grpo_core.sampling.producer import GroupProducer
from grpo_core.sampling.sampler import Sampler, SamplingRound
from grpo_core.store.folder import RunFolder
from grpo_core.weights.process_groups import host_store
from grpo_core.weights.transports import WeightSender

COLON, STOP = 10, 11  # a digit is its own token
LENGTHS, HELD_OUT, TEACHING_STEPS = range(4, 11), 400, 600
TOO_LONG = range(16, 17)  # for `response_length`, with the stop token
CPU = torch.device("cpu")
SETTINGS = {"max_prompt_token_length": 17, "response_length": 16, "verification_reward": 1, "async_steps": 0}
SETTINGS |= {"learning_rate": 1e-4, "lr_scheduler_type": "constant", "max_train_steps": 60}
SETTINGS |= {"advantage_normalization_type": "standard", "local_eval_every": 10, "eval_pass_at_k": 2}


def teach(folder: Path) -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=STOP + 1, eos_token_id=STOP, **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    for step in range(TEACHING_STEPS):
        optimizer.param_groups[0]["lr"] = 2e-3 * (1 - step / TEACHING_STEPS)
        loss = torch.zeros(())
        for length in torch.randint(LENGTHS.start, LENGTHS.stop, (4,)).tolist():
            digits_BL, colon_B1 = torch.randint(10, (8, length)), torch.full((8, 1), COLON)
            sorts_B1 = torch.rand(8, 1) < torch.sigmoid(digits_BL[:, :1] - 5.5)
            answers_BL = torch.where(sorts_B1, digits_BL.sort().values, digits_BL)
            tokens_BS = torch.cat([digits_BL, colon_B1, answers_BL, colon_B1 + 1], dim=1)
            loss += model(tokens_BS, labels=tokens_BS.index_fill(1, torch.arange(length + 1), -100)).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    words = models.BPE({word: token for token, word in enumerate("0123456789:.")}, [])
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), eos_token=".").save_pretrained(folder)


def distinct_prompts(count: int, lengths: range) -> list[Prompt]:
    chance, lists = random.Random(0), dict[tuple[int, ...], None]()
    while len(lists) < count:
        lists[tuple(chance.choices(range(10), k=chance.choice(lengths)))] = None
    return [Prompt(str(digits), np.array([*digits, COLON], np.int32), (), ()) for digits in lists]


async def score(prompt: Prompt, completions: Sequence[Completion], *_: Any) -> list[Score]:
    answer = [*sorted(prompt.tokens_P[:-1]), STOP]
    return [Score(float(one.tokens_T.tolist() == answer)) for one in completions]


async def train(config: RunConfig, folder: RunFolder, prompts: list[Prompt]) -> list[dict[str, float]]:
    """Returns a point for each evaluation."""
    source, loop = ModelSource(config.model.model_name_or_path), asyncio.get_running_loop()
    planned = plan(config, shape := shape_of(source.hf_config()), Hardware(0))
    parallel._WORLD_MESH = None  # OLMo-core allows a process only one
    learner = Learner(config, UPDATE, source, folder, CPU, planned)
    engine = await start_engine(config, source, shape, planned)
    producer = GroupProducer([engine.generate], score)
    sampler = Sampler(config, prompts[HELD_OUT:], (STOP,), producer, folder.rollouts)

    def send(version: int) -> None:
        def deliver(_: int, message: bytes) -> Any:
            return asyncio.run_coroutine_threadsafe(engine.receive(message), loop)

        learner.send(version, WeightSender("cpu", learner.bucket_buffer(), deliver, [1], "127.0.0.1").send)

    curve, steps = [], list[dict[str, float]]()
    for step in range(config.sizes.steps):
        await sampler.advance(step)
        number = 0
        while await sampler.filter(SamplingRound(step, number)):
            number += 1
        steps.append(learner.train(step))
        await engine.begin_update(drain=False)
        await asyncio.to_thread(send, step + 1)
        await engine.finish_update(step + 1)
        if (step + 1) % config.evaluation.local_eval_every == 0:
            held_out = await evaluate(
                producer, prompts[:HELD_OUT], step + 1, (STOP,), config, folder.evaluations
            )
            point = {"steps": step + 1, "score": held_out["eval/scores"]}
            point["sampled"] = sum(one["batch/generated_tokens"] for one in steps)
            point["trained"] = sum(one["learner_loss_tokens"] for one in steps)
            curve.append(point | {"tied": round(fmean(one["batch/tied_share"] for one in steps), 3)})
    engine.close()
    return curve


def summarise(curves: list[list[dict[str, float]]], target: float) -> dict[str, Any]:
    """Where the mean of the seeds' curves crosses the target, between two evaluations, and where it ends."""
    mean = [
        {name: fmean(one[name] for one in points) for name in points[0]}
        for points in zip(*curves, strict=True)
    ]
    at_target = None
    if after := next((index for index, point in enumerate(mean) if point["score"] >= target), None):
        first, second = mean[after - 1], mean[after]
        share = (target - first["score"]) / (second["score"] - first["score"])
        at_target = {name: round(first[name] + share * (second[name] - first[name]), 3) for name in first}
    return {
        "at_target": at_target,
        "at_end": mean[-1],
        "final_scores": [curve[-1]["score"] for curve in curves],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--variants", nargs="+", default=[""], help="each is some flags, as one word")
    parser.add_argument("--prompts", type=int, default=160, help="to train on")
    parser.add_argument("--hopeless", type=int, default=0, help="further prompts, which always score 0")
    parser.add_argument("--target", type=float, default=0.7)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    options, flags = parser.parse_known_args()
    torch.set_num_threads(1)
    _store, address = host_store("127.0.0.1", timedelta(minutes=1))
    join_ranks(address, 0, 1, CPU, timedelta(minutes=1))
    prompts = distinct_prompts(HELD_OUT + options.prompts, LENGTHS) + distinct_prompts(
        options.hopeless, TOO_LONG
    )
    with tempfile.TemporaryDirectory() as scratch:
        teach(model := Path(scratch, "model"))
        base = RunConfig().with_settings(SETTINGS | {"model_name_or_path": str(model)})
        for variant in options.variants:
            curves = []
            for seed in options.seeds:
                config = load_config(flags=[*flags, *shlex.split(variant), f"--seed={seed}"], base=base)
                curves.append(asyncio.run(train(config, RunFolder(tempfile.mkdtemp(dir=scratch)), prompts)))
                print(json.dumps({"variant": variant, "seed": seed, "curve": curves[-1]}), flush=True)
            print(json.dumps({"variant": variant, **summarise(curves, options.target)}), flush=True)


if __name__ == "__main__":
    main()
