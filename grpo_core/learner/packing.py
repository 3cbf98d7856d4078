"""Packing samples into rows, and sharing rows out among ranks.

A row is a list of blocks. A block is a prompt followed by one or more of its responses, each of
which sees that prompt and itself only. A response's last token predicts nothing, so it is left out.
S counts a row's tokens and T the tokens in its loss. K counts a teacher's tokens at one position.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import groupby
from typing import Self

import numpy as np
import torch
from torch import Tensor

from grpo_core.common.rollouts import Sample

Block = list[Sample]
Row = list[Block]


@dataclass(frozen=True)
class PackedRow:
    """One forward pass."""

    tokens_S: Tensor
    positions_S: Tensor
    segment_start_S: Tensor
    """Where the prompt or response that holds this token begins."""
    prompt_start_S: Tensor
    prompt_end_S: Tensor
    """For a response's token, the span of its prompt. Empty for any other token."""
    predictors_T: Tensor
    """The token whose hidden state predicts each target."""
    targets_T: Tensor
    engine_logprobs_T: Tensor
    advantages_T: Tensor
    sample_T: Tensor
    teacher_tokens_TK: Tensor
    teacher_probs_TK: Tensor
    """Renormalised over the K tokens. Zeros where there is no teacher."""

    def to(self, device: torch.device) -> Self:
        return type(self)(*(getattr(self, f.name).to(device, non_blocking=True) for f in fields(self)))


def pack(samples: Sequence[Sample], capacity: int, share_prompts: bool) -> list[Row]:
    """First fit, longest first. A group that spans rows repeats its prompt in each."""
    if share_prompts:
        groups = [list(members) for _, members in groupby(samples, key=lambda sample: sample.group_id)]
    else:
        groups = [[sample] for sample in samples]
    rows: list[Row] = []
    free: list[int] = []
    for group in sorted(groups, key=block_length, reverse=True):
        blocks: dict[int, Block] = {}  # this group's, by row
        prompt = len(group[0].prompt_P)
        for sample in sorted(group, key=lambda sample: len(sample.response_T), reverse=True):
            response = len(sample.response_T) - 1
            index = next((i for i in blocks if free[i] >= response), None)
            if index is None:
                index = next((i for i, room in enumerate(free) if room >= prompt + response), len(rows))
                if index == len(rows):
                    rows.append([])
                    free.append(capacity)
                blocks[index] = []
                rows[index].append(blocks[index])
                free[index] -= prompt
            blocks[index].append(sample)
            free[index] -= response
    return rows


def whole_groups(samples: Sequence[Sample], share_prompts: bool) -> list[Row]:
    """Each group as the blocks that hold it, with its samples in their order."""
    groups = [list(members) for _, members in groupby(samples, key=lambda sample: sample.group_id)]
    return [[group] if share_prompts else [[sample] for sample in group] for group in groups]


def pack_groups(groups: Sequence[Row], capacity: int) -> list[Row]:
    """First fit, longest first, for losses that need a whole group in one row."""
    rows: list[Row] = []
    free: list[int] = []
    for group in sorted(groups, key=row_length, reverse=True):
        length = row_length(group)
        index = next((i for i, room in enumerate(free) if room >= length), len(rows))
        if index == len(rows):
            rows.append([])
            free.append(capacity)
        rows[index] += group
        free[index] -= length
    return rows


def block_length(block: Block) -> int:
    return len(block[0].prompt_P) + sum(len(sample.response_T) - 1 for sample in block)


def row_length(row: Row) -> int:
    return sum(map(block_length, row))


def rows_of_rank(rows: Sequence[Row], rank: int, world_size: int) -> list[Row]:
    """Every rank gets the same number of rows, some of them empty, so that collectives line up.

    Ranks wait for each other at every row, so rows of similar cost go side by side.
    """
    ordered = sorted(rows, key=_cost, reverse=True)
    ordered += [[] for _ in range(-len(rows) % world_size)]
    return ordered[rank::world_size]


def _cost(row: Row) -> tuple[int, int]:
    """Tokens, in coarse steps since full rows differ little; then the pairs that attend."""
    pairs = sum(
        len(s.response_T) * (len(s.prompt_P) + len(s.response_T) // 2) for block in row for s in block
    )
    return row_length(row) // 1024, pairs


def collate(row: Row, length: int) -> PackedRow:
    """Lay the row out in `length` tokens. Each padding token sees only itself."""
    tokens_S, positions_S, prompt_start_S, prompt_end_S = np.zeros((4, length), dtype=np.int64)
    segment_start_S = np.arange(length)
    predictors = []

    def place(start: int, tokens: np.ndarray, first_position: int) -> int:
        end = start + len(tokens)
        tokens_S[start:end] = tokens
        positions_S[start:end] = np.arange(first_position, first_position + len(tokens))
        segment_start_S[start:end] = start
        return end

    end = 0
    for block in row:
        prompt_start = end
        prompt_end = end = place(prompt_start, block[0].prompt_P, 0)
        for sample in block:
            start, end = end, place(end, sample.response_T[:-1], len(sample.prompt_P))
            prompt_start_S[start:end], prompt_end_S[start:end] = prompt_start, prompt_end
            predictors.append(np.append(prompt_end - 1, np.arange(start, end))[sample.loss_mask_T])

    samples = [sample for block in row for sample in block]
    counts = [len(indices) for indices in predictors if len(indices)]

    def join(parts: list[np.ndarray], dtype: torch.dtype) -> Tensor:
        return torch.from_numpy(np.concatenate(parts) if parts else np.empty(0)).to(dtype)

    teacher_tokens_TK, teacher_probs_TK = _teacher(samples)
    return PackedRow(
        tokens_S=torch.from_numpy(tokens_S),
        positions_S=torch.from_numpy(positions_S),
        segment_start_S=torch.from_numpy(segment_start_S),
        prompt_start_S=torch.from_numpy(prompt_start_S),
        prompt_end_S=torch.from_numpy(prompt_end_S),
        predictors_T=join(predictors, torch.int64),
        targets_T=join([s.response_T[s.loss_mask_T] for s in samples], torch.int64),
        engine_logprobs_T=join([s.logprobs_T[s.loss_mask_T] for s in samples], torch.float32),
        advantages_T=join([np.full(s.loss_mask_T.sum(), s.advantage) for s in samples], torch.float32),
        sample_T=join([np.full(count, i) for i, count in enumerate(counts)], torch.int64),
        teacher_tokens_TK=teacher_tokens_TK,
        teacher_probs_TK=teacher_probs_TK,
    )


def _teacher(samples: Sequence[Sample]) -> tuple[Tensor, Tensor]:
    ends = np.cumsum([0, *(sample.loss_mask_T.sum() for sample in samples)])
    width = max((sample.teacher[0].shape[1] for sample in samples if sample.teacher), default=0)
    tokens_TK, probs_TK = torch.zeros(ends[-1], width, dtype=torch.int64), torch.zeros(ends[-1], width)
    for sample, start, end in zip(samples, ends, ends[1:], strict=False):
        if sample.teacher:
            own_tokens, own_logprobs = map(torch.tensor, sample.teacher)
            tokens_TK[start:end, : own_tokens.shape[1]] = own_tokens
            probs_TK[start:end, : own_tokens.shape[1]] = own_logprobs.softmax(dim=1).nan_to_num()
    return tokens_TK, probs_TK
