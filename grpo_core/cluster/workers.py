"""Starting a run's actors, and making sure that they end with it."""

import logging
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from grpo_core.cluster.learners import Learners
from grpo_core.cluster.placement import reserve
from grpo_core.cluster.sampling import Sampling
from grpo_core.cluster.startup import connect
from grpo_core.cluster.supervisor import Supervisor
from grpo_core.cluster.sync import WeightSync
from grpo_core.common.rollouts import Sample, TopTokens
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
def start_workers(setup: RunSetup, *alarms: Future) -> Iterator[Workers]:
    """The failure of one of `alarms` ends every wait."""
    config, sync_wanted = setup.config, threading.Event()
    with (
        connect(config.cluster.ray_address) as is_private,
        reserve(config, setup.inputs.shape, is_private, setup.objective.needs_engines) as placement,
        closing(Supervisor(config.cluster)) as supervisor,
        closing(Sampling(setup, placement, supervisor, sync_wanted.set)) as sampling,
    ):
        logger.info("Loading %s on %s.", setup.inputs.source.name, placement.plan.layout)
        for alarm in alarms:
            supervisor.stop_on_failure_of(alarm)
        learners = Learners(setup, placement, supervisor, sync_wanted.set)
        weights = WeightSync(config, learners, sampling, supervisor, sync_wanted)
        managers = [learners.manager] * setup.objective.trains + sampling.managers
        for manager in managers:
            manager.open()
        for manager in managers:
            manager.await_start()
        yield Workers(supervisor, learners, sampling, weights)
