"""Reserving the GPUs that a run has chosen, and giving each actor its place."""

import logging
from collections.abc import Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from grpo_core.common.errors import RunError
from grpo_core.common.threads import in_background
from grpo_core.config import RunConfig
from grpo_core.engines.interface import check_vllm_installed
from grpo_core.models.shape import ModelShape
from grpo_core.planning.hardware import Hardware
from grpo_core.planning.plan import Plan, plan

logger = logging.getLogger("grpo")

ActorOptions = dict[str, Any]


@dataclass(frozen=True)
class Placement:
    config: RunConfig
    """For learners and engines: the user's settings with the run's choices. It is never stored."""
    plan: Plan
    """Its layout is final. Unless there are `spares`, its sizes are for an assumed card."""
    learners: list[ActorOptions]
    engines: list[ActorOptions]
    beside_driver: ActorOptions
    """For actors that read the driver's prompt cache."""
    spares: dict[type, ActorHandle] = field(default_factory=dict)
    """Actors that had a head start, by class. Each stands in for the first of its class."""


@contextmanager
def reserve(config: RunConfig, shape: ModelShape, with_engines: bool) -> Iterator[Placement]:
    """All of a run's GPUs are reserved at once, so two runs cannot each hold half and wait."""
    planned = plan(config, shape, Hardware(gpus := count_gpus(ray.cluster_resources())), with_engines)
    layout = planned.layout
    if layout.engine == "vllm":
        check_vllm_installed()
    per_node = config.learners.per_node if layout.learners else []
    count, width = layout.engines, layout.engine_width
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    beside_driver = {"scheduling_strategy": here}
    if not layout.on_gpu:
        places = _nodes_in_turn()
        learners = [place for ranks, place in zip(per_node, places, strict=False) for _ in range(ranks)]
        yield Placement(config, planned, learners, list(islice(places, count)), beside_driver)
        return

    if layout.gpus > gpus:
        logger.warning("Waiting for the cluster to grow from %d GPUs to %d.", gpus, layout.gpus)
    # Within a bundle of several GPUs, Ray could put two halves of the same kind on one of them.
    bundles = [1] * layout.gpus if layout.shared else [*per_node, *[width] * count]
    group = placement_group([{"GPU": size} for size in bundles], strategy="PACK")

    def within(bundle: int, size: float) -> ActorOptions:
        strategy = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=bundle)
        return {"num_gpus": size, "scheduling_strategy": strategy}

    try:
        if futures.wait([group.ready().future()], config.cluster.resource_timeout).not_done:
            raise RunError(
                f"The run needs {layout}, but after {config.cluster.resource_timeout:g} s "
                f"(--resource_timeout) Ray has {count_gpus(ray.available_resources())} free of "
                f"{count_gpus(ray.cluster_resources())}. Ask for fewer GPUs, or wait longer."
            )
        if layout.shared:
            learners = engines = [within(gpu, 0.5) for gpu in range(layout.gpus)]
        else:
            learners = [within(node, 1) for node, ranks in enumerate(per_node) for _ in range(ranks)]
            engines = [within(len(per_node) + index, width) for index in range(count)]
        yield Placement(config, planned, learners, engines, beside_driver)
    finally:
        futures.wait([in_background("release GPUs", lambda: remove_placement_group(group))], 2)


def rank_order(places: Sequence[tuple[str, str]]) -> list[int]:
    """Indices into the (node, GPU) of each learner: node by node, and within one by GPU.

    Ray hands GPUs out in any order. Some of NCCL's NVLink algorithms have scrambled their results when
    ranks were not in the order of their GPUs.
    """
    nodes, gpus = zip(*places, strict=True)
    return sorted(range(len(places)), key=lambda i: (nodes.index(nodes[i]), len(gpus[i]), gpus[i]))


def _nodes_in_turn() -> Iterator[ActorOptions]:
    """Without GPUs there is nothing to reserve. An actor whose node has died goes to another."""
    nodes = sorted(node["NodeID"] for node in ray.nodes() if node["Alive"])
    # Ray ignores the soft affinity of an actor that asks for nothing, so each asks for a byte.
    wishes = (NodeAffinitySchedulingStrategy(node, soft=True) for node in nodes)
    return cycle({"scheduling_strategy": wish, "memory": 1} for wish in wishes)


def count_gpus(resources: dict[str, float]) -> int:
    return int(resources.get("GPU", 0))
