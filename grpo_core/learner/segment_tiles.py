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
    # P counts the pairs of a segment and a tile of its prompt.
    lowest_N = first_T.searchsorted(prompt_start_N)
    segment_P, place_P = _spread(first_T.searchsorted(prompt_end_N) - lowest_N)
    tile_P = lowest_N[segment_P] + place_P
    to_T, wholly_seeing_T = np.zeros((2, len(first_T)), np.int64)
    np.maximum.at(to_T, tile_P, end_N[segment_P])
    np.minimum.at(from_T := to_T.copy(), tile_P, start_N[segment_P])
    sees_all_P = prompt_end_N[segment_P] >= last_T[tile_P]
    np.add.at(wholly_seeing_T, tile_P, (end_N - start_N)[segment_P] * sees_all_P)
    is_whole_T = wholly_seeing_T == to_T - from_T
    return _longest_first(first_T, last_T, from_T, to_T, first_T, end_T, is_whole_T)


def _cut(segments_N4: Indices, size: int) -> tuple[Indices, Indices, Indices]:
    segment_T, place_T = _spread(-((segments_N4[:, 0] - segments_N4[:, 1]) // size))
    own_4T = segments_N4[segment_T].T
    first_T = own_4T[0] + size * place_T
    return first_T, np.minimum(first_T + size, own_4T[1]), own_4T


def _spread(counts_N: Indices) -> tuple[Indices, Indices]:
    """For so many things of each segment: whose each one is, and its place among that segment's."""
    owners = np.arange(len(counts_N)).repeat(counts_N)
    return owners, np.arange(len(owners)) - (counts_N.cumsum() - counts_N)[owners]


def _longest_first(*columns: np.ndarray) -> Indices:
    """The GPU starts them in this order, and would end by waiting for a long one that came late."""
    tokens_T = columns[3] - columns[2] + columns[5] - columns[4]
    return np.stack(columns, axis=1)[np.argsort(-tokens_T, kind="stable")]
