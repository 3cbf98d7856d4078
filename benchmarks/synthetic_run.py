"""A run folder of made-up rollouts that compress no better than real ones.

Tokens are independent draws from a Zipf law over the whole vocabulary, so no phrase repeats as it does in
real text. Logprobs are float32 and peaked: most are near 0, but with random digits. No prompt is used twice.
"""

import json
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from grpo_core.algorithm.filters import filter_group
from grpo_core.algorithm.metrics import batch_metrics, evaluation_metrics
from grpo_core.common.rollouts import Completion, Group, Prompt, Score, Slot
from grpo_core.config import RunConfig
from grpo_core.store.folder import RunFolder
from grpo_core.store.log import Footer
from grpo_core.store.metrics import MetricsTable, read_rows
from grpo_core.store.record import RunRecord
from grpo_core.store.schema import to_table

PROMPTS, SAMPLES, MAX_TOKENS = 125, 8, 1024
EVALUATE_EVERY = 50
REAL_RUN = Path(__file__).parents[1] / "tests/format_2/run"


class Inventor:
    def __init__(self, tokenizer: Tokenizer, seed: int = 0) -> None:
        self._tokenizer, self._random = tokenizer, np.random.default_rng(seed)
        # A BPE vocabulary lists its tokens roughly by frequency, after the 256 bytes.
        weights = 1 / np.arange(3, tokenizer.get_vocab_size() - 300)
        self._text = (300 + self._random.choice(len(weights), 2**24, p=weights / weights.sum())).astype("i4")

    def group(self, position: int, step: int, skill: float) -> Group:
        random = self._random
        tokens_P, answer = self._tokens(random.integers(40, 160)), random.integers(1000)
        messages = [{"role": "user", "content": self._tokenizer.decode(tokens_P.tolist())}]
        columns = json.dumps({"messages": messages})
        prompt = Prompt(random.bytes(8).hex(), tokens_P, ("gsm8k",), (str(answer),), columns)
        solved_G = random.random(SAMPLES) < random.beta(4 * skill, 4 * (1 - skill))
        completions = [self._completion(answer + (not solved), step) for solved in solved_G]
        scores = [Score(r, {"verifiable": r, "verifier/gsm8k": r}) for r in (10.0 * solved_G).tolist()]
        return Group(Slot(0, position), prompt, tuple(completions), tuple(scores), *random.random(2))

    def _tokens(self, count: int) -> np.ndarray:
        return self._text[self._random.integers(len(self._text), size=count)]

    def _completion(self, answer: int, step: int) -> Completion:
        random = self._random
        ending = self._tokenizer.encode(f" So the answer is {answer}", add_special_tokens=False).ids
        tokens_T = np.append(self._tokens(int(random.lognormal(5.15, 0.6))), ending)[:MAX_TOKENS].astype("i4")
        length = len(tokens_T)
        margins_T = random.gamma(1.2, 4.0, length)  # of the likeliest token's logit over all the others
        logprobs_T = -np.log((1 + np.exp(-margins_T)).astype("f4"))
        missed_T = random.random(length) > np.exp(logprobs_T)
        logprobs_T[missed_T] -= margins_T[missed_T] + random.exponential(1.0, missed_T.sum())
        versions_T = np.maximum(step - 1 - (np.arange(length) < random.integers(300)), 0).astype("i4")
        return Completion(tokens_T, logprobs_T, versions_T, "length" if length == MAX_TOKENS else "stop")


def write_run(url: str, samples: int, tokenizer: Tokenizer) -> None:
    steps = samples // (PROMPTS * SAMPLES)
    config = RunConfig().with_settings(
        {
            "num_unique_prompts_rollout": PROMPTS,
            "num_samples_per_prompt_rollout": SAMPLES,
            "response_length": MAX_TOKENS,
            "total_episodes": samples,
            "filter_zero_std_samples": False,  # so that the traces hold every sample too
        }
    )
    folder, settings, inventor = RunFolder(url), config.model_dump(mode="json"), Inventor(tokenizer)
    folder.storage.write("tokenizer/tokenizer.json", tokenizer.to_str().encode())
    table = MetricsTable(folder.storage)
    for step in range(steps):
        positions, skill = range(step * PROMPTS, (step + 1) * PROMPTS), 0.2 + 0.5 * step / steps
        groups = [filter_group(inventor.group(at, step, skill), config.filters) for at in positions]
        metrics = batch_metrics(groups, step, config.sizes, config.rewards)
        folder.rollouts.commit(step, to_table(step, groups, steps * PROMPTS), Footer(settings, metrics))
        table.record(step, metrics)
    folder.write_record(RunRecord.model_validate({"settings": settings}))


def add_the_rest(url: str, tokenizer: Tokenizer) -> None:
    """What training adds to the rollouts: evaluations, and as noise each other metric that a real run has."""
    folder, inventor, random = RunFolder(url), Inventor(tokenizer, seed=1), np.random.default_rng(1)
    config, steps, table = (
        folder.require_record().config,
        folder.rollouts.steps(),
        MetricsTable(folder.storage),
    )
    real = {name for row in read_rows(RunFolder(str(REAL_RUN)).storage) for name in row} - {"step"}
    lacking = sorted(name for name in real - set(table.row(0)) if not name.startswith("eval/"))
    rows = {step: dict(zip(lacking, random.random(len(lacking)), strict=True)) for step in steps}
    for step in steps[::EVALUATE_EVERY]:
        groups = [inventor.group(at, step, 0.2 + 0.5 * step / len(steps)) for at in range(PROMPTS)]
        rows[step] |= evaluation_metrics(groups, config.rewards.full_score)
        samples = to_table(step, [filter_group(group, config.filters) for group in groups], PROMPTS)
        folder.evaluations.commit(step, samples, Footer(config.model_dump(mode="json"), {}))
    table.record_all(rows)
