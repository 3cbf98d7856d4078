"""Which given examples make up each step of SFT, DPO or distillation, and committing that step."""

import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grpo_core.config import RunConfig
from grpo_core.data.example_set import ExampleSet
from grpo_core.data.ledger import epoch_order
from grpo_core.store.examples import step_table
from grpo_core.store.log import Footer, StepLog


def count_steps(config: RunConfig, examples: ExampleSet) -> int:
    options = config.supervised
    steps = (options.num_train_epochs or 1) * math.ceil(len(examples) / config.samples_per_step)
    return min(steps, options.max_train_steps or steps)


def lesson_warnings(config: RunConfig, examples: ExampleSet, ends_with_new_token: bool) -> list[str]:
    """Settings that are valid, but may not teach what was meant."""
    options, found = config.supervised, []
    seen = count_steps(config, examples) * config.samples_per_step
    epochs = options.num_train_epochs or 1
    if seen < epochs * len(examples):
        found.append(
            f"max_train_steps ends the run after {seen:,} examples, short of {epochs} "
            f"epoch(s) of {len(examples):,}."
        )
    if ends_with_new_token and config.optimizer.use_peft:
        found.append(
            "The template ends a turn with a token that this model does not stop at, and LoRA cannot train "
            "that token's embedding. The model may never learn to stop: try --chat_template_name tulu."
        )
    if config.objective == "dpo" and options.loss_type in ("dpo", "wpo") and config.beta > 1:
        found.append(f"beta is {config.beta:g}, but about 0.1 is usual with --loss_type {options.loss_type}.")
    return found


def examples_of_step(config: RunConfig, examples: ExampleSet, step: int) -> pa.Table:
    """An epoch's last step takes what is left."""
    size = config.samples_per_step
    epoch, index = divmod(step, math.ceil(len(examples) / size))
    positions = epoch_order(len(examples), config.run.seed, epoch)[index * size : (index + 1) * size]
    return step_table(examples.take(positions), step, epoch, positions, len(examples))


def in_parts(examples: ExampleSet, size: int) -> Iterator[pa.Table]:
    for start in range(0, len(examples), size):
        positions = np.arange(start, min(start + size, len(examples)))
        yield step_table(examples.take(positions), 0, 0, positions, len(examples))


def commit_examples(log: StepLog, step: int, table: pa.Table, config: RunConfig) -> None:
    """`batch/tokens` counts every conversation in full, though a pair's prompt is computed once."""
    tokens = (
        pc.sum(pc.list_value_length(table[name])).as_py() for name in ("prompt_tokens", "response_tokens")
    )
    metrics = {
        "epoch": table["epoch"][0].as_py(),
        "batch/examples": len(table["group_id"].unique()),
        "batch/tokens": sum(tokens),
    }
    log.commit(step, table, Footer(config.model_dump(mode="json"), metrics))
