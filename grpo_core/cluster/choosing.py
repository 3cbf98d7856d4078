"""Finding the GPUs that a run may have, on this machine or on a cluster, and choosing among them."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import ray
from ray._common.utils import get_system_memory
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from grpo_core.cluster.head_start import HeadStart
from grpo_core.cluster.placement import count_gpus
from grpo_core.cluster.probing import PROBE_SECONDS, free_host_bytes, visible_gpus
from grpo_core.cluster.startup import connect
from grpo_core.cluster.waiting import wait_for
from grpo_core.common.errors import InputError
from grpo_core.config import RunConfig
from grpo_core.models.shape import ModelShape
from grpo_core.planning.advice import remedies, with_advice
from grpo_core.planning.hardware import GIB, Gpu
from grpo_core.planning.layouts import shares_gpus
from grpo_core.planning.splits import Cluster, Split, choose_split, fewest_gpus, is_on_cpu

logger = logging.getLogger("grpo")

IDLE_BYTES = GIB // 4  # any program that computes on a GPU takes more


@contextmanager
def connect_and_choose(
    config: RunConfig, shape: ModelShape | None, with_engines: bool, head_start: HeadStart | None = None
) -> Iterator[Split]:
    """Raises InputError, with advice, if the run does not fit."""
    early = head_start or HeadStart()
    visible = visible_gpus() if config.cluster.device != "cpu" else {}
    usable = usable_gpus(visible, fewest_gpus(config, with_engines))
    with connect(config.cluster.ray_address, list(usable)) as is_private:
        gpus = count_gpus(ray.cluster_resources())
        if is_private or early.has_cluster:
            _say_which_are_busy(visible, usable)
            least = min(usable.values(), key=lambda gpu: gpu.memory_bytes, default=Gpu())
            cluster = Cluster(1, gpus, least, early.host_bytes or free_host_bytes(), is_own=True)
            if not gpus and config.cluster.device == "gpu":
                raise InputError("--device gpu needs a GPU, and this machine has none that it can see.")
        else:
            cluster = _joined_cluster(config)
            if with_engines and gpus and shares_gpus(config, gpus):
                config = config.with_settings({"share_gpus": True})
        if is_on_cpu(config, cluster):  # its estimate has not been measured, so it refuses no run
            cluster = replace(cluster, host_bytes=None)
        split = choose_split(config, shape, cluster, with_engines)
        if split.misfit:
            raise InputError(with_advice(split.misfit, remedies(config, shape, cluster, with_engines)))
        yield split


def usable_gpus(visible: Mapping[str, Gpu], fewest: int) -> dict[str, Gpu]:
    """The idle ones of the largest kind. If those are too few, so many of the ones with the most free."""
    idle = {name: gpu for name, gpu in visible.items() if gpu.taken_bytes < IDLE_BYTES}
    largest = max(idle.values(), key=lambda gpu: gpu.memory_bytes, default=Gpu())
    alike = {name: gpu for name, gpu in idle.items() if gpu.name == largest.name}
    if len(alike) >= fewest:
        return alike
    freest = sorted(visible, key=lambda name: visible[name].memory_bytes, reverse=True)[:fewest]
    return {name: gpu for name, gpu in visible.items() if name in freest}


def _say_which_are_busy(visible: Mapping[str, Gpu], usable: Mapping[str, Gpu]) -> None:
    for name, gpu in visible.items():
        if gpu.taken_bytes >= IDLE_BYTES:
            then = "the run may use the rest" if name in usable else "the run leaves it alone"
            logger.info("Other programs hold %.1f GiB of GPU %s, so %s.", gpu.taken_bytes / GIB, name, then)


def _joined_cluster(config: RunConfig) -> Cluster:
    """It may yet grow, and the GPUs and memory that a run is given will have been freed for it."""
    nodes = [node for node in ray.nodes() if node["Alive"] and count_gpus(node["Resources"])]
    if not nodes or config.cluster.device == "cpu":
        if config.cluster.device == "auto":
            logger.warning(
                "The cluster has no GPUs, so the run uses its CPUs. To wait for some: --device gpu."
            )
        return Cluster() if config.cluster.device == "gpu" else Cluster(gpus_per_node=0)
    largest = max(nodes, key=lambda node: count_gpus(node["Resources"]))
    there = NodeAffinitySchedulingStrategy(largest["NodeID"], soft=False)
    look = ray.remote(_look_at_node).options(num_cpus=0, scheduling_strategy=there).remote()
    ((gpu, host_bytes),) = wait_for("a look at the cluster's GPUs", [look], PROBE_SECONDS)
    emptied = replace(gpu, memory_bytes=gpu.total_bytes, taken_bytes=0)
    return Cluster(None, count_gpus(largest["Resources"]), emptied, host_bytes)


def _look_at_node() -> tuple[Gpu, int]:
    return next(iter(visible_gpus().values()), Gpu()), get_system_memory()
