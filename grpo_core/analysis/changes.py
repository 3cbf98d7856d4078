"""What a rescore changed, worked out from the two logs."""

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from grpo_core.analysis.reader import RunReader
from grpo_core.analysis.stored_run import open_run
from grpo_core.store.schema import final_rows

_EXAMPLES_EACH_WAY = 2
_EXAMPLE_COLUMNS = ["group_id", "sample_idx", "is_final", "ground_truth", "prompt_tokens", "response_tokens"]
_PAIRS = """
    WITH pairs AS (
        SELECT step, group_id, sample_idx, array_to_string(a.dataset, '+') AS dataset,
            a.reward AS before, b.reward AS after, a.status AS status_before, b.status AS status_after,
            a.full_score AS full_before, b.full_score AS full_after,
            coalesce(abs(a.reward - b.reward) > 1e-9, (a.reward IS NULL) != (b.reward IS NULL)) AS changed
        FROM rollouts a JOIN rescored b USING (step, group_id, sample_idx)
    )
"""


@dataclass(frozen=True)
class Example:
    dataset: str
    step: int
    ground_truth: list[str]
    prompt: str
    response: str
    before: float | None
    after: float | None


@dataclass(frozen=True)
class Changes:
    by_dataset: pa.Table
    """A sample is solved if it has its row's full score under the settings that scored it."""
    examples: list[Example]
    """For each data set, the largest rises and falls."""


def changes_of(url: str, name: str) -> Changes:
    original, rescored, reader = open_run(url), open_run(url, name), RunReader(url, rescored=name)
    by_dataset = reader.query(
        f"""{_PAIRS}
        SELECT dataset, count(*) AS samples, count(*) FILTER (changed) AS changed,
            count(*) FILTER (is_solved AND was_solved IS NOT true) AS now_solved,
            count(*) FILTER (was_solved AND NOT is_solved) AS now_unsolved,
            avg(before) AS mean_before, avg(after) AS mean_after,
            count(*) FILTER (status_before = 'trained') AS trained_before,
            count(*) FILTER (status_after = 'trained') AS trained_after,
            count(*) FILTER (after IS NULL) AS errors
        FROM (
            SELECT *, before >= coalesce(full_before, $1) - 1e-8 AS was_solved,
                after >= coalesce(full_after, $2) - 1e-8 AS is_solved
            FROM pairs
        ) GROUP BY dataset ORDER BY dataset""",
        [run.config.rewards.full_score for run in (original, rescored)],
    )
    chosen = reader.query(
        f"""{_PAIRS}
        SELECT * FROM pairs WHERE changed QUALIFY row_number() OVER (
            PARTITION BY dataset, sign(after - before)
            ORDER BY abs(after - before) DESC, sample_idx, step DESC, group_id
        ) <= {_EXAMPLES_EACH_WAY} ORDER BY dataset, after - before, step"""
    )
    examples = []
    for pair in chosen.to_pylist():
        table, _ = rescored.log.read(pair["step"], _EXAMPLE_COLUMNS)
        is_it = (pc.field("group_id") == pair["group_id"]) & (pc.field("sample_idx") == pair["sample_idx"])
        (row,) = final_rows(table).filter(is_it).to_pylist()
        decode = original.require_tokenizer().decode
        prompt, response = decode(row["prompt_tokens"]), decode(row["response_tokens"])
        examples.append(
            Example(
                pair["dataset"],
                pair["step"],
                row["ground_truth"],
                prompt,
                response,
                pair["before"],
                pair["after"],
            )
        )
    return Changes(by_dataset, examples)
