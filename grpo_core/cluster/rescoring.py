"""Scores a rescore's steps here, or on a Ray cluster, whose actors read and write the run folder."""

import asyncio
import os
from collections.abc import Iterator, Sequence
from concurrent import futures
from contextlib import ExitStack, closing, suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from grpo_core.analysis.rescore import OnDone, rescore_with
from grpo_core.analysis.step_scorer import STEPS_IN_FLIGHT, RescoreJob, ScoredStep, StepScorer
from grpo_core.cluster.startup import connect
from grpo_core.cluster.waiting import wait_for
from grpo_core.common.errors import InputError, RunError

# One process decodes the text for its reward workers, and can keep about this many busy.
_CORES_PER_ACTOR = 8


def rescore(url: str, settings: Sequence[str] | dict[str, Any] = (), name: str | None = None) -> str:
    """On the cluster at `ray_address`, or with none on this machine. Returns the name of the result."""
    return rescore_with(_score_steps, url, settings, name)


def _score_steps(job: RescoreJob, steps: Sequence[int], on_done: OnDone) -> None:
    if job.config.cluster.ray_address:
        _score_on_cluster(job, steps, on_done)
    else:
        asyncio.run(_score_here(job, iter(steps), on_done))


async def _score_here(job: RescoreJob, steps: Iterator[int], on_done: OnDone) -> None:
    seconds = job.config.cluster.task_timeout

    async def take_steps(scorer: StepScorer) -> None:
        for step in steps:
            try:
                on_done(await asyncio.wait_for(scorer.rescore(step), seconds))
            except TimeoutError:
                raise RunError(
                    f"Gave up scoring step {step} after {seconds:g} s. --task_timeout sets this limit."
                ) from None

    with closing(StepScorer(job, len(os.sched_getaffinity(0)))) as scorer:
        await asyncio.gather(*(take_steps(scorer) for _ in range(STEPS_IN_FLIGHT)))


class RescoreActor:
    async def start(self, job: RescoreJob, cores: int) -> None:
        if not job.folder.storage.exists("run.json"):
            raise InputError(f"A node of the cluster cannot see {job.folder.url}. All must share it.")
        self._scorer = StepScorer(job, cores)

    async def rescore(self, step: int) -> ScoredStep:
        return await self._scorer.rescore(step)

    async def close(self) -> None:
        self._scorer.close()


def _score_on_cluster(job: RescoreJob, steps: Sequence[int], on_done: OnDone) -> None:
    seconds = job.config.cluster.task_timeout
    with connect(job.config.cluster.ray_address), ExitStack() as stack:
        actors, starts = [], []
        for node, cores in _shares()[: len(steps)]:
            placement = NodeAffinitySchedulingStrategy(node, soft=False)
            actor: Any = ray.remote(RescoreActor).options(num_cpus=0, scheduling_strategy=placement).remote()
            stack.callback(_stop, actor)
            actors.append(actor)
            starts.append(actor.start.remote(job, cores))
        wait_for("the start of the scorers", starts, seconds)

        idle, waiting = actors * STEPS_IN_FLIGHT, list(reversed(steps))
        running: dict[futures.Future, tuple[Any, int, ray.ObjectRef]] = {}
        while waiting or running:
            while idle and waiting:
                actor, step = idle.pop(), waiting.pop()
                ref = actor.rescore.remote(step)
                running[ref.future()] = (actor, step, ref)
            done, _ = futures.wait(running, seconds, futures.FIRST_COMPLETED)
            if not done:
                raise RunError(f"No step was scored in {seconds:g} s. --task_timeout sets this limit.")
            for actor, step, ref in map(running.pop, done):
                on_done(*wait_for(f"the scoring of step {step}", [ref], seconds))
                idle.append(actor)


def _shares() -> list[tuple[str, int]]:
    """A node and a number of its cores for each actor."""
    cores = {node["NodeID"]: int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]}
    if not any(cores.values()):
        raise RunError("The Ray cluster has no node with a CPU to score on.")
    return [
        (node, min(count - taken, _CORES_PER_ACTOR))
        for node, count in cores.items()
        for taken in range(0, count, _CORES_PER_ACTOR)
    ]


def _stop(actor: Any) -> None:
    with suppress(Exception):  # it may be dead or stuck, and is killed anyway
        wait_for("a scorer to close", [actor.close.remote()], 10)
    ray.kill(actor)
