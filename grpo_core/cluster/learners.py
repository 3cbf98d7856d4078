"""The driver's view of the learner: ranks that can die at any time, and are then rebuilt from the log."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from ray.actor import ActorHandle

from grpo_core.cluster.actor_group import WorkerGroup, first_loss
from grpo_core.cluster.actors import LearnerActor
from grpo_core.cluster.placement import Placement, rank_order
from grpo_core.cluster.planner import Planner
from grpo_core.cluster.shell import spawn
from grpo_core.cluster.supervisor import Supervisor, WorkerManager
from grpo_core.cluster.turns import Turns
from grpo_core.cluster.waiting import DeviceError
from grpo_core.common.rollouts import Sample
from grpo_core.run.setup import RunSetup

logger = logging.getLogger("grpo")


class Learners:
    """Each method blocks until its work is done. After ProcessLost, call it again."""

    def __init__(
        self,
        setup: RunSetup,
        placement: Placement,
        planner: Planner,
        turns: Turns,
        supervisor: Supervisor,
        on_ready: Callable[[], None],
    ) -> None:
        self._planner, self._turns = planner, turns
        self._setup, self._placement, self._supervisor = setup, placement, supervisor
        self.version = setup.stored_steps
        """Steps trained. Until the first group has loaded a checkpoint, the most that it can hold."""
        self.step_in_training: int | None = None
        self.manager = WorkerManager(supervisor, "learner", self._spawn, self._start, on_ready)
        self._versions: dict[WorkerGroup, int] = {}  # of the current group, which may be behind
        self._lock = threading.Lock()  # every rank must get the same calls in the same order

    def train(self, step: int) -> dict[str, float]:
        with self.turn() as group:
            self.step_in_training = step
            metrics = self._train(group, step)
            self.version = self._supervisor.step = step + 1
            self.step_in_training = None
            return metrics

    def logprobs(self, samples: Sequence[Sample]) -> NDArray[np.float64]:
        return self._call(f"the evaluation of policy version {self.version}", "logprobs", samples)

    def reference_logprobs(self, samples: Sequence[Sample], release: bool) -> NDArray[np.float64]:
        return self._call("the reference's logprobs", "reference_logprobs", samples, release)

    def checkpoint(self, version: int, wait: bool) -> None:
        self._call(f"checkpoint {version}", "checkpoint", version, wait)

    def export(self, version: int, name: str) -> None:
        self._call(f"the export of {name}", "export", version, name, self._setup.inputs.stop_token_ids)

    @contextmanager
    def turn(self) -> Iterator[WorkerGroup]:
        """Sole use of a group that has caught up to `version`, with no syncs and no metrics on the way."""
        with self._lock:
            group = self.manager.group()
            for step in range(self._versions.get(group, self.version), self.version):
                self._train(group, step)
            yield group

    def _train(self, group: WorkerGroup, step: int) -> dict[str, float]:
        with self._turns.of_the_learner():
            metrics = group.wait_or_replace(f"training on step {step}", group.submit("train", step))[0]
        self._versions[group] = step + 1
        return metrics

    def _call(self, what: str, method: str, *args: Any) -> Any:
        with self.turn() as group:
            return group.wait_or_replace(what, group.submit(method, *args))[0]

    def _spawn(self) -> list[ActorHandle]:
        placement = self._placement
        args = (placement.config, placement.plan.layout.on_gpu)
        return [
            placement.spares.pop(LearnerActor, None) or spawn(LearnerActor, options, *args)
            for options in placement.learners
        ]

    def _start(self, group: WorkerGroup) -> None:
        what, setup = "the start of the learner", self._setup
        group.call(what, "import_libraries")
        group.actors = [group.actors[i] for i in rank_order(group.wait(what, group.submit("location")))]
        (address,) = group.wait(what, [group.actors[0].host_rendezvous.remote()])
        config, planned = self._placement.config, self._planner.plan
        args = (address, config, planned, setup.inputs.source, setup.folder, self.version)
        try:
            with self._turns.of_the_learner():
                starts = [actor.start.remote(rank, *args) for rank, actor in enumerate(group.actors)]
                version, damage = group.wait(what, starts)[0]
        except DeviceError as fault:
            raise first_loss([group], self._supervisor.limits) or fault from fault
        for reason in damage:
            logger.warning("Passing over a damaged checkpoint: %s.", reason)
        if not self._versions:
            self.version = self._supervisor.step = version
        elif version < self.version:
            logger.info("The learner is catching up on stored steps %d to %d.", version, self.version - 1)
        self._versions = {group: version}
