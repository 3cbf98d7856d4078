"""A learner and an engine that import their libraries while the driver is still checking the run.

That takes them about as long as the checks do, and they touch no GPU until they are started. It needs their
place to be known before the model is: on the CPU, or on the one GPU of a private cluster.
"""

from contextlib import ExitStack

import ray
from ray.actor import ActorHandle

from grpo_core.cluster.actors import EngineActor, LearnerActor
from grpo_core.cluster.placement import count_gpus
from grpo_core.cluster.probing import free_host_bytes, visible_gpus
from grpo_core.cluster.shell import spawn
from grpo_core.cluster.startup import connect, would_start_ray
from grpo_core.config import RunConfig
from grpo_core.planning.layouts import engine_kind


class HeadStart:
    """Until `begin` has started a cluster, it holds nothing. Closing it ends that cluster."""

    def __init__(self) -> None:
        self.has_cluster = False
        self.host_bytes = 0
        """The memory that was free before the spares took theirs, which a plan counts."""
        self.spares: dict[type, ActorHandle] = {}
        """By class. Whoever next needs such an actor takes it."""
        self._stack = ExitStack()

    def begin(self, config: RunConfig, with_engines: bool) -> None:
        may_use_gpu = config.cluster.device != "cpu"
        visible = list(visible_gpus()) if may_use_gpu else []
        if len(visible) > 1 or not would_start_ray(config.cluster.ray_address):
            return
        self.has_cluster = self._stack.enter_context(connect(config.cluster.ray_address, visible))
        self.host_bytes = free_host_bytes()
        gpus = count_gpus(ray.cluster_resources()) if may_use_gpu else 0
        if gpus != len(visible):  # of a kind that only Ray can see, so the plan must wait for a look at it
            return
        # An actor that asks for no GPU sees all of the cluster's, which is the one that the run reserves.
        if with_engines:
            engine = self._spare(EngineActor)
            engine.import_libraries.remote(config, engine_kind(config.engines, on_gpu=gpus == 1))
        if config.objective.trains:
            learner = self._spare(LearnerActor, config, gpus == 1)
            learner.import_libraries.remote(with_olmo_core=config.learners.learner_backend != "transformers")

    def close(self) -> None:
        self.has_cluster = False
        self.spares.clear()
        self._stack.close()

    def _spare(self, shell: type, *args: object) -> ActorHandle:
        actor = self.spares[shell] = spawn(shell, {}, *args)
        actor.stand_by.remote()
        return actor
