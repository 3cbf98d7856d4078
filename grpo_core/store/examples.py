"""The steps of SFT, DPO and distillation: the schema of `rollouts/`, with given text in place of samples."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from grpo_core.common.rollouts import Sample, Status, TopTokens
from grpo_core.store.schema import SCHEMA as SAMPLED_SCHEMA

SCHEMA = pa.schema(
    [
        *SAMPLED_SCHEMA,
        ("reference_logprob", pa.float64()),
        ("teacher_tokens", pa.list_(pa.list_(pa.int32()))),
        ("teacher_logprobs", pa.list_(pa.list_(pa.float32()))),
    ]
)


def step_table(
    examples: pa.Table, step: int, epoch: int, positions: NDArray[np.int64], epoch_size: int
) -> pa.Table:
    """`examples` are those at `positions` of the mixture. What only sampling would fill in is null."""
    rows = len(examples)
    prompt_idx = np.arange(rows) // (rows // len(positions))
    known: dict[str, Any] = dict(zip(examples.column_names, examples.columns, strict=True)) | {
        "step": np.full(rows, step),
        "epoch": np.full(rows, epoch),
        "position": positions[prompt_idx],
        "group_id": epoch * epoch_size + positions[prompt_idx],
        "prompt_idx": prompt_idx,
        "status": [Status.TRAINED.value] * rows,
    }
    return pa.table({f.name: known.get(f.name, pa.nulls(rows, f.type)) for f in SCHEMA}, SCHEMA)


def with_columns(table: pa.Table, columns: Mapping[str, pa.Array]) -> pa.Table:
    for name, values in columns.items():
        table = table.set_column(table.schema.get_field_index(name), name, values)
    return table


def example_samples(table: pa.Table) -> list[Sample]:
    """In order, so a pair's chosen side comes just before its rejected one."""
    arrays = (table[name].to_numpy() for name in ("prompt_tokens", "response_tokens", "loss_mask"))
    others = (table[name] for name in ("group_id", "reference_logprob", "teacher_tokens", "teacher_logprobs"))
    rows = zip(*arrays, *others, strict=True)
    return [
        Sample(
            group_id.as_py(),
            prompt_P,
            response_T,
            np.zeros(len(response_T), np.float32),
            mask_T,
            advantage=0.0,
            reference_logprob=reference.as_py() or 0.0,
            teacher=(matrix_of(tokens), matrix_of(logprobs)) if tokens.is_valid else None,
        )
        for prompt_P, response_T, mask_T, group_id, reference, tokens, logprobs in rows
    ]


def teacher_columns(tops: Sequence[TopTokens | None]) -> dict[str, pa.Array]:
    """Built from offsets, since Arrow would take matrices apart number by number."""
    shapes = np.array([top[0].shape if top else (0, 0) for top in tops], np.int64).reshape(-1, 2)
    outer = np.append(0, shapes[:, 0].cumsum())
    inner = np.append(0, shapes[:, 1].repeat(shapes[:, 0]).cumsum())
    is_null = pa.array([top is None for top in tops], pa.bool_())
    columns = {}
    for part, name, dtype in ((0, "teacher_tokens", np.int32), (1, "teacher_logprobs", np.float32)):
        flat = [top[part].ravel() for top in tops if top]
        values = np.concatenate([np.empty(0, dtype), *flat], dtype=dtype)
        columns[name] = pa.ListArray.from_arrays(outer, pa.ListArray.from_arrays(inner, values), mask=is_null)
    return columns


def matrix_of(cell: pa.ListScalar) -> NDArray:
    return cell.values.flatten().to_numpy().reshape(len(cell.values), -1)
