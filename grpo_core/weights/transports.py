"""Three ways for a bucket to get from the first learner to the engines.

A transport has a sending half and a receiving half. The sender posts small messages to every engine,
which hands them to the `WeightReceiver` of each of its workers:

| Transport   | The message holds    | The weights go through              |
|-------------|----------------------|-------------------------------------|
| `cpu`       | the bucket itself    | host memory                         |
| `ipc`       | the bucket's layout  | a buffer on the GPU that both share |
| `broadcast` | the bucket's layout  | NCCL (gloo on CPUs)                 |

vLLM's own transfer engines are not used: their sending side differs between the versions that we
support, their NCCL calls have no time limit, and the built-in engine could not share them.
"""

import pickle
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from grpo_core.weights.broadcast import BroadcastGroup
from grpo_core.weights.buckets import Layout, bucket_length, fill_buckets, open_bucket
from grpo_core.weights.rendezvous import host_store, join_store

# Starts delivering a message to engine i, and returns its answer.
Post = Callable[[int, bytes], futures.Future]


class _Inbox(Protocol):
    def take(self, layout: Layout, payload: bytes | None) -> Tensor: ...


@dataclass
class _HostInbox:
    dtype: torch.dtype

    def take(self, layout: Layout, payload: bytes | None) -> Tensor:
        with warnings.catch_warnings(action="ignore"):  # about the buffer being read-only; it is only read
            return torch.frombuffer(payload, dtype=self.dtype)


class _IpcInbox:
    def __init__(self, rebuild: Callable[..., Tensor], handle: tuple[Any, ...]) -> None:
        self._buffer = rebuild(*handle)

    def take(self, layout: Layout, payload: bytes | None) -> Tensor:
        return self._buffer


class _BroadcastInbox:
    def __init__(self, group: BroadcastGroup, dtype: torch.dtype, device: torch.device) -> None:
        self._group, self._dtype, self._device = group, dtype, device

    def take(self, layout: Layout, payload: bytes | None) -> Tensor:
        flat = torch.empty(bucket_length(layout), dtype=self._dtype, device=self._device)
        self._group.broadcast(flat)
        return flat


class WeightReceiver:
    """The receiving half, in one worker of one engine."""

    _inbox: _Inbox

    def __init__(
        self, load: Callable[[list[tuple[str, Tensor]]], object], device: torch.device, worker: int = 0
    ) -> None:
        self._load, self._device, self._worker = load, device, worker

    def handle(self, message: bytes) -> None:
        match pickle.loads(message):
            case ("cpu", dtype):
                self._inbox = _HostInbox(dtype)
            case ("ipc", rebuild, handle):
                self._inbox = _IpcInbox(rebuild, handle)
            case ("broadcast", dtype, address, first_rank, size, limit):
                store = join_store(address, limit)
                group = BroadcastGroup(store, first_rank + self._worker, size, self._device, limit)
                self._inbox = _BroadcastInbox(group, dtype, self._device)
            case ("bucket", layout, payload):
                self._load(open_bucket(layout, self._inbox.take(layout, payload)))
                _synchronize(self._device)  # the sender may overwrite its buffer once we answer


class WeightSender:
    """The sending half. After any failure, or a change of engines, a new one is needed.

    `workers` gives the number of workers in each engine, and `limit` the time that one bucket may take.
    """

    def __init__(
        self,
        transport: str,
        buffer: Tensor,
        post: Post,
        workers: Sequence[int],
        host: str,
        limit: timedelta = timedelta(minutes=5),
    ) -> None:
        self._transport, self._buffer, self._post, self._limit = transport, buffer, post, limit
        self._engines = range(len(workers))
        if transport == "broadcast":
            store, address = host_store(host, limit)
            size = 1 + sum(workers)
            answers = [
                self._greet(i, buffer.dtype, address, 1 + sum(workers[:i]), size, limit)
                for i in self._engines
            ]
            self._group = BroadcastGroup(store, 0, size, buffer.device, limit)
        elif transport == "ipc":
            answers = [self._greet(i, *reduce_tensor(buffer)) for i in self._engines]
        else:
            answers = [self._greet(i, buffer.dtype) for i in self._engines]
        self._wait(answers)

    def send(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Returns once every engine has loaded every tensor."""
        for layout, flat in fill_buckets(weights, self._buffer):
            _synchronize(flat.device)
            payload = flat.cpu().view(torch.uint8).numpy().tobytes() if self._transport == "cpu" else None
            message = pickle.dumps(("bucket", layout, payload))
            answers = [self._post(i, message) for i in self._engines]
            if self._transport == "broadcast":
                self._group.broadcast(flat, answers)
            self._wait(answers)

    def _greet(self, engine: int, *details: object) -> futures.Future:
        return self._post(engine, pickle.dumps((self._transport, *details)))

    def _wait(self, answers: Sequence[futures.Future]) -> None:
        done, late = futures.wait(answers, self._limit.total_seconds(), futures.FIRST_EXCEPTION)
        for answer in done:
            answer.result()
        if late:
            raise TimeoutError(f"an engine took over {self._limit.total_seconds():g} s to load a bucket")


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
