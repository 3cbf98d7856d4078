"""Starting a run's actors, and making sure that they end with it."""

import logging
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from grpo_core.cluster.choosing import connect_and_choose
from grpo_core.cluster.head_start import HeadStart
from grpo_core.cluster.learners import Learners
from grpo_core.cluster.placement import Placement, reserve
from grpo_core.cluster.planner import Planner
from grpo_core.cluster.probing import probed
from grpo_core.cluster.sampling import Sampling
from grpo_core.cluster.supervisor import Supervisor, WorkerManager
from grpo_core.cluster.sync import WeightSync
from grpo_core.cluster.turns import Turns
from grpo_core.common.errors import InputError
from grpo_core.common.rollouts import Sample, TopTokens
from grpo_core.planning.advice import remedies, with_advice
from grpo_core.planning.plan import plan
from grpo_core.planning.splits import Cluster, host_shortage, misfit_of
from grpo_core.run.setup import RunSetup

logger = logging.getLogger("grpo")


@dataclass(frozen=True)
class Workers:
    supervisor: Supervisor
    learners: Learners
    """Never started in an evaluation or a distillation."""
    sampling: Sampling
    """Never started in a replay, SFT or DPO."""
    weights: WeightSync

    def logprobs(self, samples: Sequence[Sample]) -> NDArray[np.float64]:
        return self.learners.logprobs(samples)

    def top_tokens(self, step: int, samples: Sequence[Sample]) -> list[TopTokens]:
        return self.sampling.top_tokens(step, samples)

    def sample_held_out(self, version: int) -> dict[str, float]:
        return self.sampling.evaluate(version)


@contextmanager
def start_workers(setup: RunSetup, *alarms: Future, head_start: HeadStart | None = None) -> Iterator[Workers]:
    """The failure of one of `alarms` ends every wait."""
    shape, with_engines = setup.inputs.shape, setup.objective.needs_engines
    with (
        closing(head_start or HeadStart()) as early,
        connect_and_choose(setup.config, shape, with_engines, early) as split,
        reserve(split.config, shape, with_engines) as placement,
    ):
        if early.spares and split.plan:  # There is no other GPU than the one that the split was planned for.
            placement = replace(placement, plan=split.plan, spares=early.spares)
        with workers_on(setup, placement, *alarms) as workers:
            yield workers


@contextmanager
def workers_on(setup: RunSetup, placement: Placement, *alarms: Future) -> Iterator[Workers]:
    config, sync_wanted = setup.config, threading.Event()
    with closing(Supervisor(config.cluster)) as supervisor:
        planner = _planner(setup, placement)
        turns = Turns(planner, drain=not config.sampling.inflight_updates)
        logger.info("Loading %s on %s.", setup.inputs.source.name, planner.plan)
        for alarm in alarms:
            supervisor.stop_on_failure_of(alarm)
        sampling = Sampling(setup, placement, planner, turns, supervisor, sync_wanted.set)
        learners = Learners(setup, placement, planner, turns, supervisor, sync_wanted.set)
        weights = WeightSync(placement, learners, sampling, turns, supervisor, sync_wanted)
        turns.engines = sampling.engines
        managers = [learners.manager] * setup.objective.trains + sampling.managers
        supervisor.on_memory_failure = partial(_restart_leaner, planner, managers)
        with closing(sampling):
            for manager in managers:
                manager.open()
            for manager in managers:
                manager.await_start()
            yield Workers(supervisor, learners, sampling, weights)


def _planner(setup: RunSetup, placement: Placement) -> Planner:
    """For the very cards that were reserved."""
    hardware, layout = placement.plan.hardware, placement.plan.layout
    if layout.on_gpu and not placement.spares:  # a head start has already seen its one card
        hardware = probed(hardware, placement.learners + placement.engines * (not layout.shared))
    shape, with_engines = setup.inputs.shape, layout.engine is not None
    planner = Planner(partial(plan, placement.config, shape, hardware, with_engines))
    if misfit := misfit_of(planner.plan):
        reserved = Cluster(1, layout.gpus, hardware.gpu, hardware.host_bytes, is_own=True)
        raise InputError(with_advice(misfit, remedies(setup.config, shape, reserved, with_engines)))
    if shortage := host_shortage(planner.plan):
        logger.warning(shortage)
    return planner


def _restart_leaner(planner: Planner, managers: Sequence[WorkerManager], reason: str) -> bool:
    """Returns whether there was a leaner way. The learner then catches up from the log, as after a crash."""
    before = planner.plan
    if not planner.take_leaner_way(reason):
        return False
    after = planner.plan
    is_engine_kept = before.engine == after.engine and before.way.takes_turns == after.way.takes_turns
    for manager in managers:
        if manager.role == "learner" or (manager.role == "engine" and not is_engine_kept):
            manager.dismiss()
    return True
