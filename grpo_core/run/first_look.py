"""A quick look at the data files, so that a mistake in them does not wait for transformers to be imported.

It finds what needs no tokenizer, in the first rows of each local file. The full reading finds the rest.
"""

import itertools
import os
import time
from collections.abc import Sequence

from grpo_core.common.errors import InputError
from grpo_core.config import RunConfig
from grpo_core.config.lookups import TOOL_NAMES, VERIFIER_NAMES, own_reward_verifiers
from grpo_core.config.mixer import Source, parse_amount
from grpo_core.data.columns import Example, map_row
from grpo_core.data.messages import demonstration, preference
from grpo_core.data.notes import check_matchable
from grpo_core.data.readers import read_rows
from grpo_core.data.rows import Row
from grpo_core.rewards.scorer import check_ground_truth

MAX_ROWS = 2000
MAX_SECONDS = 1.0  # for checking ground truths, some of which need a computer algebra system


def look_at_data(config: RunConfig) -> None:
    """Raises InputError."""
    for source in [*config.data.sources("train"), *config.data.sources("eval")]:
        if not os.path.isfile(os.path.expanduser(source.name)):
            continue
        rows = list(itertools.islice(read_rows(source.name), MAX_ROWS + 1))
        is_whole = 0 < len(rows) <= MAX_ROWS
        if is_whole:
            rows = [rows[index] for index in sorted(set(source.choose_rows(len(rows))))]
        faults = [f"{row.where}: {fault}" for row in rows if (fault := _fault(row, config))]
        # Of a longer file, the mixture may leave out a bad row. If all are bad, it is the columns.
        if faults and (is_whole or _takes_every_row(source) or len(faults) == len(rows)):
            raise InputError(faults[0])
        if is_whole and config.objective.samples:
            _check_ground_truths(source, rows, config)


def _takes_every_row(source: Source) -> bool:
    amount = parse_amount(source.amount)
    return source.split == source.split_name and not isinstance(amount, int) and amount >= 1


def _example(row: Row, config: RunConfig) -> Example | None:
    """An agent needs no prompt. Whether a user's environment does is known only once it has been loaded."""
    agent = config.tools.rollout
    verifiers = VERIFIER_NAMES if agent else own_reward_verifiers(config.rewards)
    needs_prompt = not agent and set(config.tools.tools) <= set(TOOL_NAMES)
    return map_row(row, config.data, None, config.rewards.remap, verifiers, needs_prompt)


def _fault(row: Row, config: RunConfig) -> ValueError | None:
    try:
        if config.objective.samples:
            _example(row, config)
        elif config.objective.rows == "pairs":
            preference(row, config.data)
        else:
            demonstration(row, config.data)
    except ValueError as error:
        return error
    return None


def _check_ground_truths(source: Source, rows: Sequence[Row], config: RunConfig) -> None:
    rewards, deadline = config.rewards, time.monotonic() + MAX_SECONDS
    unmatchable: dict[str, str] = {}
    for row in rows:
        if time.monotonic() > deadline:
            return
        example = _example(row, config)
        if example and example.lacks_answer:
            unmatchable[row.place] = f"{row.place}: it is blank"
        elif example:
            try:
                for dataset, truth in zip(example.datasets, example.ground_truths, strict=True):
                    check_ground_truth(rewards, dataset, truth)
            except ValueError as error:
                unmatchable[row.place] = f"{row.place}: {error}"
    check_matchable(source.name, list(unmatchable.values()), len(unmatchable), len(rows))
