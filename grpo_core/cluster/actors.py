"""The Ray actors: thin shells that build a plain object in their own process and pass calls to it.

Building happens in `start`, not `__init__`, so that a failure reaches the driver as itself. Torch is
imported there too: the number of threads must be set first, and the sampler never needs it.
"""

import asyncio
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import psutil
import ray
from ray.actor import ActorHandle

from grpo_core.cluster.placement import Hardware
from grpo_core.cluster.waiting import wait_for
from grpo_core.config import RunConfig
from grpo_core.data.prompt_set import PromptSet
from grpo_core.errors import InputError
from grpo_core.generation.engine import Engine, EngineSpec, Request
from grpo_core.generation.evaluation import evaluate
from grpo_core.generation.memory import MAX_SAMPLES, ModelShape, engine_memory
from grpo_core.generation.producer import GroupProducer
from grpo_core.generation.sampler import Draw, Sampler
from grpo_core.models.source import ModelSource
from grpo_core.rewards.scorer import Scorer, ScorerSpec
from grpo_core.rollouts import Completion, Prompt, Score
from grpo_core.store.folder import RunFolder


class EngineActor:
    _engine: Engine

    def __init__(self) -> None:
        self._failures: asyncio.Queue[Exception] = asyncio.Queue()

    async def watch(self) -> None:
        """Never returns, but fails as soon as this process dies or cannot take its weights."""
        raise await self._failures.get()

    async def start(
        self, config: RunConfig, source: ModelSource, shape: ModelShape, hardware: Hardware, seed: int
    ) -> None:
        _use_share_of_cores(config, config.engines.vllm_num_engines)
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        import torch

        spec = EngineSpec(
            str(source.folder()),
            config.dtype_name(hardware.on_gpu),
            config.max_request_length,
            MAX_SAMPLES,
            seed,
            source.trust_remote_code,
        )
        if hardware.engine == "vllm":
            from grpo_core.generation.vllm_engine import VllmEngine

            gpu_bytes = torch.cuda.get_device_properties(0).total_memory if hardware.on_gpu else None
            self._engine = VllmEngine(
                spec, config.engines, engine_memory(shape, config, gpu_bytes, hardware.shared)
            )
        else:
            from grpo_core.generation.builtin import BuiltinEngine

            self._engine = BuiltinEngine(spec, torch.device("cuda:0" if hardware.on_gpu else "cpu"))

    async def generate(self, request: Request) -> list[Completion]:
        return await self._engine.generate(request)

    async def begin_update(self, drain: bool) -> None:
        await self._engine.begin_update(drain)

    async def receive(self, message: bytes) -> None:
        try:
            await self._engine.receive(message)
        except Exception as error:
            self._failures.put_nowait(error)  # the sender may be stuck in a collective, and never see it
            raise

    async def finish_update(self, version: int) -> int:
        return await self._engine.finish_update(version)

    async def close(self) -> None:
        self._engine.close()


class ScorerActor:
    async def start(self, spec: ScorerSpec) -> None:
        self._scorer = Scorer(spec)

    async def score(self, prompt: Prompt, completions: Sequence[Completion]) -> list[Score]:
        return await self._scorer.score(prompt, completions)

    async def take_warnings(self) -> list[str]:
        return self._scorer.take_warnings()

    async def close(self) -> None:
        self._scorer.close()


class SamplerActor:
    async def start(
        self,
        config: RunConfig,
        prompts: PromptSet,
        stop_token_ids: tuple[int, ...],
        reward_hashes: dict[str, str],
        folder: RunFolder,
        engines: Sequence[ActorHandle],
        scorer: ActorHandle,
    ) -> None:
        self._config, self._stop_token_ids, self._folder = config, stop_token_ids, folder
        self._producer = GroupProducer([engine.generate.remote for engine in engines], scorer.score.remote)
        self._sampler = Sampler(
            config, prompts, stop_token_ids, self._producer, folder.rollouts, reward_hashes
        )

    async def advance(self, version: int) -> None:
        await self._sampler.advance(version)

    async def generate(self, draw: Draw) -> None:
        await self._sampler.generate(draw)

    async def score(self, draw: Draw) -> None:
        await self._sampler.score(draw)

    async def filter(self, draw: Draw) -> int:
        return await self._sampler.filter(draw)

    async def evaluate(self, prompts: PromptSet, version: int) -> dict[str, float]:
        log = self._folder.evaluations
        return await evaluate(self._producer, prompts, version, self._stop_token_ids, self._config, log)


class LearnerActor:
    """Not async, so a repeated call queues behind the first and then finds its work done."""

    def __init__(self, config: RunConfig, hardware: Hardware, rank: int) -> None:
        _use_share_of_cores(config, config.learners.world_size)
        self._config, self._hardware, self._rank = config, hardware, rank
        self._timeout = timedelta(seconds=config.cluster.task_timeout)

    def host_rendezvous(self) -> tuple[str, int]:
        from grpo_core.weights.rendezvous import host_store

        self._store, address = host_store(ray.util.get_node_ip_address(), self._timeout)
        return address

    def start(self, address: tuple[str, int], source: ModelSource, folder: RunFolder, version: int) -> None:
        import torch

        from grpo_core.learner.learner import Learner, join_ranks

        if not folder.storage.exists("run.json"):
            raise InputError(
                f"Learner {self._rank} cannot see {folder.url}. --output_dir must be shared by all nodes."
            )
        device = torch.device("cuda:0" if self._hardware.on_gpu else "cpu")  # Ray shows each rank one GPU
        join_ranks(address, self._rank, self._config.learners.world_size, device, self._timeout)
        self._learner = Learner(self._config, source, folder, device, version)

    def connect(self, engines: Sequence[ActorHandle]) -> None:
        """For the first rank, which sends the weights."""
        from grpo_core.weights.transports import WeightSender

        def post(index: int, message: bytes) -> Callable[[], Any]:
            ref = engines[index].receive.remote(message)
            return lambda: wait_for(
                f"the weight transfer to engine {index}", [ref], self._timeout.total_seconds()
            )

        workers = [self._config.engines.vllm_tensor_parallel_size] * len(engines)
        buffer, host = self._learner.bucket_buffer(), ray.util.get_node_ip_address()
        self._sender = WeightSender(self._hardware.transport, buffer, post, workers, host)

    def send_weights(self, version: int) -> None:
        self._learner.gather(version, lambda weights: self._sender.send(weights))

    def train(self, step: int) -> dict[str, float]:
        return self._learner.train(step)

    def checkpoint(self, version: int) -> None:
        self._learner.checkpoint(version)

    def export(self, version: int, name: str, stop_token_ids: tuple[int, ...]) -> None:
        self._learner.export(version, name, stop_token_ids)


def _use_share_of_cores(config: RunConfig, peers: int) -> None:
    """Ray allows an actor one thread. Learners and engines take turns only when `async_steps` is 0."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1
    sharers = peers * (2 if config.sampling.async_steps else 1)
    os.environ["OMP_NUM_THREADS"] = str(min(max(cores // sharers, 1), 16))
