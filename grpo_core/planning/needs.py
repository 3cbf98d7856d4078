"""The GPUs, nodes, memory and storage that a run will need, and whether a cluster suits it."""

import math
from dataclasses import dataclass

from grpo_core.config import RunConfig
from grpo_core.models.shape import ModelShape
from grpo_core.planning.hardware import GIB, Gpu, Hardware
from grpo_core.planning.layouts import assumed_gpus, shares_a_gpu, stored_routing
from grpo_core.planning.plan import Plan, plan

BYTES_PER_STORED_TOKEN = 6  # with its logprob, as benchmarks/store.py measures it


@dataclass(frozen=True)
class Cluster:
    nodes: int | None = None
    gpus_per_node: int = 8
    gpu_gib: float = 80


@dataclass(frozen=True)
class Needs:
    learner_gpus: int
    engine_gpus: int
    nodes: int
    step_bytes: int
    """If every sample is as long as it may be, and none is drawn again."""
    parameters: int | None = None
    """This and the rest are None if the model's shape is not known."""
    learner_gpu_bytes: int | None = None
    engine_gpu_bytes: int | None = None
    """The least. An engine's cache fills what it is given beyond that."""
    checkpoint_bytes: int | None = None


def as_placed(config: RunConfig, cluster: Cluster) -> RunConfig:
    """With `single_gpu_mode` on, if the run would turn it on there."""
    is_shared = cluster.nodes == 1 and shares_a_gpu(config, cluster.gpus_per_node)
    return config.with_settings({"single_gpu_mode": True}) if is_shared else config


def needs_of(config: RunConfig, shape: ModelShape | None, cluster: Cluster) -> Needs:
    learners = config.learners.num_learners_per_node if config.objective.trains else []
    engines = config.engines.vllm_num_engines if config.objective.needs_engines else 0
    width = config.engines.vllm_tensor_parallel_size
    nodes = _count_nodes(
        learners, 0 if config.engines.single_gpu_mode else engines, width, cluster.gpus_per_node
    )
    counts = (sum(learners), engines * width, nodes, _step_bytes(config) + _routing_bytes(config, shape))
    if shape is None:
        return Needs(*counts)
    planned = _plan_on(cluster, config, shape)
    trained = shape.adapter_parameters(config.optimizer) if config.optimizer.use_peft else shape.parameters
    return Needs(
        *counts,
        shape.parameters,
        planned.learner_bytes if learners else 0,
        planned.engine_bytes if engines else 0,
        12 * trained if learners else 0,  # float32 weights and two moments
    )


def misfits(config: RunConfig, shape: ModelShape | None, cluster: Cluster) -> list[str]:
    needs, found = needs_of(config, shape, cluster), []
    if cluster.nodes and cluster.nodes < needs.nodes:
        found.append(
            f"The cluster is too small: the run needs {needs.nodes} nodes, and it has {cluster.nodes}."
        )
    if cluster.nodes and cluster.nodes > needs.nodes:
        found.append(f"{cluster.nodes - needs.nodes} of the {cluster.nodes} nodes would be idle.")
    together = {
        "num_learners_per_node": max(config.learners.num_learners_per_node),
        "vllm_tensor_parallel_size": config.engines.vllm_tensor_parallel_size,
    }
    found += [
        f"--{name} asks for {gpus} GPUs on one node, but a node has {cluster.gpus_per_node}."
        for name, gpus in together.items()
        if gpus > cluster.gpus_per_node
    ]
    misfit = shape and _plan_on(cluster, config, shape).misfit
    return [*found, misfit] if misfit else found


def _plan_on(cluster: Cluster, config: RunConfig, shape: ModelShape) -> Plan:
    gpus = cluster.nodes * cluster.gpus_per_node if cluster.nodes else assumed_gpus(config.engines)
    return plan(config, shape, Hardware(gpus, Gpu(int(cluster.gpu_gib * GIB))))


def _count_nodes(learners: list[int], engines: int, width: int, gpus_per_node: int) -> int:
    """Each entry of `learners` has a node. Engines fill what is left."""
    nodes = sum(math.ceil(ranks / gpus_per_node) for ranks in learners)
    remaining = max(0, engines - sum(-ranks % gpus_per_node // width for ranks in learners))
    if width > gpus_per_node:
        return nodes + remaining * math.ceil(width / gpus_per_node)
    return nodes + math.ceil(remaining / (gpus_per_node // width))


def _step_bytes(config: RunConfig) -> int:
    if not config.objective.samples:
        entries = 1 + config.supervised.distill_top_k * config.objective.is_teacher
        return (
            config.sizes.samples_per_step * config.sizes.max_sample_length * entries * BYTES_PER_STORED_TOKEN
        )
    prompts = config.sampling.num_unique_prompts_rollout * config.sizes.prompt_length
    return (prompts + config.sizes.samples_per_step * config.sizes.response_length) * BYTES_PER_STORED_TOKEN


def _routing_bytes(config: RunConfig, shape: ModelShape | None) -> int:
    routing = stored_routing(config, shape) if shape else None
    return (
        config.sizes.samples_per_step * config.sizes.response_length * routing.bytes_per_token
        if routing
        else 0
    )
