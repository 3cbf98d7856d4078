"""Which prompt comes next."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from grpo_core.common.rollouts import Slot
from grpo_core.store.log import Footer


@lru_cache(maxsize=1)
def epoch_order(size: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """RandomState's stream is frozen, so a stored cursor means the same under any NumPy."""
    return np.random.RandomState(seed + epoch).permutation(size)


class PromptOrder:
    """The mixture epoch after epoch, each in its own seeded order. A turn is a place in that order.

    Steps take groups nearly in turn. So a commit says which prompts are stored by one `cursor` and the few
    turns before it that were `deferred`, and a resumed run samples those again, and then the rest.
    """

    def __init__(self, size: int, seed: int) -> None:
        self.cursor = 0  # turns passed, over all epochs
        self._size, self._seed = size, seed
        self._retired: set[int] = set()
        self.deferred: deque[int] = deque()  # by the last commit, and not yet given out again

    @classmethod
    def after(cls, commits: Sequence[Footer], size: int, seed: int, mixture: str) -> Self:
        """A new `mixture` starts at an epoch that no earlier one has used, so `group_id` stays unique."""
        order = cls(size, seed)
        for commit in commits:
            if commit.mixture == mixture:
                order.cursor, order.deferred = commit.cursor, deque(commit.deferred)
                order.retire(commit.retired)
            else:
                epochs = math.ceil(commit.cursor / commit.mixture_size) if commit.mixture_size else 1
                used_ids = max(commit.cursor, epochs * commit.mixture_size)
                order.cursor, order.deferred = size * max(epochs, math.ceil(used_ids / size)), deque()
        return order

    def retire(self, positions: Iterable[int]) -> None:
        self._retired.update(positions)

    def next_prompt(self) -> tuple[int, Slot] | None:
        """The next turn and its slot, or None when every prompt is retired."""
        while len(self._retired) < self._size:
            turn = self.deferred.popleft() if self.deferred else self.cursor
            self.cursor = max(self.cursor, turn + 1)
            epoch, offset = divmod(turn, self._size)
            if (position := int(epoch_order(self._size, self._seed, epoch)[offset])) not in self._retired:
                return turn, Slot(epoch, position)
        return None
