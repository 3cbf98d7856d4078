"""The engine interface: token ids in; ids, logprobs and policy versions out."""

import asyncio
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec

import numpy as np
from numpy.typing import NDArray
from packaging.version import Version

from grpo_core.common.errors import InputError
from grpo_core.common.rollouts import Completion, Sample, TopTokens
from grpo_core.engines.request_queue import RequestQueue
from grpo_core.models.shape import Routing


@dataclass(frozen=True, eq=False)
class Request:
    """A group to sample. Nothing in the model's generation_config.json adds to these settings."""

    prompt_P: NDArray[np.int32]
    samples: int
    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    stop_token_ids: tuple[int, ...] = ()
    stop_strings: tuple[str, ...] = ()
    seed: tuple[int, ...] = (0,)
    """With a sample's index, seeds that sample in the built-in engine. vLLM draws from one stream,
    unless it is `deterministic`."""
    urgent: bool = False
    with_routing: bool = True
    """If the engine reports any."""


@dataclass(frozen=True)
class EngineSpec:
    """What it takes to start an engine of either kind."""

    model_folder: str
    dtype: str
    max_length: int
    """Prompt and response together, in tokens."""
    max_samples: int
    """The most that are decoded at once."""
    seed: int = 0
    trust_remote_code: bool = False
    deterministic: bool = False
    """Serve one request at a time, since what shares a batch changes how its sums are rounded."""
    top_k: int = 0
    """How many tokens `top_tokens` gives at each position."""
    is_recurrent: bool = False
    transfer_seconds: float = 300.0
    """The longest that a bucket of weights may take to arrive."""
    decodes_in_groups: bool = False
    """Whether a group's samples share their reading of its prompt."""
    is_mixture: bool = False
    routing: Routing | None = None
    """What to report of each sampled token."""
    lora_rank: int = 0
    """If not 0, updates hold only the adapters of `lora_targets`, with their scale already in B."""
    lora_targets: tuple[str, ...] = ()
    compiles: bool = True
    has_fp8_cache: bool = False


@dataclass(frozen=True)
class Progress:
    tokens: int
    """That the engine has ever sampled, those of running requests included."""
    pause_seconds: float | None
    """From the start of the update before this one to the next token, if it interrupted any sample."""
    queued: int
    """Samples that wait for room."""


class Engine(ABC):
    """An update is `begin_update`, any number of `receive` calls, then `finish_update`.

    Nothing is sampled in between, and an update that failed can be begun again.
    """

    keeps_gpu_busy = False
    """If so, a learner on the same GPU would find no gaps to fill, and each does better with it alone."""

    def __init__(self, spec: EngineSpec, cache_tokens: int, shares_prompts: bool) -> None:
        self.version, self._top_k = 0, spec.top_k
        self._queue = RequestQueue(0 if spec.deterministic else cache_tokens, spec.max_samples)
        self._requests: set[asyncio.Task] = set()
        self._shares_prompts = shares_prompts
        self._usual_length: float | None = None
        self._finished_tokens = 0
        self._paused_at = 0.0
        self._pausing: asyncio.Task[None] | None = None
        self._pause_timer: asyncio.Task[float] | None = None
        self._is_asleep, self._changing_state = False, asyncio.Lock()

    @property
    def sampled_tokens(self) -> int:
        return self._finished_tokens + self._running_tokens()

    async def warnings(self) -> list[str]:
        """What the user should know of how this engine started."""
        return []

    async def generate(self, request: Request) -> list[Completion]:
        """Raises ProcessLost if the engine has died."""
        task = asyncio.create_task(self._generate(request))
        self._requests.add(task)
        task.add_done_callback(self._requests.discard)
        return await task

    async def top_tokens(self, sample: Sample) -> TopTokens:
        """The likeliest first, at each token in the sample's loss."""
        tokens_S = np.concatenate([sample.prompt_P, sample.response_T])
        await self._queue.enter(lambda: len(tokens_S), 1, False)
        try:
            return await self._read(tokens_S, len(sample.prompt_P) + np.flatnonzero(sample.loss_mask_T))
        finally:
            self._queue.leave(len(tokens_S), 1)

    async def abandon(self) -> None:
        """Drop every request, because whoever made them has died."""
        for task in self._requests:
            task.cancel()

    async def _generate(self, request: Request) -> list[Completion]:
        prompt = len(request.prompt_P)
        once = prompt if self._shares_prompts else 0

        def room() -> int:
            """For usual responses: reserving `max_tokens` would leave most of the cache empty."""
            response = int(min(self._usual_length or request.max_tokens, request.max_tokens))
            return once + (prompt - once + response) * request.samples

        each = (await self._queue.enter(room, request.samples, request.urgent) - once) // request.samples

        async def sample(index: int) -> Completion:
            completion = await self._sample(request, index)
            self._finished_tokens += len(completion.tokens_T)
            usual = self._usual_length or request.max_tokens
            self._usual_length = usual + (len(completion.tokens_T) - usual) / 64
            return completion

        samples = [asyncio.create_task(sample(index)) for index in range(request.samples)]
        for task in samples:
            task.add_done_callback(lambda _: self._queue.leave(each, 1))
        try:
            return await asyncio.gather(*samples)
        finally:
            self._queue.leave(once, 0)

    async def pause(self, drain: bool) -> None:
        """Until an update has finished. With `drain`, running requests end first. Otherwise they wait."""
        self._queue.close()
        if drain:
            await self._queue.drained()
        self._paused_at = time.monotonic()
        self._pausing = self._pausing or asyncio.create_task(self._pause())
        await asyncio.shield(self._pausing)

    async def sleep(self, drain: bool) -> None:
        """Pauses, and leaves the GPU's memory to the learner. Running requests keep their tokens."""
        await self.pause(drain)
        async with self._changing_state:
            if not self._is_asleep:
                await self._sleep()
                self._is_asleep = True

    async def begin_update(self, drain: bool) -> None:
        await self.pause(drain)
        async with self._changing_state:
            if self._is_asleep:
                await self._wake()
                self._is_asleep = False

    async def finish_update(self, version: int) -> Progress:
        self.version, self._pausing = version, None
        self._mark_running()
        timer, self._pause_timer = self._pause_timer, None
        tokens, pause_seconds = self.sampled_tokens, timer.result() if timer and not timer.cancel() else None
        if self._running_tokens():
            self._pause_timer = asyncio.create_task(self._seconds_until_more(tokens))
        await self._resume()
        self._queue.open()
        return Progress(tokens, pause_seconds, self._queue.queued)

    async def _seconds_until_more(self, tokens: int) -> float:
        started = self._paused_at
        while self.sampled_tokens == tokens:
            await asyncio.sleep(0.002)
        return time.monotonic() - started

    @abstractmethod
    async def receive(self, message: bytes) -> None:
        """Pass a `WeightSender`'s message to the `WeightReceiver` of each worker."""

    @abstractmethod
    async def check(self) -> None:
        """Returns once every process of the engine has answered."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    async def _sample(self, request: Request, index: int) -> Completion: ...

    @abstractmethod
    async def _read(self, tokens_S: NDArray[np.int32], targets_T: NDArray[np.int64]) -> TopTokens:
        """What the model would have put at each of the indices `targets_T`."""

    @abstractmethod
    async def _pause(self) -> None: ...

    @abstractmethod
    async def _sleep(self) -> None: ...

    @abstractmethod
    async def _wake(self) -> None:
        """It stays paused."""

    @abstractmethod
    def _running_tokens(self) -> int: ...

    @abstractmethod
    def _mark_running(self) -> None:
        """Note that further tokens belong to `self.version`."""

    @abstractmethod
    async def _resume(self) -> None: ...


def vllm_keeps_old_state() -> bool:
    """Older releases take a prompt of one token for a decode step, and clear no recurrent state for it."""
    return find_spec("vllm") is not None and Version(version("vllm")) < Version("0.32")


def check_vllm_installed() -> None:
    if find_spec("vllm") is None:
        raise InputError("vLLM is not installed. Install grpo-flow[vllm], or pass --engine builtin.")
