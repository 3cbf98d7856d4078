"""Tokenised sources, one after another under one numbering, less the rows that are held out."""

import bisect
import copy
import itertools
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from grpo_core.common.errors import InputError

logger = logging.getLogger("grpo")

T = TypeVar("T", covariant=True)
Rows = TypeVar("Rows", bound="Mixture")


class TokenisedSource(ABC, Generic[T]):
    """One source in the cache: each distinct row once, and the order in which the mixture takes them."""

    folder: Path
    fingerprint: str
    longest: int
    notes: dict[str, int]
    _order: NDArray[np.integer]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.folder,)

    def __len__(self) -> int:
        return len(self._order)

    @abstractmethod
    def __getitem__(self, position: int) -> T: ...

    @abstractmethod
    def keys(self) -> NDArray[np.int64]:
        """For each position, a hash that is equal for rows that set the same task."""


class Mixture(Generic[T]):
    """It pickles as its sources' paths, so only for use on the same machine."""

    def __init__(self, sources: Sequence[TokenisedSource[T]] = ()) -> None:
        self._sources = tuple(sources)
        self._starts = [0, *itertools.accumulate(map(len, sources))]
        self._left_out = self._kept_before = np.arange(0)
        self.fingerprint_as_read = sha256("".join(s.fingerprint for s in sources).encode()).hexdigest()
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

    def as_read(self) -> "Mixture[T]":
        """With the rows that `without` has taken out."""
        return Mixture(self._sources)

    def source_sizes(self) -> list[int]:
        """How many positions each source fills."""
        return np.diff(self._starts - self._left_out.searchsorted(self._starts)).tolist()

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
        fewer.fingerprint = sha256(self.fingerprint_as_read.encode() + fewer._left_out.tobytes()).hexdigest()
        return fewer


def task_key(content: bytes) -> int:
    return int.from_bytes(sha256(content).digest()[:8], "little", signed=True)


def without_held_out(train: Rows, held_out: Rows, has_begun: bool = False) -> Rows:
    """A run that `has_begun` is never left with nothing to go on with."""
    if not (train and held_out):
        return train
    is_held_out = np.isin(train.keys(), held_out.keys())
    if is_held_out.all():
        problem = f"All {len(train):,} training rows are also in dataset_mixer_eval_list"
        if has_begun:
            logger.warning(f"{problem}, so the evaluation measures only what was trained on.")
            return train
        raise InputError(
            f"{problem}, which leaves none to train on. To hold out part of one file, give "
            "--dataset_mixer_list_splits 'train[:-100]' and --dataset_mixer_eval_list_splits 'train[-100:]'."
        )
    if count := int(is_held_out.sum()):
        logger.warning(f"Took {count:,} of {len(train):,} rows out of training, as they equal held-out ones.")
    return train.without(is_held_out)
