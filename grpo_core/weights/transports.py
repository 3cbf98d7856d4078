"""Three ways for a bucket, which is many tensors laid end to end, to get from the first learner to engines.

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

import math
import pickle
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass
from datetime import timedelta
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from grpo_core.weights.process_groups import Address, BroadcastGroup, host_store, join_store

# Large on a GPU, where each bucket costs a round trip; small on a CPU, where each costs fresh memory.
BUCKET_BYTES = {"cuda": 2**30, "cpu": 2**24}

# The name and shape of each tensor in a bucket, in order.
Layout = list[tuple[str, tuple[int, ...]]]
# Starts delivering a message to engine i, and returns its answer.
Deliver = Callable[[int, bytes], futures.Future]


@dataclass(frozen=True)
class _Bucket:
    layout: Layout
    payload: bytes | None


# Gives a worker the weights of a bucket.
_Fetch = Callable[[_Bucket], Tensor]


@dataclass(frozen=True)
class _UseHost:
    dtype: torch.dtype

    def open(self, device: torch.device, worker: int) -> _Fetch:
        def take(bucket: _Bucket) -> Tensor:
            with warnings.catch_warnings(action="ignore"):  # that the bytes are read-only
                return torch.frombuffer(bucket.payload, dtype=self.dtype)

        return take


@dataclass(frozen=True)
class _UseIpc:
    rebuild: Callable[..., Tensor]
    handle: tuple[Any, ...]

    def open(self, device: torch.device, worker: int) -> _Fetch:
        buffer = self.rebuild(*self.handle)
        return lambda bucket: buffer


@dataclass(frozen=True)
class _UseBroadcast:
    dtype: torch.dtype
    address: Address
    first_rank: int
    size: int
    limit: timedelta

    def open(self, device: torch.device, worker: int) -> _Fetch:
        store = join_store(self.address, self.limit)
        group = BroadcastGroup(store, self.first_rank + worker, self.size, device, self.limit)

        def take(bucket: _Bucket) -> Tensor:
            flat = torch.empty(_bucket_length(bucket.layout), dtype=self.dtype, device=device)
            group.broadcast(flat)
            return flat

        return take


class WeightReceiver:
    """The receiving half, in one worker of one engine."""

    _fetch: _Fetch

    def __init__(
        self, load: Callable[[list[tuple[str, Tensor]]], object], device: torch.device, worker: int = 0
    ) -> None:
        self._load, self._device, self._worker = load, device, worker

    def handle(self, pickled: bytes) -> None:
        """A sender's first message says which transport to use. The rest are buckets."""
        if isinstance(message := pickle.loads(pickled), _Bucket):
            self._load(_open_bucket(message.layout, self._fetch(message)))
            _synchronize(self._device)  # the sender may overwrite its buffer once we answer
        else:
            self._fetch = message.open(self._device, self._worker)


class WeightSender:
    """The sending half. After any failure, or a change of engines, a new one is needed.

    `workers` gives the number of workers in each engine, and `limit` the time that one bucket may take.
    """

    def __init__(
        self,
        transport: str,
        buffer: Tensor,
        deliver: Deliver,
        workers: Sequence[int],
        host: str,
        limit: timedelta = timedelta(minutes=5),
    ) -> None:
        self._transport, self._buffer, self._deliver, self._limit = transport, buffer, deliver, limit
        self._engines = range(len(workers))
        if transport == "broadcast":
            store, address = host_store(host, limit)
            *first_ranks, size = accumulate(workers, initial=1)
            answers = self._handshake(
                _UseBroadcast(buffer.dtype, address, r, size, limit) for r in first_ranks
            )
            self._group = BroadcastGroup(store, 0, size, buffer.device, limit, answers)
        elif transport == "ipc":
            answers = self._handshake(_UseIpc(*reduce_tensor(buffer)) for _ in workers)
        else:
            answers = self._handshake(_UseHost(buffer.dtype) for _ in workers)
        self._wait(answers)

    def send(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Returns once every engine has loaded every tensor."""
        for layout, flat in _fill_buckets(weights, self._buffer):
            _synchronize(flat.device)
            payload = flat.cpu().view(torch.uint8).numpy().tobytes() if self._transport == "cpu" else None
            message = pickle.dumps(_Bucket(layout, payload))
            answers = [self._deliver(i, message) for i in self._engines]
            if self._transport == "broadcast":
                self._group.broadcast(flat, answers)
            self._wait(answers)

    def _handshake(self, messages: Iterable[object]) -> list[futures.Future]:
        return [self._deliver(engine, pickle.dumps(message)) for engine, message in enumerate(messages)]

    def _wait(self, answers: Sequence[futures.Future]) -> None:
        done, late = futures.wait(answers, self._limit.total_seconds(), futures.FIRST_EXCEPTION)
        for answer in done:
            answer.result()
        if late:
            raise TimeoutError(f"an engine took over {self._limit.total_seconds():g} s to load a bucket")


def _fill_buckets(weights: Iterable[tuple[str, Tensor]], buffer: Tensor) -> Iterator[tuple[Layout, Tensor]]:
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


def _bucket_length(layout: Layout) -> int:
    return sum(math.prod(shape) for _, shape in layout)


def _open_bucket(layout: Layout, flat: Tensor) -> list[tuple[str, Tensor]]:
    """Views into `flat`; nothing is copied."""
    pieces = flat[: _bucket_length(layout)].split([math.prod(shape) for _, shape in layout])
    return [(name, piece.view(shape)) for (name, shape), piece in zip(layout, pieces, strict=True)]


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
