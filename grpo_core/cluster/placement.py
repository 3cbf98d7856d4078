"""Which hardware a run uses, and reserving it."""

import logging
from collections.abc import Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from grpo_core.common.errors import InputError, RunError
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
    plan: Plan
    """Its layout is final. Its sizes are for an assumed card."""
    learners: list[ActorOptions]
    engines: list[ActorOptions]
    beside_driver: ActorOptions
    """For actors that read the driver's prompt cache."""


@contextmanager
def reserve(
    config: RunConfig, shape: ModelShape, is_private: bool, with_engines: bool
) -> Iterator[Placement]:
    """All of a run's GPUs are reserved at once, so two runs cannot each hold half and wait."""
    gpus = _count_gpus(ray.cluster_resources())
    if not (gpus or is_private) and config.cluster.device == "auto":
        logger.warning("The cluster has no GPUs, so the run uses its CPUs. To wait for some: --device gpu.")
    planned = plan(config, shape, Hardware(gpus), with_engines)
    layout, with_learners = planned.layout, config.objective.trains
    if layout.engine == "vllm":
        check_vllm_installed()
    per_node = config.learners.num_learners_per_node if with_learners else []
    count, width = config.engines.vllm_num_engines * with_engines, config.engines.vllm_tensor_parallel_size
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    beside_driver = {"scheduling_strategy": here}
    if not layout.on_gpu:
        places = _nodes_in_turn()
        learners = [place for ranks, place in zip(per_node, places, strict=False) for _ in range(ranks)]
        yield Placement(planned, learners, list(islice(places, count)), beside_driver)
        return

    bundles = [1] if layout.shared else [*per_node, *[width] * count]
    uses = f"{sum(per_node)} for learners, {count} x {width} for engines"
    wanted = f"The run needs {sum(bundles)} GPUs ({uses})"
    if is_private and sum(bundles) > gpus:
        raise InputError(f"{wanted}, but this machine has {gpus}.")
    if is_private and sum(bundles) < gpus:
        flags = ["--num_learners_per_node"] * with_learners + ["--vllm_num_engines"] * with_engines
        cause = "--single_gpu_mode" if layout.shared else " and ".join(flags)
        logger.warning("The run uses %d of %d GPUs. See %s.", sum(bundles), gpus, cause)
    group = placement_group([{"GPU": size} for size in bundles], strategy="PACK")

    def within(bundle: int, size: float) -> ActorOptions:
        strategy = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=bundle)
        return {"num_gpus": size, "scheduling_strategy": strategy}

    try:
        if futures.wait([group.ready().future()], config.cluster.resource_timeout).not_done:
            raise RunError(
                f"{wanted}, but after {config.cluster.resource_timeout:g} s (--resource_timeout) Ray has "
                f"{_count_gpus(ray.available_resources())} free of {_count_gpus(ray.cluster_resources())}."
            )
        if layout.shared:
            yield Placement(planned, [within(0, 0.5)], [within(0, 0.5)], beside_driver)
        else:
            learners = [within(node, 1) for node, ranks in enumerate(per_node) for _ in range(ranks)]
            engines = [within(len(per_node) + index, width) for index in range(count)]
            yield Placement(planned, learners, engines, beside_driver)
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


def _count_gpus(resources: dict[str, float]) -> int:
    return int(resources.get("GPU", 0))
