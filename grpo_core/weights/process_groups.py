"""Starting a process group, and a broadcast to the engines' workers that a dead member cannot hang."""

import os
import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from grpo_core.common.threads import in_background

Address = tuple[str, int]

POLL_SECONDS = 0.0002
CHECK_SECONDS = 0.1
_CALLED_OFF = "called off"
# Read when a group is made. Torch's watchdog would end this process when one of its peers has died.
_NO_WATCHDOG = "TORCH_NCCL_BLOCKING_WAIT"

# Destroying a gloo group would wait for its unfinished work.
_abandoned: list[Any] = []


def host_store(host: str, timeout: timedelta) -> tuple[dist.Store, Address]:
    """Listen on a free port of `host` alone. Left to itself, TCPStore listens on every interface."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        host,
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    return store, (host, port)


def join_store(address: Address, timeout: timedelta) -> dist.Store:
    return dist.TCPStore(*address, is_master=False, timeout=timeout)


class BroadcastGroup:
    """Apart from the default group, which learners and vLLM each use among themselves. Rank 0 sends.

    A failure among `answers`, or on any rank, ends the wait on every rank. The group is then of no use.
    """

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        device: torch.device,
        limit: timedelta,
        answers: Sequence[Future] = (),
    ) -> None:
        self._store, self._limit = store, limit.total_seconds()
        # Joining blocks until every member has come, so it is done on a thread that can be left behind.
        # A store's connection serves one call at a time, so that thread gets another.
        own_store = store.clone()  # type: ignore[attr-defined]
        joining = in_background("join broadcast", lambda: _join(own_store, rank, size, device, limit))
        self._poll(joining.done, joining.result, answers)
        self._group = joining.result()

    def broadcast(self, flat: Tensor, answers: Sequence[Future] = ()) -> None:
        try:
            work = self._group.broadcast(flat, 0)
            self._poll(work.is_completed, work.wait, answers)
        except Exception:
            _abandoned.append(self._group)
            self._group.abort()
            raise

    def _poll(
        self, is_done: Callable[[], bool], finish: Callable[[], Any], answers: Sequence[Future]
    ) -> None:
        started = checked = time.monotonic()
        try:
            while not is_done():
                time.sleep(POLL_SECONDS)
                if time.monotonic() > checked + CHECK_SECONDS:
                    checked = time.monotonic()
                    self._check(answers, checked - started)
            finish()
        except Exception:
            with suppress(RuntimeError):  # the store is in the sender, which may be the one that died
                self._store.set(_CALLED_OFF, "")
            raise

    def _check(self, answers: Sequence[Future], waited: float) -> None:
        for answer in answers:
            if answer.done():
                answer.result()
        if self._store.check([_CALLED_OFF]):
            raise ConnectionAbortedError("another member gave the broadcast up")
        if waited > self._limit:
            raise TimeoutError(f"a broadcast of weights took over {self._limit:g} s")


def _join(store: dist.Store, rank: int, size: int, device: torch.device, limit: timedelta) -> Any:
    if device.type != "cuda":
        return dist.ProcessGroupGloo(store, rank, size, limit)
    torch.cuda.set_device(device)
    before = os.environ.get(_NO_WATCHDOG, "0")
    os.environ[_NO_WATCHDOG] = "1"
    try:
        group: Any = dist.ProcessGroupNCCL(store, rank, size, 2 * limit)  # type: ignore[arg-type]
    finally:
        os.environ[_NO_WATCHDOG] = before
    group.broadcast(torch.zeros(1, device=device), 0).wait()  # NCCL connects at the first call
    return group
