"""The Parquet schema of `rollouts/` and `eval/`: which docs/run-folder.md explains.

A sample is one row, or one for each of its segments. Those are adjacent, and repeat the sample's score.
"""

import io
import itertools
import json
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grpo_core.common.rollouts import (
    AgentResult,
    Completion,
    FilteredGroup,
    Group,
    Prompt,
    Sample,
    Score,
    Slot,
    Status,
)

SCHEMA = pa.schema(
    {
        "step": pa.int32(),
        "prompt_id": pa.string(),
        "epoch": pa.int32(),
        "position": pa.int64(),
        "group_id": pa.int64(),
        "prompt_idx": pa.int32(),
        "sample_idx": pa.int32(),
        "dataset": pa.list_(pa.string()),
        "ground_truth": pa.list_(pa.string()),
        "prompt_tokens": pa.list_(pa.int32()),
        "response_tokens": pa.list_(pa.int32()),
        "logprobs": pa.list_(pa.float32()),
        "loss_mask": pa.list_(pa.bool_()),
        "policy_versions": pa.list_(pa.int32()),
        "finish_reason": pa.string(),
        "reward": pa.float64(),
        "reward_parts": pa.map_(pa.string(), pa.float64()),
        "advantage": pa.float64(),
        "status": pa.string(),
        "error": pa.string(),
        "tool_info": pa.string(),
        "columns": pa.string(),
        "generation_seconds": pa.float32(),
        "scoring_seconds": pa.float32(),
        # Older files lack these.
        "full_score": pa.float64(),
        "reward_notes": pa.string(),
        "segment_idx": pa.int32(),
        "is_final": pa.bool_(),
        "routing": pa.large_binary(),
    }
)

SAMPLE_COLUMNS = [
    "group_id",
    "prompt_tokens",
    "response_tokens",
    "logprobs",
    "loss_mask",
    "advantage",
    "status",
    "segment_idx",
    "is_final",
    "routing",
]


def to_table(step: int, groups: Sequence[FilteredGroup], epoch_size: int) -> pa.Table:
    """`epoch_size`, the number of prompts in the mixture, makes `group_id` unique within a run."""
    rows = []
    for prompt_idx, filtered in enumerate(groups):
        group, prompt, slot = filtered.group, filtered.group.prompt, filtered.group.slot
        for sample_idx, (completion, score) in enumerate(zip(group.completions, group.scores, strict=True)):
            sample = {
                "step": step,
                "prompt_id": prompt.prompt_id,
                "epoch": slot.epoch,
                "position": slot.position,
                "group_id": slot.epoch * epoch_size + slot.position,
                "prompt_idx": prompt_idx,
                "sample_idx": sample_idx,
                "dataset": prompt.datasets,
                "ground_truth": prompt.ground_truths,
                "reward": score.reward,
                "reward_parts": list(score.parts.items()),
                "advantage": filtered.advantages_G[sample_idx],
                "status": filtered.statuses[sample_idx].value,
                "error": score.error,
                "columns": prompt.columns,
                "generation_seconds": group.generation_seconds,
                "scoring_seconds": group.scoring_seconds,
                "full_score": score.full_score,
                "reward_notes": score.notes,
            }
            for segment_idx, segment in enumerate(completion.segments):
                own = {
                    "prompt_tokens": segment.follows(prompt),
                    "response_tokens": segment.tokens_T,
                    "logprobs": segment.logprobs_T,
                    "loss_mask": segment.sampled_T,
                    "policy_versions": segment.policy_versions_T,
                    "finish_reason": segment.finish_reason,
                    "tool_info": segment.tool_info,
                    "segment_idx": segment_idx,
                    "is_final": segment_idx == len(completion.earlier),
                    "routing": _as_npy(segment.routing_TLK),
                }
                rows.append(sample | own)
    return pa.Table.from_pylist(rows, SCHEMA)


def to_groups(table: pa.Table) -> list[FilteredGroup]:
    """The inverse of `to_table`. A completion's own error cannot be told from its score's, which has both."""
    arrays = ["prompt_tokens", "response_tokens", "logprobs", "loss_mask", "policy_versions"]
    rows = table.drop_columns(arrays).to_pylist()
    for name in arrays:
        for row, values in zip(rows, table[name].to_numpy(), strict=True):
            row[name] = values
    return [_group(list(members)) for _, members in itertools.groupby(rows, lambda row: row["group_id"])]


def final_rows(table: pa.Table) -> pa.Table:
    """One row for each sample: the segment in which it ended."""
    return table.filter(table["is_final"]) if "is_final" in table.column_names else table


def _group(rows: list[dict[str, Any]]) -> FilteredGroup:
    first = rows[0]
    truths = tuple(first["dataset"]), tuple(first["ground_truth"])
    prompt = Prompt(first["prompt_id"], first["prompt_tokens"], *truths, first["columns"])
    finals, completions, earlier = [], [], list[Completion]()
    for row in rows:
        segment = _segment(row, prompt)
        if row.get("is_final", True):
            finals.append(row)
            completions.append(replace(segment, earlier=tuple(earlier)))
            earlier = []
        else:
            earlier.append(segment)
    group = Group(
        Slot(first["epoch"], first["position"]),
        prompt,
        tuple(completions),
        tuple(map(_score, finals)),
        first["generation_seconds"],
        first["scoring_seconds"],
    )
    advantages_G = np.array([row["advantage"] for row in finals])
    return FilteredGroup(group, advantages_G, tuple(Status(row["status"]) for row in finals))


def _score(row: dict[str, Any]) -> Score:
    full_score, notes = row.get("full_score"), row.get("reward_notes")
    return Score(row["reward"], dict(row["reward_parts"]), row["error"], full_score=full_score, notes=notes)


def _segment(row: dict[str, Any], prompt: Prompt) -> Completion:
    info = json.loads(row["tool_info"] or "{}")
    # Imported traces have them only in the second place.
    turn_rewards = info.get("turn_rewards") or (info.get("rollout_state") or {}).get("rewards") or ()
    agent = info.get("agent")
    return Completion(
        row["response_tokens"],
        row["logprobs"],
        row["policy_versions"],
        row["finish_reason"],
        loss_mask_T=None if row["loss_mask"].all() else row["loss_mask"],
        turn_rewards=tuple(turn_rewards),
        tool_info=row["tool_info"],
        prompt_P=None if np.array_equal(row["prompt_tokens"], prompt.tokens_P) else row["prompt_tokens"],
        agent=AgentResult(*(agent[one.name] for one in fields(AgentResult))) if agent else None,
        routing_TLK=_from_npy(row.get("routing")),
    )


def trained_samples(table: pa.Table) -> list[Sample]:
    table = table.filter(pc.field("status") == Status.TRAINED.value)
    samples = [
        Sample(*values)
        for values in zip(
            table["group_id"].to_pylist(),
            table["prompt_tokens"].to_numpy(),
            table["response_tokens"].to_numpy(),
            table["logprobs"].to_numpy(),
            table["loss_mask"].to_numpy(),
            table["advantage"].to_pylist(),
            strict=True,
        )
    ]
    if "routing" in table.column_names:
        stored = zip(samples, table["routing"], strict=True)
        samples = [replace(sample, routing_TLK=_from_npy(routing.as_py())) for sample, routing in stored]
    if len(final_rows(table)) == len(table):
        return samples
    indices_N = table["segment_idx"].to_numpy()
    episodes_N = np.cumsum(indices_N == 0)
    lengths_N = np.bincount(episodes_N, [sample.loss_mask_T.sum() for sample in samples])[episodes_N]
    return [
        replace(sample, segment_idx=int(index), episode_length=int(length))
        for sample, index, length in zip(samples, indices_N, lengths_N, strict=True)
    ]


def _as_npy(array: np.ndarray | None) -> bytes | None:
    """With hundreds of values a token, a Parquet list would be far larger and slower."""
    if array is None:
        return None
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return file.getvalue()


def _from_npy(stored: bytes | None) -> np.ndarray | None:
    return None if stored is None else np.load(io.BytesIO(stored), allow_pickle=False)
