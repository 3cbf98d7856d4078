"""One pass over a log, a step at a time, which keeps a few numbers for each step and each group.

S counts a step's samples, G its groups, and T all its response tokens.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from grpo_core.algorithm.pass_at_k import is_correct
from grpo_core.store.log import StepLog

READ_THREADS = 4
_DIVERSITY_GROUPS, _PHRASE_TOKENS = 32, 4
_GROUPS = pa.schema(
    {"prompt_id": pa.string(), "dataset": pa.string(), "reward": pa.float64()}
    | dict.fromkeys(("step", "group_id", "samples", "scored", "solved", "truncated", "trained"), pa.int64())
    | dict.fromkeys(("tokens", "prompt_tokens"), pa.int64())
)
_COLUMNS = [
    *("prompt_id", "group_id", "dataset", "prompt_tokens", "response_tokens", "logprobs", "loss_mask"),
    *("policy_versions", "finish_reason", "reward", "reward_parts", "status", "full_score"),
]


@dataclass(frozen=True)
class Scan:
    steps: dict[int, dict[str, float]]
    groups: pa.Table
    """In order of step. `reward` is the sum over the `scored` samples; the other numbers are counts."""
    reward_changes: list[int]
    """The steps that were scored under other settings or code than the one before."""


def scan(log: StepLog, steps: Sequence[int]) -> Scan:
    with ThreadPoolExecutor(READ_THREADS) as pool:
        results = list(pool.map(partial(_scan_step, log), steps))
    return Scan(
        {step: numbers for step, (numbers, _, _) in zip(steps, results, strict=True)},
        pa.concat_tables([_GROUPS.empty_table(), *(groups for _, groups, _ in results)]).combine_chunks(),
        [steps[i] for i in range(1, len(steps)) if results[i][2] != results[i - 1][2]],
    )


def _scan_step(log: StepLog, step: int) -> tuple[dict[str, float], pa.Table, object]:
    table, footer = log.read(step, _COLUMNS)
    config = footer.config.rewards
    rewards_S, status_S = table["reward"].to_numpy(), table["status"].to_numpy()
    stored_S = table["full_score"].to_numpy() if "full_score" in table.column_names else np.nan
    full_S = np.where(np.isnan(stored_S), config.full_score, stored_S)
    scored_S, solved_S = ~np.isnan(rewards_S), is_correct(rewards_S, full_S)
    lengths_S = pc.list_value_length(table["response_tokens"]).to_numpy().astype(np.int64)
    truncated_S = table["finish_reason"].to_numpy() != "stop"
    starts_G = np.flatnonzero(np.diff(table["group_id"].to_numpy(), prepend=-1))
    sizes_G = np.diff(starts_G, append=len(table))

    def by_group(values_S: NDArray) -> NDArray:
        return np.add.reduceat(values_S, starts_G, dtype=np.float64)

    def centred(values_S: NDArray) -> NDArray:
        means_G = by_group(np.where(scored_S, values_S, 0)) / np.maximum(by_group(scored_S), 1)
        return (values_S - np.repeat(means_G, sizes_G))[scored_S]

    firsts = table.select(["prompt_id", "group_id", "dataset", "prompt_tokens"]).take(starts_G)
    groups = {
        "prompt_id": firsts["prompt_id"],
        "dataset": pc.binary_join(firsts["dataset"], "+"),
        "reward": by_group(np.nan_to_num(rewards_S)),
        "step": np.full(len(starts_G), step),
        "group_id": firsts["group_id"],
        "samples": sizes_G,
        "scored": by_group(scored_S),
        "solved": by_group(solved_S),
        "truncated": by_group(truncated_S),
        "trained": by_group(status_S == "trained"),
        "tokens": by_group(lengths_S),
        "prompt_tokens": pc.list_value_length(firsts["prompt_tokens"]),
    }
    numbers = {
        "reward": _mean(rewards_S[scored_S]),
        "pass_1": _mean(solved_S[scored_S]),
        "pass_k": _mean((by_group(solved_S) > 0)[by_group(scored_S) > 0]),
        "length": _mean(lengths_S),
        "length_solved": _mean(lengths_S[solved_S]),
        "length_unsolved": _mean(lengths_S[scored_S & ~solved_S]),
        "truncated": _mean(truncated_S),
        "trained": _mean(status_S == "trained"),
        "tied_solved": _mean((status_S == "zero_std") & solved_S),
        "tied_unsolved": _mean((status_S == "zero_std") & ~solved_S),
        "masked": _mean(status_S == "truncated"),
        "error": _mean(status_S == "error"),
        "length_correlation": _correlation(centred(rewards_S), centred(lengths_S)),
        "diversity": _diversity(table["response_tokens"], starts_G, sizes_G),
        **_token_numbers(table, footer.sampled_for(step)),
        **_part_means(table["reward_parts"].combine_chunks(), scored_S.sum()),
    }
    rewards = (config.model_dump(exclude={"num_reward_workers", "reward_functions"}), footer.reward_hashes)
    return numbers, pa.table(groups).cast(_GROUPS), rewards


def _token_numbers(table: pa.Table, step: int) -> dict[str, float]:
    mask_T, logprobs_T, versions_T = (
        pc.list_flatten(table[name]).to_numpy() for name in ("loss_mask", "logprobs", "policy_versions")
    )
    if not mask_T.any():
        return {}
    return {
        "surprisal": -logprobs_T.mean(where=mask_T, dtype=np.float64),
        "lag": step - versions_T.mean(where=mask_T),
        "lag_max": step - versions_T.min(where=mask_T, initial=step),
    }


def _part_means(parts: pa.MapArray, scored: int) -> dict[str, float]:
    """A timeout or an error is a part only of the samples that had one, so those become rates."""
    totals = pa.table({"name": parts.keys, "value": parts.items}).group_by("name", use_threads=False)
    return {
        f"part:{row['name']}": row["value_sum"]
        / (scored if row["name"].startswith(("timeout/", "error/")) else row["value_count"])
        for row in totals.aggregate([("value", "sum"), ("value", "count")]).to_pylist()
    }


def _diversity(responses: pa.ChunkedArray, starts_G: NDArray, sizes_G: NDArray) -> float:
    """0 if a group's responses are the same, and 1 if no two of them share a phrase."""
    shares = []
    for start, size in zip(starts_G[:_DIVERSITY_GROUPS], sizes_G, strict=False):
        if size > 1:
            phrases = [set(_phrases(tokens)) for tokens in responses.slice(start, size).to_numpy()]
            total = sum(map(len, phrases))
            shares.append((len(set().union(*phrases)) / total - 1 / size) / (1 - 1 / size))
    return _mean(np.array(shares))


def _phrases(tokens: NDArray[np.int32]) -> list[int]:
    """A hash of each token with those just before it. The products wrap around."""
    weights = np.array([pow(1_000_003, power, 2**63) for power in range(_PHRASE_TOKENS)], np.uint64)
    return np.convolve(tokens.astype(np.uint64) + 1, weights)[: len(tokens)].tolist()


def _correlation(first: NDArray, second: NDArray) -> float:
    scale = np.sqrt((first**2).sum() * (second**2).sum())
    return (first * second).sum() / scale if scale > 1e-9 else np.nan


def _mean(values: NDArray) -> float:
    return values.mean() if len(values) else np.nan
