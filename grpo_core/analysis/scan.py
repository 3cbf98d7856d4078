"""One pass over a step's file, which keeps a few numbers for the step and a short row for each sample.

R counts the file's rows, S its samples, G its groups, and T all its response tokens. An agent's sample may
take several rows, which repeat its reward.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from grpo_core.algorithm.pass_at_k import is_correct
from grpo_core.analysis.stored_run import Split, StoredRun
from grpo_core.common.redaction import in_strings
from grpo_core.config import RunConfig
from grpo_core.store.log import Footer
from grpo_core.store.record import RunRecord

_DIVERSITY_GROUPS, _PHRASE_TOKENS = 32, 4
_PHRASE_WEIGHTS = np.array([pow(1_000_003, power, 2**63) for power in range(_PHRASE_TOKENS)], np.uint64)
# As most chat templates write it, once their special tokens are left out.
_USER_TURN = re.compile(r"user\n+(.*?)\n?(?:assistant|model)\n", re.DOTALL)
_COLUMNS = [
    *("prompt_id", "position", "group_id", "sample_idx", "dataset", "prompt_tokens", "response_tokens"),
    *("logprobs", "loss_mask", "policy_versions", "finish_reason", "reward", "reward_parts", "status"),
    *("full_score", "columns", "tool_info"),
]
SAMPLES = pa.schema(
    dict.fromkeys(("step", "group_id", "sample_idx", "tokens", "prompt_tokens"), pa.int64())
    | dict.fromkeys(("prompt_id", "dataset", "verifier", "status", "question"), pa.string())
    | dict.fromkeys(("solved", "cut_off", "failed_call"), pa.bool_())
    | {"reward": pa.float64()}
)
"""`dataset` is the source of the row, and `verifier` is what the log calls `dataset`. Only a group's first
sample has the `question`."""


@dataclass(frozen=True)
class StepTotals:
    numbers: dict[str, float]
    """A point of each curve."""
    datasets: list[dict[str, Any]]
    """For each data set and verifier: the sum of the rewards, and counts of samples and tokens."""
    groups: int
    group_size: int


def scan_step(run: StoredRun, split: Split, step: int) -> tuple[StepTotals, pa.Table, Footer]:
    """The table has the schema `SAMPLES`."""
    rows, footer = run.log_of(split).read(step, _COLUMNS)
    config = footer.config
    starts_S = sample_starts(rows)
    finals = rows.take(np.append(starts_S[1:], len(rows)) - 1)
    starts_G = np.flatnonzero(np.diff(finals["group_id"].to_numpy(), prepend=-1))

    def by_sample(values_R: pa.ChunkedArray | list[bool]) -> NDArray[np.int64]:
        return np.add.reduceat(np.asarray(values_R), starts_S, dtype=np.int64)

    stored_S = finals["full_score"].to_numpy() if "full_score" in rows.column_names else np.nan
    full_S = np.where(np.isnan(stored_S), config.rewards.full_score, stored_S)
    questions = {at: _question(run, rows, int(starts_S[at])) for at in starts_G.tolist()}
    columns = {name: finals[name] for name in ("group_id", "sample_idx", "prompt_id", "status", "reward")} | {
        "step": np.full(len(finals), step),
        "tokens": by_sample(pc.list_value_length(rows["response_tokens"])),
        "prompt_tokens": by_sample(pc.list_value_length(rows["prompt_tokens"])),
        "dataset": _sources(run.record, split, config, footer, finals["position"].to_numpy()),
        "verifier": pc.binary_join(finals["dataset"], "+").fill_null(""),
        "question": [questions.get(at) for at in range(len(finals))],
        "solved": is_correct(finals["reward"].to_numpy(), full_S),
        "cut_off": pc.equal(finals["finish_reason"], "length"),
        "failed_call": by_sample([_has_failed_call(info) for info in rows["tool_info"].to_pylist()]) > 0,
    }
    samples = pa.table(columns).select(SAMPLES.names).cast(SAMPLES)
    sizes_G, numbers = np.diff(starts_G, append=len(finals)), {}
    if config.objective.samples:
        numbers = {
            **_sample_numbers(samples, starts_G, sizes_G),
            **_token_numbers(rows, footer.sampled_for(step)),
            **_part_means(finals["reward_parts"].combine_chunks(), pc.count(finals["reward"]).as_py()),
            "diversity": _diversity(finals["response_tokens"], starts_G, sizes_G),
        }
        if split == "training" and config.sampling.skip_tied_prompts:
            # A skipped prompt has no samples. The step's metric allows for that.
            numbers["reward"] = footer.metrics["unfiltered_scores"]
    numbers = {name: float(value) for name, value in numbers.items()}
    return StepTotals(numbers, _by_dataset(samples), len(sizes_G), int(sizes_G.max())), samples, footer


def sample_starts(rows: pa.Table) -> NDArray[np.int64]:
    """The first row of each sample."""
    groups_R, samples_R = rows["group_id"].to_numpy(), rows["sample_idx"].to_numpy()
    return np.flatnonzero(np.diff(groups_R, prepend=-1) | np.diff(samples_R, prepend=-1))


def _question(run: StoredRun, rows: pa.Table, at: int) -> str:
    """The user's last message, or else the whole prompt."""
    messages = json.loads(rows["columns"][at].as_py() or "{}").get("messages") or []
    if asked := [message["content"] for message in messages if message["role"] == "user"]:
        return str(asked[-1])
    prompt = run.text_of(rows["prompt_tokens"][at].as_py())  # an agent writes its own messages
    return turn[1] if (turn := _USER_TURN.search(prompt, max(prompt.rfind("user\n"), 0))) else prompt


def _has_failed_call(tool_info: str | None) -> bool:
    turns = json.loads(tool_info).get("turns") or [] if tool_info else []
    return any(not call.get("success", True) for turn in turns for call in turn["calls"])


def _sources(
    record: RunRecord, split: Split, config: RunConfig, footer: Footer, positions_S: NDArray[np.int64]
) -> NDArray[np.object_]:
    """Each sample's entry of the mixer list. Where their sizes are unknown, it is all of them."""
    side: Any = "train" if split == "training" else "eval"
    sources, sizes = config.data.sources(side), record.source_sizes.get(side, [])
    names = in_strings([source.name for source in sources])
    # A branch keeps steps from another mixture, and a resume may change the held-out one.
    size = int(positions_S.max()) + 1 if side == "eval" else footer.mixture_size or sum(sizes)
    if len(sizes) == len(names) > 1 and size == sum(sizes) and sources == record.config.data.sources(side):
        return np.array(names, object)[np.cumsum(sizes).searchsorted(positions_S, "right")]
    return np.full(len(positions_S), " + ".join(dict.fromkeys(names)), object)


def _by_dataset(samples: pa.Table) -> list[dict[str, Any]]:
    sums = ["reward", "solved", "cut_off", "trained", "tokens"]
    samples = samples.append_column("trained", pc.equal(samples["status"], "trained"))
    totals = samples.group_by(["dataset", "verifier"], use_threads=False).aggregate(
        [([], "count_all"), ("reward", "count"), *((name, "sum") for name in sums)]
    )
    return totals.rename_columns(["dataset", "verifier", "samples", "scored", *sums]).to_pylist()


def _sample_numbers(samples: pa.Table, starts_G: NDArray, sizes_G: NDArray) -> dict[str, float]:
    rewards_S, solved_S, lengths_S, status_S = (
        samples[name].to_numpy() for name in ("reward", "solved", "tokens", "status")
    )
    scored_S = ~np.isnan(rewards_S)

    def by_group(values_S: NDArray) -> NDArray:
        return np.add.reduceat(values_S, starts_G, dtype=np.float64)

    def centred(values_S: NDArray) -> NDArray:
        means_G = by_group(np.where(scored_S, values_S, 0)) / np.maximum(by_group(scored_S), 1)
        return (values_S - np.repeat(means_G, sizes_G))[scored_S]

    return {
        "reward": _mean(rewards_S[scored_S]),
        "pass_1": _mean(solved_S[scored_S]),
        "pass_k": _mean((by_group(solved_S) > 0)[by_group(scored_S) > 0]),
        "length": _mean(lengths_S),
        "length_solved": _mean(lengths_S[solved_S]),
        "length_unsolved": _mean(lengths_S[scored_S & ~solved_S]),
        "truncated": _mean(samples["cut_off"].to_numpy()),
        "tied_solved": _mean((status_S == "zero_std") & solved_S),
        "tied_unsolved": _mean((status_S == "zero_std") & ~solved_S),
        "masked": _mean(status_S == "truncated"),
        "error": _mean(status_S == "error"),
        "length_correlation": _correlation(centred(rewards_S), centred(lengths_S)),
    }


def _token_numbers(rows: pa.Table, step: int) -> dict[str, float]:
    mask_T, logprobs_T, versions_T = (
        pc.list_flatten(rows[name]).to_numpy() for name in ("loss_mask", "logprobs", "policy_versions")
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
        / (max(scored, 1) if row["name"].startswith(("timeout/", "error/")) else row["value_count"])
        for row in totals.aggregate([("value", "sum"), ("value", "count")]).to_pylist()
    }


def _diversity(responses: pa.ChunkedArray, starts_G: NDArray, sizes_G: NDArray) -> float:
    """0 if a group's responses are the same, and 1 if no two of them share a phrase."""
    shares = []
    for start, size in zip(starts_G[:_DIVERSITY_GROUPS], sizes_G, strict=False):
        phrases = [set(_phrases(tokens)) for tokens in responses.slice(start, size).to_numpy() if len(tokens)]
        if (count := len(phrases)) > 1:
            total = sum(map(len, phrases))
            shares.append((len(set().union(*phrases)) / total - 1 / count) / (1 - 1 / count))
    return _mean(np.array(shares))


def _phrases(tokens: NDArray[np.int32]) -> list[int]:
    """A hash of each token with those just before it. The products wrap around."""
    return np.convolve(tokens.astype(np.uint64) + 1, _PHRASE_WEIGHTS)[: len(tokens)].tolist()


def _correlation(first: NDArray, second: NDArray) -> float:
    scale = np.sqrt((first**2).sum() * (second**2).sum())
    return (first * second).sum() / scale if scale > 1e-9 else np.nan


def _mean(values: NDArray) -> float:
    return values.mean() if len(values) else np.nan
