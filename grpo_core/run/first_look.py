"""A quick look at the data files, so that a mistake in them does not wait for transformers to be imported.

It finds what needs no tokenizer, in the first rows of each local file. The full reading finds the rest.
"""

import os
import time
from collections.abc import Sequence

from grpo_core.common.errors import InputError
from grpo_core.config import RunConfig
from grpo_core.config.lookups import TOOL_NAMES, own_reward_verifiers
from grpo_core.config.mixer import Source, parse_amount
from grpo_core.data.columns import Example, map_row
from grpo_core.data.messages import demonstration, preference
from grpo_core.data.notes import check_matchable
from grpo_core.data.readers import read_rows
from grpo_core.data.rows import Row
from grpo_core.rewards.scorer import check_ground_truth

MAX_ROWS = 10_000
MAX_SECONDS = 0.3  # for reading a file, and again for its ground truths. A start without a mistake waits too.
MIN_ROWS = 100  # to judge a whole file by its start


def look_at_data(config: RunConfig) -> None:
    """Raises InputError."""
    for source in [*config.data.sources("train"), *config.data.sources("eval")]:
        if not os.path.isfile(os.path.expanduser(source.name)):
            continue
        rows, is_whole = _first_rows(source.name)
        if is_whole:
            rows = [rows[index] for index in sorted(set(source.choose_rows(len(rows))))]
        faults = [f"{row.where}: {fault}" for row in rows if (fault := _fault(row, config))]
        # Of a longer file, the mixture may leave out a bad row. If all are bad, it is the columns.
        if faults and (is_whole or _takes_every_row(source) or len(faults) == len(rows)):
            raise InputError(faults[0])
        if config.objective.samples and not faults:
            _check_ground_truths(source, rows, is_whole, config)


def _first_rows(path: str) -> tuple[list[Row], bool]:
    """And whether they are all that the file has."""
    rows, deadline = list[Row](), time.monotonic() + MAX_SECONDS
    for row in read_rows(path):
        if len(rows) == MAX_ROWS or (len(rows) > MIN_ROWS and time.monotonic() > deadline):
            return rows, False
        rows.append(row)
    return rows, bool(rows)


def _takes_every_row(source: Source) -> bool:
    amount = parse_amount(source.amount)
    return source.split == source.split_name and not isinstance(amount, int) and amount >= 1


def _example(row: Row, config: RunConfig) -> Example | None:
    """An agent needs no prompt. Whether a user's environment does is known only once it has been loaded."""
    needs_prompt = not config.tools.rollout and set(config.tools.tools) <= set(TOOL_NAMES)
    return map_row(row, config.data, None, config.rewards.remap, own_reward_verifiers(config), needs_prompt)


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


def _check_ground_truths(source: Source, rows: Sequence[Row], is_whole: bool, config: RunConfig) -> None:
    rewards, deadline = config.rewards, time.monotonic() + MAX_SECONDS
    unmatchable: dict[str, str] = {}
    seen = 0
    for row in rows:
        if seen >= MIN_ROWS and time.monotonic() > deadline:
            break
        seen += 1
        example = _example(row, config)
        if example and example.lacks_answer:
            unmatchable[row.place] = f"{row.place}: it is blank"
        elif example:
            try:
                for dataset, truth in zip(example.datasets, example.ground_truths, strict=True):
                    check_ground_truth(rewards, dataset, truth)
            except ValueError as error:
                unmatchable[row.place] = f"{row.place}: {error}"
    faults = list(unmatchable.values())
    if is_whole and seen == len(rows):
        check_matchable(source.name, faults, len(faults), seen)
    elif len(faults) == seen >= MIN_ROWS:  # so it is the verifier or the column
        check_matchable(f"The start of {source.name}", faults, seen, seen)
