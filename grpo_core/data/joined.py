"""Tokenised sources, one after another, under one numbering."""

import bisect
import copy
import hashlib
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Generic, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T", covariant=True)


class Tokenised(Protocol[T]):
    fingerprint: str
    longest: int
    notes: dict[str, int]

    def __len__(self) -> int: ...

    def __getitem__(self, position: int) -> T: ...

    def keys(self) -> NDArray[np.int64]:
        """For each position, a hash that is equal for rows that set the same task."""


class Joined(Generic[T]):
    """It pickles as its sources' paths, so only for use on the same machine."""

    def __init__(self, sources: Sequence[Tokenised[T]] = ()) -> None:
        self._sources = tuple(sources)
        self._starts = [0, *itertools.accumulate(map(len, sources))]
        self._left_out = self._kept_before = np.arange(0)
        self.fingerprint_as_read = hashlib.sha256(
            "".join(s.fingerprint for s in sources).encode()
        ).hexdigest()
        """Covers the rows' content and order, and no file's path."""
        self.fingerprint = self.fingerprint_as_read
        """Also covers the rows that `without` has taken out."""
        self.longest = max((source.longest for source in sources), default=0)
        """In tokens."""
        self.notes = dict(sum((Counter(source.notes) for source in sources), Counter[str]()))
        """How many rows were read in each of the ways of `notes.NOTES`."""

    def __len__(self) -> int:
        return self._starts[-1] - len(self._left_out)

    def __getitem__(self, position: int) -> T:
        position = range(len(self))[position]
        position += int(self._kept_before.searchsorted(position, "right"))
        index = bisect.bisect_right(self._starts, position) - 1
        return self._sources[index][position - self._starts[index]]

    def __iter__(self) -> Iterator[T]:
        return (self[position] for position in range(len(self)))

    def as_read(self) -> "Joined[T]":
        """With the rows that `without` has taken out."""
        return Joined(self._sources)

    def keys(self) -> NDArray[np.int64]:
        return np.delete(np.concatenate([np.arange(0), *(s.keys() for s in self._sources)]), self._left_out)

    def without(self, is_left_out: NDArray[np.bool_]) -> Self:
        """`is_left_out` has an entry for each position."""
        if not is_left_out.any():
            return self
        positions, fewer = np.flatnonzero(is_left_out), copy.copy(self)
        positions += self._kept_before.searchsorted(positions, "right")
        fewer._left_out = np.union1d(self._left_out, positions).astype("<i8")
        fewer._kept_before = fewer._left_out - np.arange(len(fewer._left_out))
        fewer.fingerprint = hashlib.sha256(
            self.fingerprint_as_read.encode() + fewer._left_out.tobytes()
        ).hexdigest()
        return fewer


def task_key(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)
