"""A step's rows on these learners: how long they are, which packing is quickest, and each rank's share."""

import math
from collections.abc import Sequence

import torch.distributed as dist

from grpo_core.common.rollouts import Sample
from grpo_core.learner.attention import TILE
from grpo_core.learner.packing import (
    PackedRow,
    Row,
    collate,
    pack,
    pack_groups,
    row_length,
    rows_of_rank,
    whole_groups,
)
from grpo_core.learner.state import TrainState
from grpo_core.planning.timing import ROW_COST

SHORTEST_ROW = 4096  # tokens, on a GPU. The compiler would make several more graphs for shorter rows.


def row_capacity(state: TrainState, longest: int, total: int) -> int:
    """For `total` tokens, whose `longest` sample must fit even if the length limit has since been lowered."""
    if not state.policy.can_pack:
        return 0  # nothing fits beside a row's first sample or group
    # A small step is cut short enough to give every rank a row.
    share = total // _rows_at_once(state) + longest
    return max(min(state.rows.tokens, share), state.rows.least_tokens, longest)


def quickest_rows(state: TrainState, samples: Sequence[Sample], capacity: int) -> list[Row]:
    def cost(rows: list[Row]) -> int:
        """In tokens. Ranks wait for each other at every row."""
        lengths = sorted((_padded_length(state, row, capacity) for row in rows), reverse=True)
        return sum(length + ROW_COST for length in lengths[:: _rows_at_once(state)])

    return pack(samples, capacity, state.shares_prompts, cost)


def own_rows(state: TrainState, rows: Sequence[Row], capacity: int) -> list[tuple[Row, PackedRow]]:
    """This rank's share, each also laid out on its device."""
    own = rows_of_rank(rows, dist.get_rank() // state.config.learners.ranks_per_row, _rows_at_once(state))
    return [(row, collate(row, _padded_length(state, row, capacity)).to(state.device)) for row in own]


def rows_of_whole_groups(
    state: TrainState, samples: Sequence[Sample]
) -> tuple[list[Row], list[tuple[Row, PackedRow]]]:
    groups = whole_groups(samples, state.shares_prompts)
    capacity = row_capacity(state, max(map(row_length, groups)), sum(map(row_length, groups)))
    rows = pack_groups(groups, capacity)
    return rows, own_rows(state, rows, capacity)


def _rows_at_once(state: TrainState) -> int:
    return dist.get_world_size() // state.config.learners.ranks_per_row


def _padded_length(state: TrainState, row: Row, capacity: int) -> int:
    together = state.config.learners.ranks_per_row  # neighbouring ranks, which split a row evenly
    if state.device.type != "cuda" or not state.policy.can_pack:
        length, unit = row_length(row) or 1, together
    elif state.policy.takes_any_length:
        length, unit = max(row_length(row), min(SHORTEST_ROW, capacity)), TILE
    else:
        length, unit = capacity, math.lcm(TILE, together)
    return length + -length % unit
