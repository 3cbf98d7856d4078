"""Scoring responses that are given as text, with the real scorer."""

import asyncio
import json
import pickle
from contextlib import closing

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from grpo_core.common.rollouts import Completion, Prompt
from grpo_core.config.rewards import RewardConfig
from grpo_core.rewards.scorer import Scorer, prepare_scoring

# One token for each byte.
TOKENIZER = Tokenizer(
    models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
)
TOKENIZER.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
TOKENIZER.decoder = decoders.ByteLevel()


def prompt(truths=(), **columns):
    truths = dict(truths)
    return Prompt("id", np.zeros(1, np.int32), tuple(truths), tuple(truths.values()), json.dumps(columns))


def completion(text, finish_reason="stop"):
    tokens = np.array(TOKENIZER.encode(text).ids, np.int32)
    return Completion(tokens, np.zeros(len(tokens), np.float32), np.zeros_like(tokens), finish_reason)


def prepare(datasets=("",), **settings):
    return prepare_scoring(
        RewardConfig(**{"num_reward_workers": 1, **settings}), datasets, TOKENIZER.to_str()
    )


def open_scorer(spec):
    return closing(Scorer(pickle.loads(pickle.dumps(spec))))


def score(scorer, row, *responses):
    return asyncio.run(scorer.score(row, [completion(response) for response in responses]))


def rewards(scores):
    return [one.reward for one in scores]
