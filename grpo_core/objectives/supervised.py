"""What SFT, DPO and distillation share: the data gives the responses, and a step is the next few of them."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from grpo_core.config import RunConfig
from grpo_core.data.example_set import ExampleSet
from grpo_core.data.examples import load_examples
from grpo_core.data.mixture import without_held_out
from grpo_core.data.order import epoch_order
from grpo_core.data.spans import turn_closers
from grpo_core.objectives.base import Metrics, Objective, Workers
from grpo_core.objectives.inputs import (
    Inputs,
    check_available,
    open_model,
    tokenizer_files,
    unscored_inputs,
)
from grpo_core.objectives.reference_cache import PAIRS_PER_PART
from grpo_core.store.examples import example_samples, step_table
from grpo_core.store.folder import RunFolder
from grpo_core.store.log import Footer

logger = logging.getLogger("grpo")


class Supervised(Objective):
    @classmethod
    def load_inputs(cls, config: RunConfig, earlier: RunFolder | None, has_begun: bool) -> Inputs:
        check_available(config)
        source, tokenizer, budget = open_model(config, config.objective.trains)
        cls.check_tokenizer(config, tokenizer)
        examples = load_examples(
            config.data, config.supervised, tokenizer, "train", budget.for_a_conversation
        )
        held_out = load_examples(config.data, config.supervised, tokenizer, "eval", budget.for_a_conversation)
        examples = without_held_out(examples, held_out, has_begun)
        limits = {
            "max_seq_length": config.supervised.max_seq_length or max(examples.longest, held_out.longest)
        }
        config = config.with_settings(limits)
        files = tokenizer_files(tokenizer, source, config.data)
        inputs = unscored_inputs(config, source, tokenizer, files, {})
        # A base model's files may not name the token with which the template ends a turn.
        stop_token_ids = tuple(dict.fromkeys([*inputs.stop_token_ids, *turn_closers(tokenizer, config.data)]))
        for warning in cls.warnings(config, examples, stop_token_ids != inputs.stop_token_ids):
            logger.warning(warning)
        return replace(
            inputs, stop_token_ids=stop_token_ids, examples=examples, eval_examples=held_out, settled=limits
        )

    @classmethod
    def check_tokenizer(cls, config: RunConfig, tokenizer: Any) -> None:
        """Raises InputError, before any data is read."""

    @classmethod
    def warnings(cls, config: RunConfig, examples: ExampleSet, ends_with_new_token: bool) -> list[str]:
        """Settings that are valid, but may not teach what was meant."""
        options, found = config.supervised, []
        seen = count_steps(config, examples) * config.sizes.samples_per_step
        epochs = options.num_train_epochs or 1
        if seen < epochs * len(examples):
            found.append(
                f"max_train_steps ends the run after {seen:,} examples, short of {epochs} "
                f"epoch(s) of {len(examples):,}."
            )
        if ends_with_new_token and config.optimizer.use_peft:
            found.append(
                "The template ends a turn with a token that this model does not stop at, and LoRA cannot "
                "train that token's embedding. The model may never learn to stop: try "
                "--chat_template_name tulu."
            )
        return found

    @classmethod
    def length(cls, config: RunConfig, inputs: Inputs, stored: RunConfig | None) -> dict[str, Any]:
        if stored and _given_length(stored) == _given_length(config):
            return {"total_episodes": stored.run.total_episodes}
        return {"total_episodes": count_steps(config, inputs.examples) * config.sizes.samples_per_step}

    def load_batch(self, step: int, workers: Workers) -> Metrics:
        self._commit(
            step, self._with_reference("train", examples_of_step(self.config, self.inputs.examples, step))
        )
        return {}

    def summary(self, metrics: Mapping[str, float]) -> str:
        return f"loss {metrics['loss/total_avg']:.3f}, {metrics[self.speed_metric]:,.0f} tokens/s"

    def _held_out_logprobs(self, workers: Workers) -> NDArray[np.float64]:
        """A column for each sample: its logprob, the reference's, and its number of tokens in the loss."""
        examples, parts = self.inputs.eval_examples, []
        for start in range(0, len(examples), PAIRS_PER_PART):
            positions = np.arange(start, min(start + PAIRS_PER_PART, len(examples)))
            table = step_table(examples.take(positions), 0, 0, positions, len(examples))
            samples = example_samples(self._with_reference("eval", table))
            known = [(sample.reference_logprob, sample.loss_mask_T.sum()) for sample in samples]
            parts.append(np.column_stack([workers.logprobs(samples), known]))
        return np.concatenate(parts).T

    def _with_reference(self, split: str, table: pa.Table) -> pa.Table:
        return self.references[split].added_to(table) if self.references else table

    def _commit(self, step: int, table: pa.Table) -> None:
        """`batch/tokens` counts every conversation in full, though a pair's prompt is computed once."""
        tokens = (
            pc.sum(pc.list_value_length(table[name])).as_py() for name in ("prompt_tokens", "response_tokens")
        )
        metrics = {
            "epoch": table["epoch"][0].as_py(),
            "batch/examples": len(table["group_id"].unique()),
            "batch/tokens": sum(tokens),
        }
        self.folder.rollouts.commit(step, table, Footer(self.config.model_dump(mode="json"), metrics))


def count_steps(config: RunConfig, examples: ExampleSet) -> int:
    options = config.supervised
    steps = (options.num_train_epochs or 1) * math.ceil(len(examples) / config.sizes.samples_per_step)
    return min(steps, options.max_train_steps or steps)


def examples_of_step(config: RunConfig, examples: ExampleSet, step: int) -> pa.Table:
    """An epoch's last step takes what is left."""
    size = config.sizes.samples_per_step
    epoch, index = divmod(step, math.ceil(len(examples) / size))
    positions = epoch_order(len(examples), config.run.seed, epoch)[index * size : (index + 1) * size]
    return step_table(examples.take(positions), step, epoch, positions, len(examples))


def _given_length(config: RunConfig) -> tuple[int, int | None]:
    return config.supervised.num_train_epochs or 1, config.supervised.max_train_steps
