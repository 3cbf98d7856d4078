"""How many GPUs a run takes, and how it splits them between learners and engines."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, product
from typing import Any

from pydantic import ValidationError

from grpo_core.common.errors import InputError
from grpo_core.config import RunConfig
from grpo_core.models.shape import ModelShape
from grpo_core.planning.hardware import GIB, Gpu, Hardware
from grpo_core.planning.layouts import Layout, check_layout, choose_layout
from grpo_core.planning.needs import count_nodes
from grpo_core.planning.plan import Plan, plan

STEP_OVERHEAD = 1.0  # seconds, for the tasks, the step's file and the sync, which no GPU shortens
LEAST_GAIN = 1.04  # in speed, for which one more GPU is taken
SHARING_DOUBT = 1.15  # ranks wait for each other, so an engine that delays one of them delays all
HOST_DOUBT = 6 * GIB  # what the processes take for themselves is known only roughly
WIDTHS = (1, 2, 4, 8)  # of an engine, or of the ranks that split a row
LEARNER_NODES = (2, 3, 4, 6, 8, 12, 16, 24, 32)


@dataclass(frozen=True)
class Cluster:
    """What a run may choose from."""

    nodes: int | None = None
    """None: as many as it asks for."""
    gpus_per_node: int = 8
    gpu: Gpu = field(default_factory=Gpu)
    host_bytes: int | None = None
    is_own: bool = False
    """One machine, whose GPUs would otherwise be idle. Of a cluster, others may want what a run leaves."""


@dataclass(frozen=True)
class Split:
    config: RunConfig
    """The user's settings, with the choices."""
    layout: Layout
    plan: Plan | None
    """None if the model's shape is not known."""
    misfit: str
    """Empty if it fits."""

    @property
    def step_seconds(self) -> float:
        assert self.plan
        return self.plan.step_seconds + STEP_OVERHEAD


def choose_split(config: RunConfig, shape: ModelShape | None, cluster: Cluster, with_engines: bool) -> Split:
    """The fastest that fits a machine of the run's own, or the smallest that fits a cluster.

    If none fits, the one that comes nearest. Raises InputError for settings that allow none.
    """
    if is_on_cpu(config, cluster):
        layout = choose_layout(config, 0, with_engines)
        hardware = Hardware(0, host_bytes=cluster.host_bytes)
        planned = plan(config, shape, hardware, with_engines) if shape else None
        return Split(config, layout, planned, misfit_of(planned) if planned else "")
    if cluster.nodes:
        choose_layout(config, cluster.nodes * cluster.gpus_per_node, with_engines)  # for its errors

    def turn(choices: dict[str, Any]) -> tuple[int, int]:
        """Splitting rows costs time, so it is tried only when nothing else fits."""
        return 0 if cluster.is_own else _gpus_of(choices), choices["sequence_parallel_size"] or 1

    tried: list[Split] = []
    for _, equals in groupby(sorted(_choices(config, cluster, with_engines), key=turn), key=turn):
        splits = [split for one in equals if (split := _tried(config, one, shape, cluster, with_engines))]
        if fitting := [split for split in splits if not split.misfit]:
            return min(fitting, key=_cost)
        tried += splits
    if not tried:
        raise InputError(
            "No number of learners suits both vllm_num_engines and the learners' other settings."
        )
    if placed := [
        split for split in tried if split.plan and not _too_small(split.config, split.layout, cluster)
    ]:
        return min(placed, key=lambda split: (split.plan and split.plan.gpu_bytes, split.layout.gpus))
    return min(tried, key=lambda split: split.layout.gpus)


def any_fitting(
    config: RunConfig, shape: ModelShape | None, cluster: Cluster, with_engines: bool
) -> Split | None:
    """Quicker than `choose_split`. More engines never help a run to fit, and more learners seldom hinder."""
    if is_on_cpu(config, cluster):
        check_layout(config, shape, with_engines)
        only = choose_split(config, shape, cluster, with_engines)
        return None if only.misfit else only
    every = _learners(config, cluster)
    learners = every if cluster.nodes else [every[0], every[-1]]
    for choices in _choices(config, cluster, with_engines):
        has_fewest_engines = choices.get("vllm_num_engines", 1) in (1, config.engines.count)
        if (choices["num_learners_per_node"] or []) in learners and (
            has_fewest_engines or choices.get("share_gpus")
        ):
            split = _tried(config, choices, shape, cluster, with_engines)
            if split and not split.misfit:
                return split
    return None


def is_on_cpu(config: RunConfig, cluster: Cluster) -> bool:
    return config.cluster.device == "cpu" or not cluster.gpus_per_node


def fewest_gpus(config: RunConfig, with_engines: bool) -> int:
    """That the settings allow, with any model."""
    return min(map(_gpus_of, _choices(config, Cluster(1, 1, is_own=True), with_engines)), default=1)


def misfit_of(planned: Plan) -> str:
    """To its GPUs, to its host, or to both."""
    return f"{planned.misfit} {host_shortage(planned, HOST_DOUBT)}".strip()


def host_shortage(planned: Plan, allowance: int = 0) -> str:
    free = planned.hardware.host_bytes
    if free is None or planned.host_bytes <= free + allowance:
        return ""
    return f"The run needs about {planned.host_bytes / GIB:.0f} GiB of host memory, and has {free / GIB:.0f}."


def _choices(config: RunConfig, cluster: Cluster, with_engines: bool) -> Iterator[dict[str, Any]]:
    """Values for the settings that the user has left unset, beside those that were given."""
    learners, engines, trains = config.learners, config.engines, config.objective.trains
    widths = [width for width in WIDTHS if width <= cluster.gpus_per_node]
    sequences = _given_or(learners.sequence_parallel_size, widths if trains else [1])
    for per_node, sequence in product(_learners(config, cluster), sequences):
        ranks = sum(per_node)
        chosen = {"num_learners_per_node": per_node or None, "sequence_parallel_size": sequence}
        if not with_engines:
            yield chosen
            continue
        # Someone who counts out both kinds means them to have GPUs of their own, if there are so many.
        is_counted = bool(learners.num_learners_per_node and engines.vllm_num_engines)
        is_apart = is_counted and not (cluster.is_own and ranks + engines.count > cluster.gpus_per_node)
        can_share = trains and config.can_share_gpus and engines.vllm_num_engines in (None, ranks)
        if can_share and (engines.must_share or not is_apart):
            yield chosen | {"share_gpus": True, "vllm_num_engines": ranks, "vllm_tensor_parallel_size": 1}
        if trains and engines.must_share:
            continue
        spare = cluster.gpus_per_node - ranks if cluster.is_own and not engines.single_gpu_mode else 0
        for width in _given_or(engines.vllm_tensor_parallel_size, [1] if engines.single_gpu_mode else widths):
            for count in _given_or(engines.vllm_num_engines, range(1, max(spare // width, 1) + 1)):
                apart = {"share_gpus": False} if trains else {}
                yield chosen | apart | {"vllm_num_engines": count, "vllm_tensor_parallel_size": width}


def _learners(config: RunConfig, cluster: Cluster) -> list[list[int]]:
    """Values for `num_learners_per_node`: part of one node, or several whole ones."""
    learners, each = config.learners, cluster.gpus_per_node
    if not config.objective.trains:
        return [[]]
    if learners.num_learners_per_node or config.engines.single_gpu_mode:
        return [learners.per_node]
    fewest = learners.world_size
    ranks = sorted({*range(fewest, each + 1), fewest, max(config.engines.count, fewest)})
    nodes = [count for count in LEARNER_NODES if count <= (cluster.nodes or count) and count * each >= fewest]
    return [*([count] for count in ranks), *([each] * count for count in nodes)]


def _given_or(given: int | None, options: Sequence[int]) -> Sequence[int]:
    return [given] if given else options


def _gpus_of(choices: dict[str, Any]) -> int:
    engines = choices.get("vllm_num_engines", 0) * choices.get("vllm_tensor_parallel_size", 1)
    return sum(choices["num_learners_per_node"] or []) + (0 if choices.get("share_gpus") else engines)


def _tried(
    config: RunConfig, choices: dict[str, Any], shape: ModelShape | None, cluster: Cluster, with_engines: bool
) -> Split | None:
    """None if the model or the other settings do not allow these choices."""
    try:
        config = config.with_settings(choices)
        check_layout(config, shape, with_engines)
    except (ValidationError, InputError):
        return None
    hardware = Hardware(_gpus_of(choices), cluster.gpu, cluster.host_bytes)
    layout = choose_layout(config, hardware.gpus, with_engines)
    planned = plan(config, shape, hardware, with_engines) if shape else None
    return Split(
        config,
        layout,
        planned,
        _too_small(config, layout, cluster) or (misfit_of(planned) if planned else ""),
    )


def _too_small(config: RunConfig, layout: Layout, cluster: Cluster) -> str:
    each = cluster.gpus_per_node
    if cluster.is_own:
        return f"The run needs {layout}, but the machine has {each}." if layout.gpus > each else ""
    together = {
        "num_learners_per_node": max(config.learners.per_node) if layout.learners else 0,
        "vllm_tensor_parallel_size": layout.engine_width,
    }
    problems = [
        f"--{name} asks for {gpus} GPUs on one node, but a node has {each}."
        for name, gpus in together.items()
        if gpus > each
    ]
    if cluster.nodes and (nodes := count_nodes(config, layout, each)) > cluster.nodes:
        problems.append(f"The cluster is too small: the run needs {nodes} nodes, and it has {cluster.nodes}.")
    return " ".join(problems)


def _cost(split: Split) -> float:
    layout = split.layout
    if not split.plan:  # for want of a model, as many of each kind as can have a GPU to themselves
        return sum(1 / count for count in (layout.learners, layout.engines) if count) * (
            3 if layout.shared else 1
        )
    doubt = SHARING_DOUBT if layout.shared and layout.gpus > 1 else 1
    return split.step_seconds * doubt * LEAST_GAIN**layout.gpus
