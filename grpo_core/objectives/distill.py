"""Distillation: engines read conversations, and their likeliest tokens are stored for a student's SFT."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from grpo_core.common.errors import InputError
from grpo_core.config import RunConfig
from grpo_core.objectives.base import Metrics, Workers
from grpo_core.objectives.supervised import Supervised, examples_of_step
from grpo_core.store.examples import example_samples, teacher_columns, with_columns


class Distill(Supervised):
    @classmethod
    def check_tokenizer(cls, config: RunConfig, tokenizer: Any) -> None:
        if config.supervised.distill_top_k > len(tokenizer):
            name = config.model.model_name_or_path
            raise InputError(f"--distill_top_k is more than the {len(tokenizer)} tokens of {name}.")

    def load_batch(self, step: int, workers: Workers) -> Metrics:
        table = examples_of_step(self.config, self.inputs.examples, step)
        tops = workers.top_tokens(step, example_samples(table))
        self._commit(step, with_columns(table, teacher_columns(tops)))
        mass_T = np.concatenate([np.exp(logprobs_TK).sum(axis=1) for _, logprobs_TK in tops])
        return self.folder.rollouts.footer(step).metrics | {"teacher/top_k_mass": float(mass_T.mean())}

    def summary(self, metrics: Mapping[str, float]) -> str:
        top_k = self.config.supervised.distill_top_k
        return f"the top {top_k} hold {metrics['teacher/top_k_mass']:.1%} of the probability"
