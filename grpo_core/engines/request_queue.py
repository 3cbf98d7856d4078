"""The queue in front of an engine."""

import asyncio
import heapq
import itertools
from collections.abc import Callable

# The tokens of cache that a request needs. It is asked when its turn comes, since the answer is an estimate.
TokenBudget = Callable[[], int]


class RequestQueue:
    """Lets requests in, urgent ones first and otherwise in order, while the engine has room for them."""

    def __init__(self, max_tokens: int, max_samples: int) -> None:
        self._max_tokens, self._max_samples = max_tokens, max_samples
        self._tokens = self._samples = 0
        self._open = True
        self._empty = asyncio.Event()
        self._arrivals = itertools.count()
        self._waiting: list[tuple[bool, int, TokenBudget, int, asyncio.Future[int]]] = []

    @property
    def queued(self) -> int:
        """Samples."""
        return sum(samples for *_, samples, turn in self._waiting if not turn.cancelled())

    async def enter(self, room: TokenBudget, samples: int, urgent: bool) -> int:
        """Returns the tokens that were set aside."""
        turn: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (not urgent, next(self._arrivals), room, samples, turn))
        self._admit()
        try:
            return await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # let in, but cancelled before it could start
                self.leave(turn.result(), samples)
            raise

    def leave(self, tokens: int, samples: int) -> None:
        self._tokens -= tokens
        self._samples -= samples
        if not self._samples:
            self._empty.set()
        self._admit()

    def close(self) -> None:
        self._open = False

    def open(self) -> None:
        self._open = True
        self._admit()

    async def drained(self) -> None:
        if self._samples:
            await self._empty.wait()

    def _admit(self) -> None:
        while self._open and self._waiting:
            *_, room, samples, turn = self._waiting[0]
            tokens = room()
            fits = self._tokens + tokens <= self._max_tokens and self._samples + samples <= self._max_samples
            if self._samples and not fits:  # a request too large for the engine goes in alone
                return
            heapq.heappop(self._waiting)
            if not turn.cancelled():
                self._tokens += tokens
                self._samples += samples
                self._empty.clear()
                turn.set_result(tokens)
