"""Which prompt comes next."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from grpo_core.rollouts import Slot
from grpo_core.store.log import Footer


@lru_cache(maxsize=1)
def epoch_order(size: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """RandomState's stream is frozen, so a stored cursor means the same under any NumPy."""
    return np.random.RandomState(seed + epoch).permutation(size)


class Ledger:
    """Deals out the mixture epoch after epoch, each in its own seeded order.

    Steps take groups in the order dealt, so the commits hold an unbroken prefix of that order. One
    number, `cursor`, therefore says which prompts are stored, and a resumed run deals the rest again.
    """

    def __init__(self, size: int, seed: int) -> None:
        self.cursor = 0  # slots passed, over all epochs
        self._size, self._seed = size, seed
        self._retired: set[int] = set()
        self._epoch, self._order = -1, np.arange(0)

    @classmethod
    def after(cls, commits: Sequence[Footer], size: int, seed: int, mixture: str) -> Self:
        """A new `mixture` starts at an epoch that no earlier one has used, so `group_id` stays unique."""
        ledger = cls(size, seed)
        for commit in commits:
            if commit.mixture == mixture:
                ledger.cursor = commit.cursor
                ledger.retire(commit.retired)
            else:
                epochs = math.ceil(commit.cursor / commit.mixture_size) if commit.mixture_size else 1
                used_ids = max(commit.cursor, epochs * commit.mixture_size)
                ledger.cursor = size * max(epochs, math.ceil(used_ids / size))
        return ledger

    def retire(self, positions: Iterable[int]) -> None:
        self._retired.update(positions)

    def deal(self) -> Slot | None:
        """The next slot, or None when every prompt is retired."""
        while len(self._retired) < self._size:
            epoch, offset = divmod(self.cursor, self._size)
            if epoch != self._epoch:
                self._epoch, self._order = epoch, epoch_order(self._size, self._seed, epoch)
            self.cursor += 1
            if (position := int(self._order[offset])) not in self._retired:
                return Slot(epoch, position)
        return None
