"""The driver's view of a run's actors. Each method blocks until the work it names is done."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray.actor import ActorHandle

from grpo_core.cluster.actors import EngineActor, LearnerActor, SamplerActor, ScorerActor
from grpo_core.cluster.placement import ActorOptions, Placement, reserve
from grpo_core.cluster.startup import connect
from grpo_core.cluster.waiting import wait_for
from grpo_core.errors import RunError
from grpo_core.generation.sampler import Draw
from grpo_core.run.setup import RunSetup

logger = logging.getLogger("grpo")

# Ray's default of 1,000 would let queued groups block the calls that update the weights.
UNLIMITED_CALLS = {"max_concurrency": 1_000_000}
CLOSE_SECONDS = 5


class Team:
    def __init__(self, setup: RunSetup, placement: Placement) -> None:
        self._setup, self._config, self._hardware = setup, setup.config, placement.hardware
        self._engines = [_spawn(EngineActor, options | UNLIMITED_CALLS) for options in placement.engines]
        self._learners = [
            _spawn(LearnerActor, options, self._config, self._hardware, rank)
            for rank, options in enumerate(placement.learners)
        ]
        self._alarms = [call.future() for call in _each(self._engines, "watch")]
        self._scorer = _spawn(ScorerActor, placement.beside_driver | UNLIMITED_CALLS)
        self._sampler = _spawn(SamplerActor, placement.beside_driver)

    def start(self) -> None:
        """Engines and learners load side by side."""
        setup, config, inputs = self._setup, self._config, self._setup.inputs
        first_seed = config.run.seed + setup.stored_steps * len(self._engines)  # a resume repeats no stream
        starting = [
            engine.start.remote(config, inputs.source, inputs.shape, self._hardware, first_seed + index)
            for index, engine in enumerate(self._engines)
        ]
        starting.append(self._scorer.start.remote(inputs.scoring))
        starting.append(
            self._sampler.start.remote(
                config,
                inputs.prompts,
                inputs.stop_token_ids,
                inputs.scoring.hashes,
                setup.folder,
                self._engines,
                self._scorer,
            )
        )
        if self._learners:
            address = self._learners[0].host_rendezvous.remote()
            starting += _each(
                self._learners, "start", address, inputs.source, setup.folder, setup.checkpointed_steps
            )
        self._wait("the start of the engines and learners", starting)
        self._wait("the set-up of weight transfer", _each(self._learners[:1], "connect", self._engines))

    def generate(self, draw: Draw) -> None:
        self._wait(f"generation for step {draw.step}", [self._sampler.generate.remote(draw)])

    def score(self, draw: Draw) -> None:
        self._wait(f"scoring for step {draw.step}", [self._sampler.score.remote(draw)])
        self._show_reward_warnings()

    def filter(self, draw: Draw) -> int:
        return self._wait(f"the commit of step {draw.step}", [self._sampler.filter.remote(draw)])[0]

    def train(self, step: int) -> dict[str, float]:
        return self._wait(f"training on step {step}", _each(self._learners, "train", step))[0]

    def sync_weights(self, version: int) -> int:
        """Returns how many tokens the engines have sampled since they started."""
        what = f"the sync of policy version {version}"
        self._wait(what, _each(self._engines, "begin_update", not self._config.sampling.inflight_updates))
        self._wait(what, _each(self._learners, "send_weights", version))
        sampled = self._wait(what, _each(self._engines, "finish_update", version))
        self._wait(what, [self._sampler.advance.remote(version)])
        return sum(sampled)

    def evaluate(self, version: int) -> dict[str, float]:
        call = self._sampler.evaluate.remote(self._setup.inputs.eval_prompts, version)
        (metrics,) = self._wait(f"the evaluation of policy version {version}", [call])
        self._show_reward_warnings()
        return metrics

    def checkpoint(self, version: int) -> None:
        self._wait(f"checkpoint {version}", _each(self._learners, "checkpoint", version))

    def export(self, version: int, name: str) -> None:
        stop_token_ids = self._setup.inputs.stop_token_ids
        self._wait(f"the export of {name}", _each(self._learners, "export", version, name, stop_token_ids))

    def stop_sampling(self) -> None:
        """Ends any wait for the sampler, with an error."""
        ray.kill(self._sampler)

    def close(self) -> None:
        """Engines and the scorer have child processes, so they are asked before they are killed."""
        for actor in (self._sampler, *self._learners):
            ray.kill(actor)
        parents = [*self._engines, self._scorer]
        for closing in _each(parents, "close"):
            with suppress(RunError, OSError):
                wait_for("shutdown", [closing], CLOSE_SECONDS)
        for actor in parents:
            ray.kill(actor)

    def _show_reward_warnings(self) -> None:
        for warning in self._wait("the scorer's warnings", [self._scorer.take_warnings.remote()])[0]:
            logger.warning(warning)

    def _wait(self, what: str, refs: Sequence[ray.ObjectRef]) -> list[Any]:
        return wait_for(what, refs, self._config.cluster.task_timeout, self._alarms)


@contextmanager
def start_team(setup: RunSetup) -> Iterator[Team]:
    """A run with no training prompts gets no learners."""
    with (
        connect(setup.config.cluster.ray_address) as is_private,
        reserve(setup.config, is_private, with_learners=bool(setup.inputs.prompts)) as placement,
    ):
        logger.info("Loading %s on %s.", setup.inputs.source.name, placement.hardware)
        team = Team(setup, placement)
        try:
            team.start()
            yield team
        finally:
            team.close()


def _spawn(shell: type, options: ActorOptions, *args: Any) -> ActorHandle:
    return ray.remote(shell).options(num_cpus=0, **options).remote(*args)


def _each(actors: Sequence[ActorHandle], method: str, *args: Any) -> list[ray.ObjectRef]:
    return [getattr(actor, method).remote(*args) for actor in actors]
