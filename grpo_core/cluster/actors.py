"""The Ray actors: thin shells that build a plain object in their own process and pass calls to it.

Building happens in `start`, not `__init__`, so that a failure reaches the driver as itself. Torch waits for
`import_libraries`: the number of threads must be set first, and the sampler never needs it. That call needs
no GPU, so a learner and an engine make it at once even when they take turns.
"""

import asyncio
import math
import os
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np
import ray
from numpy.typing import NDArray
from ray.actor import ActorHandle
from ray.exceptions import RayActorError

from grpo_core.cluster.shell import HeartbeatActor, prepare_for_torch
from grpo_core.common.errors import InputError, ProcessLost
from grpo_core.common.rollouts import Completion, Prompt, Sample, Score, TopTokens
from grpo_core.config import RunConfig
from grpo_core.data.prompt_set import PromptSet
from grpo_core.engines.interface import Engine, Progress, Request
from grpo_core.engines.starting import import_engine, start_engine
from grpo_core.learner.pretrained import ensure_converted
from grpo_core.models.shape import ModelShape
from grpo_core.models.source import ModelSource
from grpo_core.objectives.catalogue import objective_class
from grpo_core.planning.plan import Plan
from grpo_core.rewards.scorer import Scorer, ScorerSpec
from grpo_core.sampling.episode import EpisodeRunner
from grpo_core.sampling.episode_setup import EpisodeSpec
from grpo_core.sampling.evaluation import cost_of_evaluations, evaluate
from grpo_core.sampling.producer import GroupProducer
from grpo_core.sampling.sampler import Sampler, SamplingRound
from grpo_core.store.folder import RunFolder

if TYPE_CHECKING:
    from grpo_core.sampling.agents.runner import AgentRunner


class EngineActor(HeartbeatActor):
    _engine: Engine

    def _check(self) -> None:
        if hasattr(self, "_engine"):
            asyncio.run_coroutine_threadsafe(self._engine.check(), self._loop).result()

    async def import_libraries(self, config: RunConfig, kind: str) -> None:
        if not hasattr(self, "_imported"):  # as it has been after a head start
            prepare_for_torch(_processes_on_cores(config, config.engines.count))
            self._imported = import_engine(kind)

    async def start(
        self, config: RunConfig, source: ModelSource, shape: ModelShape, planned: Plan, seed: int
    ) -> list[str]:
        """Returns warnings, since only the driver's log reaches the terminal and the UI."""
        self._loop = asyncio.get_running_loop()
        with self._imported:
            self._engine = await start_engine(config, ensure_converted(source), shape, planned, seed)
        return await self._engine.warnings()

    async def generate(self, request: Request) -> list[Completion]:
        return await self._engine.generate(request)

    async def top_tokens(self, samples: Sequence[Sample]) -> list[TopTokens]:
        return await asyncio.gather(*map(self._engine.top_tokens, samples))

    async def give_way(self) -> None:
        """To a learner on this GPU, until the next update has finished."""
        if self._engine.keeps_gpu_busy:
            await self._engine.pause(drain=False)

    async def sleep(self, drain: bool) -> None:
        await self._engine.sleep(drain)

    async def begin_update(self, drain: bool) -> None:
        await self._engine.begin_update(drain)

    async def receive(self, message: bytes) -> None:
        await self._engine.receive(message)

    async def finish_update(self, version: int) -> Progress:
        return await self._engine.finish_update(version)

    async def abandon(self) -> None:
        await self._engine.abandon()


class ScorerActor(HeartbeatActor):
    async def start(self, spec: ScorerSpec) -> None:
        self._scorer = Scorer(spec)
        self._scorer.start_workers()

    async def score(
        self, prompt: Prompt, completions: Sequence[Completion], memory: str | None, evolve: bool
    ) -> list[Score]:
        return await self._scorer.score(prompt, completions, memory, evolve)

    async def take_warnings(self) -> list[str]:
        return self._scorer.take_warnings()

    async def waiting_samples(self) -> int:
        return self._scorer.waiting_samples


class SamplerActor(HeartbeatActor):
    async def start(
        self,
        config: RunConfig,
        folder: RunFolder,
        engines: int,
        prompts: PromptSet,
        stop_token_ids: tuple[int, ...],
        episodes: EpisodeSpec,
        reward_hashes: dict[str, str],
    ) -> None:
        self._config, self._stop_token_ids, self._folder = config, stop_token_ids, folder
        self._episodes = _runner_of(episodes)
        share = math.ceil(config.sizes.groups_in_flight / engines)
        self._producer = GroupProducer(rollout=self._episodes.rollout, groups_per_engine=share)
        self._producer.dollars += cost_of_evaluations(folder.evaluations)
        self._sampler = Sampler(
            config, prompts, stop_token_ids, self._producer, folder.rollouts, reward_hashes
        )

    async def add_engine(self, engine: ActorHandle) -> None:
        self._producer.engines.add(_while_alive(engine, "generate"))

    async def add_scorer(self, scorer: ActorHandle) -> None:
        self._producer.scorers.add(_while_alive(scorer, "score"))

    async def take_warnings(self) -> list[str]:
        return [] if isinstance(self._episodes, EpisodeRunner) else self._episodes.take_warnings()

    async def close(self) -> None:
        await self._episodes.close()

    async def advance(self, version: int, queued_samples: int, waiting_for_scorer: int) -> None:
        blocked_samples = waiting_for_scorer + self._episodes.waiting_samples
        await self._sampler.advance(version, queued_samples, blocked_samples)

    async def generate(self, sampling_round: SamplingRound) -> None:
        await self._sampler.generate(sampling_round)

    async def score(self, sampling_round: SamplingRound) -> None:
        await self._sampler.score(sampling_round)

    async def filter(self, sampling_round: SamplingRound) -> int:
        return await self._sampler.filter(sampling_round)

    async def evaluate(self, prompts: PromptSet, version: int) -> dict[str, float]:
        log = self._folder.evaluations
        return await evaluate(self._producer, prompts, version, self._stop_token_ids, self._config, log)


class LearnerActor(HeartbeatActor):
    """Not async, so a repeated call queues behind the first and then finds its work done."""

    def __init__(self, config: RunConfig, on_gpu: bool) -> None:
        super().__init__()
        per_node = config.learners.per_node  # without GPUs, they may all be on one node
        peers = max(per_node) if on_gpu else sum(per_node)
        prepare_for_torch(_processes_on_cores(config, peers))
        if not on_gpu:  # Ray would leave it all of the node's, and torch would open the first
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        self._device = "cuda:0" if on_gpu else "cpu"  # Ray shows each rank one GPU
        self._timeout = timedelta(seconds=config.cluster.task_timeout)

    def import_libraries(self, with_olmo_core: bool = False) -> None:
        import_module("grpo_core.learner.learner")
        if with_olmo_core:
            import_module("grpo_core.learner.backends.olmo_core.backend")

    def host_rendezvous(self) -> tuple[str, int]:
        from grpo_core.weights.process_groups import host_store

        self._store, address = host_store(ray.util.get_node_ip_address(), self._timeout)
        return address

    def start(
        self,
        rank: int,
        address: tuple[str, int],
        config: RunConfig,
        planned: Plan,
        source: ModelSource,
        folder: RunFolder,
        at_most: int,
    ) -> tuple[int | None, list[str]]:
        """Returns the version of the checkpoint that was loaded, and the faults of any passed over."""
        import torch

        from grpo_core.learner.learner import Learner, join_ranks

        if not folder.storage.exists("run.json"):
            raise InputError(
                f"Learner {rank} cannot see {folder.url}. --output_dir must be shared by all nodes."
            )
        self._config, self._plan, device = config, planned, torch.device(self._device)
        join_ranks(address, rank, config.learners.world_size, device, self._timeout)
        update = objective_class(config).update()
        self._learner = Learner(config, update, ensure_converted(source), folder, device, planned, at_most)
        return self._learner.version, self._learner.damaged_checkpoints

    def connect(self, engines: Sequence[ActorHandle]) -> None:
        """For a rank that sends the weights, to these engines."""
        from grpo_core.weights.transports import WeightSender

        def deliver(index: int, message: bytes) -> Future:
            return engines[index].receive.remote(message).future()

        if not hasattr(self, "_buffer"):  # an engine that shares the GPU keeps it mapped
            self._buffer = self._learner.bucket_buffer()
        workers = [self._config.engines.width] * len(engines)
        limit = timedelta(seconds=self._config.cluster.transfer_timeout)
        host = ray.util.get_node_ip_address()
        self._sender = WeightSender(self._plan.layout.transport, self._buffer, deliver, workers, host, limit)

    def send_weights(self, version: int) -> None:
        self._learner.send(version, lambda weights: self._sender.send(weights))

    def train(self, step: int) -> dict[str, float]:
        return self._learner.train(step)

    def logprobs(self, samples: Sequence[Sample]) -> NDArray[np.float64]:
        return self._learner.logprobs(samples)

    def reference_logprobs(self, samples: Sequence[Sample], release: bool) -> NDArray[np.float64]:
        return self._learner.reference_logprobs(samples, release)

    def checkpoint(self, version: int, wait: bool) -> None:
        self._learner.checkpoint(version, wait)

    def export(self, version: int, name: str, stop_token_ids: tuple[int, ...]) -> None:
        self._learner.export(version, name, stop_token_ids)


def _runner_of(episodes: EpisodeSpec) -> "EpisodeRunner | AgentRunner":
    if not episodes.agent:
        return EpisodeRunner(episodes)
    from grpo_core.sampling.agents.runner import AgentRunner  # Other actors need not import a web server.

    return AgentRunner(episodes)


def _while_alive(actor: ActorHandle, method: str) -> Callable[..., Awaitable[Any]]:
    async def call(*args: Any) -> Any:
        try:
            return await getattr(actor, method).remote(*args)
        except RayActorError as error:
            # It may only be out of our reach. We will not use it again, so have the driver replace it.
            await asyncio.to_thread(ray.kill, actor)
            raise ProcessLost(str(error)) from error

    return call


def _processes_on_cores(config: RunConfig, peers: int) -> int:
    """Learners and engines take turns only when `async_steps` is 0."""
    return peers * (2 if config.objective.samples and config.sampling.async_steps else 1)
