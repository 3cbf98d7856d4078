"""Small run folders, written by the store's own code from responses given as text."""

import json
import zlib
from functools import cache

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from grpo_core import RunConfig
from grpo_core.algorithm.filters import filter_group
from grpo_core.common.rollouts import Completion, Group, Prompt, Score, Slot
from grpo_core.store.folder import RunFolder
from grpo_core.store.log import Footer
from grpo_core.store.metrics import MetricsTable
from grpo_core.store.record import RunRecord
from grpo_core.store.schema import to_table

END = "<|end|>"
HOSTILE = '</script><script>window.ran = 1</script><img src=x onerror="window.ran = 1"><!-- $data &amp; é😀'


@cache
def tokenizer():
    """One token per byte, so any text can be written, and some characters take several tokens."""
    vocabulary = {byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    built = Tokenizer(models.BPE(vocabulary, []))
    built.pre_tokenizer, built.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    built.add_special_tokens([END])
    return built


def encode(text):
    return np.array(tokenizer().encode(text).ids, np.int32)


def completion(text, finish="stop", versions=(0,)):
    """`versions` share the tokens equally."""
    tokens = encode(text + END * (finish == "stop"))
    logprobs = (
        -np.random.default_rng(zlib.crc32(text.encode())).exponential(0.5, len(tokens)).astype(np.float32)
    )
    versions_T = np.array(versions, np.int32)[np.arange(len(tokens)) * len(versions) // len(tokens)]
    return Completion(tokens, logprobs, versions_T, finish)


def episode(call, output, answer, turn_reward=0.0, versions=(0,)):
    """A call, the tool's output and an answer."""
    whole = completion(f"{call}[{output}]{answer}", versions=versions)
    start, end = len(encode(call)), len(encode(f"{call}[{output}]"))
    mask = np.ones(len(whole.tokens_T), bool)
    mask[start:end] = False
    made = {"name": "add", "output": output, "seconds": 0.25, "reward": turn_reward, "success": True}
    turns = [
        {"start": 0, "sampled_end": start, "generation_seconds": 1.5, "calls": [made]},
        {"start": end, "sampled_end": len(mask), "generation_seconds": 2, "calls": []},
    ]
    info = json.dumps({"num_calls": 1, "tool_outputs": output, "turn_rewards": [turn_reward], "turns": turns})
    logprobs = np.where(mask, whole.logprobs_T, 0)
    return Completion(whole.tokens_T, logprobs, whole.policy_versions_T, "stop", mask, (turn_reward,), info)


def group(question, *samples, truth="7", dataset="gsm8k"):
    """A sample is a response and its reward. Text in place of the reward is an error."""
    columns = json.dumps({"messages": [{"role": "user", "content": question}]})
    datasets, truths = ((dataset,), (truth,)) if dataset else ((), ())
    prompt = Prompt(f"{zlib.crc32(question.encode()):08x}", encode(question + END), datasets, truths, columns)
    completions = tuple(completion(one) if isinstance(one, str) else one for one, _ in samples)
    scores = [Score(None, error=r) if isinstance(r, str) else Score(r, {"verifiable": r}) for _, r in samples]
    return Group(Slot(0, 0), prompt, completions, tuple(scores))


class Writer:
    def __init__(self, url, **settings):
        self.folder = RunFolder(str(url))
        self.url = self.folder.url
        output_dir, _, _ = self.url.rpartition("/")
        self.config = RunConfig().with_settings({"output_dir": output_dir, "run_name": "run"} | settings)
        record = {"settings": self.config.model_dump(mode="json"), "start_time": "2030-01-02T03:04:05+00:00"}
        self.folder.write_record(RunRecord.model_validate(record | {"git_commit": "abc123"}))
        self.folder.storage.write("tokenizer/tokenizer.json", tokenizer().to_str().encode())
        self._steps = 0

    def step(self, *groups, metrics=None, **footer):
        self._commit(self.folder.rollouts, self._steps, groups, footer)
        if metrics:
            MetricsTable(self.folder.storage).record(self._steps, metrics)
        self._steps += 1
        return self

    def evaluation(self, *groups):
        self._commit(self.folder.evaluations, self._steps, groups, {})
        return self

    def _commit(self, log, step, groups, footer):
        placed = [
            Group(Slot(step, i), one.prompt, one.completions, one.scores) for i, one in enumerate(groups)
        ]
        table = to_table(step, [filter_group(one, self.config.filters) for one in placed], epoch_size=1000)
        log.commit(step, table, Footer(self.config.model_dump(mode="json"), {}, **footer))


def small_run(url, **settings):
    """Prompts that are always, never, newly and no longer solved, with a cut-off answer and an episode."""
    cut_off = completion("7 and", finish="length")
    return (
        Writer(url, **settings)
        .evaluation(group("held out", ("1", 0.0), ("2", 0.0)))
        .step(
            group("always", ("7", 10.0), ("so 7", 10.0)),
            group("never", ("1", 0.0), ("2", 0.0)),
            group("newly", ("3", 0.0), ("4", 0.0)),
            group("lost", ("7", 10.0), ("5", 0.0), (cut_off, 10.0)),
            metrics={"scores": 5.0, "time/total": 4.0, "time/training": 3.0},
        )
        .step(
            group("always", ("7", 10.0), ("7", 10.0)),
            group("newly", (episode("add(3, 4)", "seven", "It is 7", versions=(0, 1)), 10.0), (HOSTILE, 0.0)),
            group("lost", ("6", 0.0), ("8", 0.0)),
            metrics={"scores": 6.0, "time/total": 6.0, "time/training": 2.0, "objective/kl2_avg": 0.01},
        )
        .evaluation(group("held out", ("7", 10.0), ("2", 0.0)))
    )
