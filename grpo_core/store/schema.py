"""The Parquet schema of `rollouts/` and `eval/`: one row per sample. docs/run-folder.md explains it."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grpo_core.common.rollouts import Completion, FilteredGroup, Group, Prompt, Sample, Score, Slot, Status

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
        # Older files lack these two.
        "full_score": pa.float64(),
        "reward_notes": pa.string(),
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
]


def to_table(step: int, groups: Sequence[FilteredGroup], epoch_size: int) -> pa.Table:
    """`epoch_size`, the number of prompts in the mixture, makes `group_id` unique within a run."""
    rows = []
    for prompt_idx, filtered in enumerate(groups):
        group, prompt, slot = filtered.group, filtered.group.prompt, filtered.group.slot
        for sample_idx, (completion, score) in enumerate(zip(group.completions, group.scores, strict=True)):
            rows.append(
                {
                    "step": step,
                    "prompt_id": prompt.prompt_id,
                    "epoch": slot.epoch,
                    "position": slot.position,
                    "group_id": slot.epoch * epoch_size + slot.position,
                    "prompt_idx": prompt_idx,
                    "sample_idx": sample_idx,
                    "dataset": prompt.datasets,
                    "ground_truth": prompt.ground_truths,
                    "prompt_tokens": prompt.tokens_P,
                    "response_tokens": completion.tokens_T,
                    "logprobs": completion.logprobs_T,
                    "loss_mask": completion.sampled_T,
                    "policy_versions": completion.policy_versions_T,
                    "finish_reason": completion.finish_reason,
                    "reward": score.reward,
                    "reward_parts": list(score.parts.items()),
                    "advantage": filtered.advantages_G[sample_idx],
                    "status": filtered.statuses[sample_idx].value,
                    "error": score.error,
                    "tool_info": completion.tool_info,
                    "columns": prompt.columns,
                    "generation_seconds": group.generation_seconds,
                    "scoring_seconds": group.scoring_seconds,
                    "full_score": score.full_score,
                    "reward_notes": score.notes,
                }
            )
    return pa.Table.from_pylist(rows, SCHEMA)


def to_groups(table: pa.Table) -> list[FilteredGroup]:
    """The inverse of `to_table`. A completion's own error cannot be told from its score's, which has both."""
    arrays = ["prompt_tokens", "response_tokens", "logprobs", "loss_mask", "policy_versions"]
    rows = table.drop_columns(arrays).to_pylist()
    for name in arrays:
        for row, values in zip(rows, table[name].to_numpy(), strict=True):
            row[name] = values
    return [_group(list(members)) for _, members in itertools.groupby(rows, lambda row: row["group_id"])]


def _group(rows: list[dict[str, Any]]) -> FilteredGroup:
    first = rows[0]
    truths = tuple(first["dataset"]), tuple(first["ground_truth"])
    group = Group(
        Slot(first["epoch"], first["position"]),
        Prompt(first["prompt_id"], first["prompt_tokens"], *truths, first["columns"]),
        tuple(map(_completion, rows)),
        tuple(map(_score, rows)),
        first["generation_seconds"],
        first["scoring_seconds"],
    )
    advantages_G = np.array([row["advantage"] for row in rows])
    return FilteredGroup(group, advantages_G, tuple(Status(row["status"]) for row in rows))


def _score(row: dict[str, Any]) -> Score:
    full_score, notes = row.get("full_score"), row.get("reward_notes")
    return Score(row["reward"], dict(row["reward_parts"]), row["error"], full_score=full_score, notes=notes)


def _completion(row: dict[str, Any]) -> Completion:
    info = json.loads(row["tool_info"] or "{}")
    # Imported traces have them only in the second place.
    turn_rewards = info.get("turn_rewards") or (info.get("rollout_state") or {}).get("rewards") or ()
    return Completion(
        row["response_tokens"],
        row["logprobs"],
        row["policy_versions"],
        row["finish_reason"],
        loss_mask_T=None if row["loss_mask"].all() else row["loss_mask"],
        turn_rewards=tuple(turn_rewards),
        tool_info=row["tool_info"],
    )


def trained_samples(table: pa.Table) -> list[Sample]:
    table = table.filter(pc.field("status") == Status.TRAINED.value)
    return [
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
