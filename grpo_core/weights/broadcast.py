"""A broadcast from the first learner to the engines' workers, which a dead member cannot hang."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

POLL_SECONDS = 0.0002
CHECK_SECONDS = 0.1
_CALLED_OFF = "called off"

# Destroying a gloo group would wait for its unfinished work.
_abandoned: list[Any] = []


class BroadcastGroup:
    """Apart from the default group, which learners and vLLM each use among themselves. Rank 0 sends."""

    def __init__(
        self, store: dist.Store, rank: int, size: int, device: torch.device, limit: timedelta
    ) -> None:
        self._store, self._limit = store, limit.total_seconds()
        self._group: Any
        if device.type == "cuda":
            # NCCL's own limit kills the process, so ours comes first.
            self._group = dist.ProcessGroupNCCL(store, rank, size, 2 * limit)  # type: ignore[arg-type]
        else:
            self._group = dist.ProcessGroupGloo(store, rank, size, limit)

    def broadcast(self, flat: Tensor, answers: Sequence[Future] = ()) -> None:
        """A failure among `answers`, or on any rank, ends it on every rank. The group is then of no use."""
        try:
            work = self._group.broadcast(flat, 0)
            started = checked = time.monotonic()
            while not work.is_completed():
                time.sleep(POLL_SECONDS)
                if time.monotonic() > checked + CHECK_SECONDS:
                    checked = time.monotonic()
                    self._check(answers, checked - started)
            work.wait()
        except Exception:
            _abandoned.append(self._group)
            with suppress(RuntimeError):  # the store is in the sender, which may be the one that died
                self._store.set(_CALLED_OFF, "")
            self._group.abort()
            raise

    def _check(self, answers: Sequence[Future], waited: float) -> None:
        for answer in answers:
            if answer.done():
                answer.result()
        if self._store.check([_CALLED_OFF]):
            raise ConnectionAbortedError("another member gave the broadcast up")
        if waited > self._limit:
            raise TimeoutError(f"a broadcast of weights took over {self._limit:g} s")
