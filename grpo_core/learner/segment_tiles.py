"""The tiles of a row's attention, for a kernel that starts a new tile at each prompt and each response.

A tile is some neighbouring tokens, and the two spans that they meet. N counts segments, and T tiles.
"""

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


def query_tiles(segments_N4: Indices, size: int) -> Indices:
    """Each tile's first token and end, the span of its prompt, and that of its own segment so far."""
    first_T, last_T, (start_T, _, prompt_start_T, prompt_end_T) = _cut(segments_N4, size)
    return _longest_first(first_T, last_T, prompt_start_T, prompt_end_T, start_T, last_T)


def key_tiles(segments_N4: Indices, size: int) -> Indices:
    """Each tile's first token and end, the span of the other segments that see it, and the rest of its own.

    A last column says whether every token in the first span sees the whole tile, as a group sees its prompt.
    """
    first_T, last_T, (_, end_T, _, _) = _cut(segments_N4, size)
    start_N, end_N, prompt_start_N, prompt_end_N = segments_N4.T
    sees_TN = (prompt_start_N <= first_T[:, None]) & (first_T[:, None] < prompt_end_N)
    to_T = np.where(sees_TN, end_N, 0).max(axis=1)
    from_T = np.where(sees_TN, start_N, to_T[:, None]).min(axis=1)
    within_TN = (from_T[:, None] <= start_N) & (start_N < to_T[:, None])
    is_whole_T = ~(within_TN & (prompt_end_N < last_T[:, None])).any(axis=1)
    return _longest_first(first_T, last_T, from_T, to_T, first_T, end_T, is_whole_T)


def _cut(segments_N4: Indices, size: int) -> tuple[Indices, Indices, Indices]:
    counts_N = -((segments_N4[:, 0] - segments_N4[:, 1]) // size)
    own_4T = segments_N4.repeat(counts_N, axis=0).T
    first_T = own_4T[0] + size * (np.arange(counts_N.sum()) - (counts_N.cumsum() - counts_N).repeat(counts_N))
    return first_T, np.minimum(first_T + size, own_4T[1]), own_4T


def _longest_first(*columns: np.ndarray) -> Indices:
    """The GPU starts them in this order, and would end by waiting for a long one that came late."""
    tokens_T = columns[3] - columns[2] + columns[5] - columns[4]
    return np.stack(columns, axis=1)[np.argsort(-tokens_T, kind="stable")]
