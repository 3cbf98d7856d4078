"""Weights travel in buckets: many tensors laid end to end in one reused buffer."""

import math
from collections.abc import Iterable, Iterator

from torch import Tensor

# Large on a GPU, where each bucket costs a round trip; small on a CPU, where each costs fresh memory.
BUCKET_BYTES = {"cuda": 2**30, "cpu": 2**24}

# The name and shape of each tensor in a bucket, in order.
Layout = list[tuple[str, tuple[int, ...]]]


def fill_buckets(weights: Iterable[tuple[str, Tensor]], buffer: Tensor) -> Iterator[tuple[Layout, Tensor]]:
    """Yields the filled part of `buffer`, which the next bucket overwrites. Each tensor must fit in it."""
    layout: Layout = []
    used = 0
    for name, tensor in weights:
        if used + tensor.numel() > len(buffer):
            yield layout, buffer[:used]
            layout, used = [], 0
        buffer[used : used + tensor.numel()].copy_(tensor.reshape(-1))
        layout.append((name, tuple(tensor.shape)))
        used += tensor.numel()
    if layout:
        yield layout, buffer[:used]


def bucket_length(layout: Layout) -> int:
    return sum(math.prod(shape) for _, shape in layout)


def open_bucket(layout: Layout, flat: Tensor) -> list[tuple[str, Tensor]]:
    """Views into `flat`; nothing is copied."""
    pieces = flat[: bucket_length(layout)].split([math.prod(shape) for _, shape in layout])
    return [(name, piece.view(shape)) for (name, shape), piece in zip(layout, pieces, strict=True)]
