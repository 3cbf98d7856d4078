"""Packing samples into rows, and sharing rows out among ranks.

A row is a list of blocks. A block's first sample, its trunk, is laid out whole. Each other sample adds only
what follows the prefix that it shares with the trunk, and sees that prefix and itself. Mostly the prefix is
the group's prompt; the segments of an agent's episode share more. A sample's last token predicts nothing,
so it is left out. S counts a row's tokens, T the tokens in its loss, and N a group's samples. K counts a
teacher's tokens at one position.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from grpo_core.common.rollouts import Sample

Block = list[Sample]
Row = list[Block]

PADDING_SEGMENT = 64  # tokens


@dataclass(frozen=True)
class PackedRow:
    """One forward pass."""

    tokens_S: Tensor
    positions_S: Tensor
    segment_start_S: Tensor
    """Where the prompt or response that holds this token begins."""
    prompt_start_S: Tensor
    prompt_end_S: Tensor
    """For a response's token, the span that it shares with its trunk. Empty for any other token."""
    segments_N4: np.ndarray
    """The same on the host, for each segment: its start and end, and those of the span that it shares."""
    predictors_T: Tensor
    """The token whose hidden state predicts each target."""
    targets_T: Tensor
    engine_logprobs_T: Tensor
    advantages_T: Tensor
    sample_T: Tensor
    teacher_tokens_TK: Tensor
    teacher_probs_TK: Tensor
    """Renormalised over the K tokens. Zeros where there is no teacher."""
    episode_length_T: Tensor
    """Tokens in the loss in this token's episode, whose other segments may be in other rows."""
    routing_TLK: Tensor
    """The experts that the engine chose at each predictor, or -1. Empty if no sample has any."""

    def to(self, device: torch.device) -> Self:
        parts = vars(self).values()
        moved: list[Any] = [x.to(device, non_blocking=True) if isinstance(x, Tensor) else x for x in parts]
        return type(self)(*moved)


def pack(
    samples: Sequence[Sample], capacity: int, share_prompts: bool, cost: Callable[[list[Row]], int] = len
) -> list[Row]:
    """Splitting blocks to fill the gaps saves rows, but repeats their prefixes. `cost` decides."""
    groups = whole_groups(samples, share_prompts)
    wholes = [whole for group in groups for block in group for whole in _by_trunk(block)]
    wholes.sort(key=block_length, reverse=True)
    ways = (False, True) if any(len(whole) > 1 for whole in wholes) else (False,)
    return min((_first_fit(wholes, capacity, fills_gaps) for fills_gaps in ways), key=cost)


def _first_fit(wholes: list[Block], capacity: int, fills_gaps: bool) -> list[Row]:
    """Without `fills_gaps`, only a block that is longer than a row is split."""
    rows: list[Row] = []
    free: list[int] = []
    for whole in wholes:
        blocks: dict[int, Block] = {}  # its parts, by row
        for placed, sample in enumerate(whole):
            length = _length(sample)
            added = ((i, length - _shared_length(block[0], sample)) for i, block in blocks.items())
            index, needed = next(((i, count) for i, count in added if free[i] >= count), (None, length))
            if index is None:
                wanted = needed if fills_gaps else block_length(whole[placed:])
                index = next((i for i, room in enumerate(free) if room >= wanted), len(rows))
                if index == len(rows):
                    rows.append([])
                    free.append(capacity)
                blocks[index] = []
                rows[index].append(blocks[index])
            blocks[index].append(sample)
            free[index] -= needed
    return rows


def _by_trunk(group: Block) -> list[Block]:
    """Longest first. A sample is a trunk if that saves the later ones more than it would have shared."""
    group = sorted(group, key=_length, reverse=True)
    if all(_has_same_prompt(group[0], sample) for sample in group):
        return [group]
    shared_NN = _shared_lengths(group)
    trunk_N, best_N = np.zeros((2, len(group)), dtype=np.int64)
    blocks: dict[int, Block] = {}
    for index, sample in enumerate(group):
        gains_N = (shared_NN[index] - best_N).clip(min=0) * (np.arange(len(group)) > index)
        if gains_N.sum() >= best_N[index]:
            trunk_N[index] = trunk_N[gains_N > 0] = index
            best_N += gains_N
        blocks.setdefault(trunk_N[index], []).append(sample)
    return list(blocks.values())


def _shared_lengths(group: Block) -> np.ndarray:
    """`_shared_length` of every pair. Once sorted, two share the least that any neighbours between do."""
    inputs = [_inputs(sample) for sample in group]
    order = sorted(range(len(group)), key=lambda index: inputs[index].tobytes())
    neighbours = [_common_prefix(inputs[first], inputs[second]) for first, second in pairwise(order)]
    common_NN = np.zeros((len(group), len(group)), dtype=np.int64)
    for rank, index in enumerate(order[:-1]):
        common_NN[index, order[rank + 1 :]] = np.minimum.accumulate(neighbours[rank:])
    prompts_N = np.array([len(sample.prompt_P) for sample in group])
    return np.minimum(common_NN + common_NN.T, np.maximum.outer(prompts_N, prompts_N))


def _shared_length(trunk: Sample, sample: Sample) -> int:
    """In tokens. Past both prompts, two samples agree only by chance, and that is not looked for."""
    if _has_same_prompt(trunk, sample):
        return len(sample.prompt_P)
    longer_prompt = max(len(trunk.prompt_P), len(sample.prompt_P))
    return min(_common_prefix(_inputs(trunk), _inputs(sample)), longer_prompt)


def _has_same_prompt(first: Sample, second: Sample) -> bool:
    return first.prompt_P.tobytes() == second.prompt_P.tobytes()


def _common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


def _inputs(sample: Sample) -> np.ndarray:
    return np.concatenate([sample.prompt_P, sample.response_T[:-1]])


def _length(sample: Sample) -> int:
    return len(sample.prompt_P) + len(sample.response_T) - 1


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
    return len(block[0].prompt_P) + sum(_length(one) - _shared_length(block[0], one) for one in block)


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
    """Lay the row out in `length` tokens. Padding is cut into short segments, which cost little."""
    tokens_S, positions_S, prompt_start_S, prompt_end_S = np.zeros((4, length), dtype=np.int64)
    segment_start_S = np.zeros(length, dtype=np.int64)
    predictors = []

    def place(start: int, tokens: np.ndarray, first_position: int) -> int:
        end = start + len(tokens)
        tokens_S[start:end] = tokens
        positions_S[start:end] = np.arange(first_position, first_position + len(tokens))
        segment_start_S[start:end] = start
        return end

    end = 0
    for block in row:
        trunk_start = end
        end = place(trunk_start, block[0].prompt_P, 0)
        for sample in block:
            shared = _shared_length(block[0], sample)
            start, end = end, place(end, _inputs(sample)[shared:], shared)
            prompt_start_S[start:end], prompt_end_S[start:end] = trunk_start, trunk_start + shared
            places = np.append(np.arange(trunk_start, trunk_start + shared), np.arange(start, end))
            predictors.append(places[len(sample.prompt_P) - 1 :][sample.loss_mask_T])
    segment_start_S[end:] = end + np.arange(length - end) // PADDING_SEGMENT * PADDING_SEGMENT
    starts_N = np.unique(segment_start_S)
    segments = (starts_N, np.append(starts_N[1:], length), prompt_start_S[starts_N], prompt_end_S[starts_N])

    samples = [sample for block in row for sample in block]
    counts = [len(indices) for indices in predictors if len(indices)]
    episode_lengths = [
        np.full(len(indices), sample.episode_length or len(indices))
        for sample, indices in zip(samples, predictors, strict=True)
    ]

    def join(parts: list[np.ndarray], dtype: torch.dtype) -> Tensor:
        return torch.from_numpy(np.concatenate(parts) if parts else np.empty(0)).to(dtype)

    teacher_tokens_TK, teacher_probs_TK = _teacher(samples)
    return PackedRow(
        tokens_S=torch.from_numpy(tokens_S),
        positions_S=torch.from_numpy(positions_S),
        segment_start_S=torch.from_numpy(segment_start_S),
        prompt_start_S=torch.from_numpy(prompt_start_S),
        prompt_end_S=torch.from_numpy(prompt_end_S),
        segments_N4=np.stack(segments, axis=1),
        predictors_T=join(predictors, torch.int64),
        targets_T=join([s.response_T[s.loss_mask_T] for s in samples], torch.int64),
        engine_logprobs_T=join([s.logprobs_T[s.loss_mask_T] for s in samples], torch.float32),
        advantages_T=join([np.full(s.loss_mask_T.sum(), s.advantage) for s in samples], torch.float32),
        sample_T=join([np.full(count, i) for i, count in enumerate(counts)], torch.int64),
        teacher_tokens_TK=teacher_tokens_TK,
        teacher_probs_TK=teacher_probs_TK,
        episode_length_T=join(episode_lengths, torch.int64),
        routing_TLK=_routing(samples),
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


def _routing(samples: Sequence[Sample]) -> Tensor:
    """A sample's first predictor is left out: it is the prompt's, on which a group's samples may disagree."""
    sizes = next((one.routing_TLK.shape[1:] for one in samples if one.routing_TLK is not None), None)
    if sizes is None:
        return torch.empty(0, 0, 0, dtype=torch.int16)
    parts = []
    for sample in samples:
        routing_TLK = np.full((len(sample.response_T), *sizes), -1, np.int16)
        if sample.routing_TLK is not None:
            routing_TLK[1:] = sample.routing_TLK[1:]
        parts.append(routing_TLK[sample.loss_mask_T])
    return torch.from_numpy(np.concatenate(parts))
