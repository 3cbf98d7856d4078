"""`grpo plan`: check the settings and show what a run would choose and take, with no GPU or network."""

import json
import logging
import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from grpo_core.common.errors import InputError
from grpo_core.common.redaction import in_strings
from grpo_core.config import RunConfig
from grpo_core.config.defaults import LEAST_STEPS
from grpo_core.config.loading import REQUIRED_TO_TRAIN, resolve
from grpo_core.config.lookups import missing_files
from grpo_core.config.naming import run_url
from grpo_core.config.reference import as_words
from grpo_core.models.at_hand import as_the_model_demands, model_at_hand
from grpo_core.models.shape import ModelShape, shape_at_hand
from grpo_core.planning.advice import FreeDisk, disk_remedies, remedies, with_advice
from grpo_core.planning.hardware import AMPERE, GIB, Gpu, capability_of
from grpo_core.planning.layouts import check_layout, learner_backend
from grpo_core.planning.needs import count_nodes, disk_needs, model_bytes, step_bytes
from grpo_core.planning.splits import Cluster, Split, choose_split, host_shortage
from grpo_core.tracking.trackers import tracking_problems

log = logging.getLogger("grpo")

SLOW_STEP = 4  # times the usual one, if every response reaches its limit


@dataclass(frozen=True)
class NamedHardware:
    """The command's flags, each None unless it was given."""

    nodes: int | None
    gpus_per_node: int | None
    gpu_gib: float | None
    gpu_name: str | None
    host_gib: float | None
    disk_gib: float | None

    def cluster(self) -> Cluster:
        name = self.gpu_name or Gpu.name
        gpu = Gpu(math.ceil((self.gpu_gib or 80) * GIB), capability_of(name) or AMPERE, name)
        host_bytes = math.ceil(self.host_gib * GIB) if self.host_gib else None
        return Cluster(self.nodes, self.gpus_per_node or 8, gpu, host_bytes)


def show_plan(recipe: str | None, flags: Sequence[str], hardware: NamedHardware, as_json: bool) -> None:
    """The plan goes to stdout, and warnings are logged.

    Raises InputError for mistakes, and after the plan if it does not fit hardware that was named.
    """
    resolved = resolve(recipe, flags, required=REQUIRED_TO_TRAIN)
    asked = resolved.check(allow_unsupported=True)
    config = as_the_model_demands(asked)
    shape, with_engines = shape_at_hand(config.model), config.objective.needs_engines
    check_layout(config, shape, with_engines)
    cluster, split = _place(config, shape, hardware.cluster())
    needs = _needs(config, shape, cluster, split)
    misfit, advice, disk = split.misfit, [], None
    if shape and hardware.disk_gib:
        disk = FreeDisk(hardware.disk_gib * GIB, partial(_disk_bytes, shape=shape))
        if (needed := needs["disk_bytes"]) > disk.size:
            misfit = (
                f"{misfit} The run may need {_size(needed)} of disk, and has {hardware.disk_gib:g}.".strip()
            )
    if split.misfit:
        advice = remedies(config, shape, cluster, with_engines, disk)
    elif misfit and disk:
        advice = disk_remedies(config, disk)

    warnings = _warnings(config, cluster, split, needs["nodes"], fits=not misfit)
    for warning in warnings:
        log.warning("Warning: %s", warning)
    given, defaults = asked.flat(), RunConfig().flat()
    plan = {
        "run_folder": run_url(asked),
        "num_training_steps": _known_steps(config),
        "fits": False if misfit else shape and True,
        **needs,
        "chosen": {name: value for name, value in split.config.flat().items() if value != given[name]},
        "settings": {name: value for name, value in given.items() if value != defaults[name]},
        "unsupported": resolved.unsupported,
        "notices": resolved.notices,
        "warnings": warnings + [misfit] * bool(misfit),
        "advice": advice,
    }
    plan = in_strings(plan)
    print(json.dumps(plan, indent=2) if as_json else _as_text(plan, config, cluster))
    if misfit and any(astuple(hardware)):
        raise InputError(with_advice(misfit, advice))
    if misfit:
        log.warning("Warning: %s", with_advice(misfit, advice))


def _warnings(config: RunConfig, cluster: Cluster, split: Split, nodes: int, fits: bool) -> list[str]:
    """The run may start on another machine, so what this one lacks is only a warning."""
    warnings = [*config.data.warnings(), *missing_files(config), *tracking_problems(config.tracking)]
    tools = config.tools
    if tools.max_steps != RunConfig().tools.max_steps and not (tools.tools or tools.rollout):
        warnings.append(
            "--max_steps limits an episode's tool calls, and no tools are listed. "
            "The length of the run is --max_train_steps."
        )
    if split.layout.on_gpu and not capability_of(cluster.gpu.name):
        warnings.append(
            f"--gpu_name {cluster.gpu.name} is not known, so the plan is for a modest card with bfloat16. "
            "For one that is older than an A100, give T4."
        )
    if not fits:
        return warnings
    if cluster.nodes and cluster.nodes > nodes:
        warnings.append(f"{cluster.nodes - nodes} of the {cluster.nodes} nodes would be idle.")
        if not config.learners.num_learners_per_node:
            warnings.append("To use more of a cluster, give --num_learners_per_node and --vllm_num_engines.")
    if split.plan and (shortage := host_shortage(split.plan)):
        warnings.append(shortage)
    limit = config.cluster.task_timeout
    if split.plan and split.layout.on_gpu and SLOW_STEP * split.step_seconds > limit:
        warnings.append(
            f"A step of long responses could outlast --task_timeout ({limit:g} s), which would stop the run."
        )
    return warnings


def _place(config: RunConfig, shape: ModelShape | None, cluster: Cluster) -> tuple[Cluster, Split]:
    """Unless the nodes were counted, on one machine if that will do."""
    with_engines = config.objective.needs_engines
    machine = replace(cluster, nodes=1, is_own=not config.cluster.ray_address)
    if cluster.nodes == 1:
        return machine, choose_split(config, shape, machine, with_engines)
    split = choose_split(config, shape, cluster, with_engines)
    is_small = count_nodes(split.config, split.layout, cluster.gpus_per_node) == 1
    if shape and is_small and not (cluster.nodes or split.misfit):
        return machine, choose_split(config, shape, machine, with_engines)
    return cluster, split


def _needs(config: RunConfig, shape: ModelShape | None, cluster: Cluster, split: Split) -> dict[str, Any]:
    """What depends on the model is None if its shape is not known."""
    layout, planned = split.layout, split.plan
    disk = shape and disk_needs(config, shape, _steps(config))
    model = model_bytes(config, shape, model_at_hand(config.model).quantization) if shape else 0
    seconds = split.step_seconds if planned and layout.on_gpu and not split.misfit else None
    return {
        "layout": str(planned or layout),
        "gpus": layout.gpus * layout.on_gpu,
        "learner_gpus": layout.learners,
        "engine_gpus": layout.engines * layout.engine_width,
        "nodes": 1 if cluster.is_own else count_nodes(split.config, layout, cluster.gpus_per_node),
        "parameters": shape and shape.parameters,
        "learner_backend": learner_backend(config.learners, shape) if shape and layout.learners else None,
        "learner_gpu_bytes": planned and planned.learner_bytes,
        "engine_gpu_bytes": planned and planned.engine_bytes,
        "host_bytes": planned and planned.host_bytes,
        "step_bytes": step_bytes(config, shape),
        "checkpoint_bytes": disk and disk.checkpoint,
        "model_bytes": shape and model,
        "disk_bytes": shape and _disk_bytes(config, shape),
        "step_seconds": seconds,
        "run_seconds": seconds and seconds * _steps(config),
    }


def _disk_bytes(config: RunConfig, shape: ModelShape) -> int:
    model = model_bytes(config, shape, model_at_hand(config.model).quantization)
    return disk_needs(config, shape, _steps(config)).in_output_dir + model


def _steps(config: RunConfig) -> int:
    return _known_steps(config) or config.sizes.steps


def _known_steps(config: RunConfig) -> int | None:
    """None if the data decides."""
    options = config.supervised
    if (
        not config.objective.samples
        or options.num_train_epochs
        or not (config.run.total_episodes or options.max_train_steps)
    ):
        return None
    return min(config.sizes.steps, options.max_train_steps or config.sizes.steps)


def _as_text(plan: dict[str, Any], config: RunConfig, cluster: Cluster) -> str:
    sampling = config.sampling
    if known := plan["num_training_steps"]:
        count = f"{known:,}"
    elif epochs := config.supervised.num_train_epochs:
        count = f"{epochs} pass(es) over the data"
    else:
        count = f"{LEAST_STEPS} or one pass over the data, whichever is longer"
    limit = f", up to {most:,}" if (most := config.supervised.max_train_steps) else ""
    steps = (
        f"{count}, each of {sampling.num_unique_prompts_rollout} prompts "
        f"x {sampling.num_samples_per_prompt_rollout} samples"
        if config.objective.samples
        else f"as many as the data makes{limit}, each of {config.sizes.samples_per_step} examples"
    )
    limits = [config.data.max_prompt_token_length, sampling.response_length]
    is_given = all(limits) if config.objective.samples else config.supervised.max_seq_length
    assumed = "" if is_given else ", assumed here: the run takes its limits from the model and the data"
    if parameters := plan["parameters"]:
        model = f"{parameters / 1e9:.2f}B parameters" if parameters >= 1e8 else f"{parameters:,} parameters"
    else:
        is_here = Path(config.model.model_name_or_path).expanduser().is_dir()
        why = "its sizes cannot be read from its folder" if is_here else "not on this machine"
        model = f"{why}, so its layout is a guess, and its memory and time are unknown"
    if backend := plan["learner_backend"]:
        model += f", trained by the {backend} back end"
    lines = [
        f"Run folder    {plan['run_folder']}",
        f"Model         {model}",
        f"Steps         {steps}",
        f"Longest       {config.sizes.max_sample_length:,} tokens in a sample{assumed}",
        *_hardware_lines(plan, _steps(config), cluster),
        "",
        "Settings that differ from the defaults:",
        *(f"  --{name} {as_words(value)}" for name, value in plan["settings"].items()),
    ]
    if plan["unsupported"]:
        lines += ["", "`grpo train` will refuse these flags:"]
        lines += [f"  {line}" for line in plan["unsupported"]]
    return "\n".join(lines)


def _hardware_lines(plan: dict[str, Any], steps: int, cluster: Cluster) -> list[str]:
    gpu, lines = cluster.gpu, []
    if plan["gpus"]:
        lines.append(
            f"Nodes         {plan['nodes']}, of {cluster.gpus_per_node} x {gpu.name} with "
            f"{gpu.memory_bytes / GIB:g} GiB free"
        )
    lines.append(f"Layout        {plan['layout']}".replace("; ", "\n" + " " * 14))
    if plan["gpus"] and plan["parameters"]:
        users = {"a learner": plan["learner_gpu_bytes"], "an engine": plan["engine_gpu_bytes"]}
        each = " and ".join(f"{_size(size)} for {who}" for who, size in users.items() if size)
        lines.append(f"Memory        {each} on a GPU, and {_size(plan['host_bytes'])} on a node")
    elif plan["parameters"]:
        lines.append(f"Memory        roughly {_size(plan['host_bytes'])}")
    storage = f"Storage       up to {_size(plan['step_bytes'])} a step"
    if plan["checkpoint_bytes"]:
        storage += f", {_size(plan['checkpoint_bytes'])} a checkpoint"
    if plan["disk_bytes"]:
        storage += f", and {_size(plan['disk_bytes'])} in all, with the model and its export"
    lines.append(storage)
    if seconds := plan["step_seconds"]:
        total = _duration(plan["run_seconds"])
        lines.append(f"Time          roughly {_duration(seconds)} a step, and {total} for {steps:,} steps")
    return lines


def _duration(seconds: float) -> str:
    units = {"days": 86_400, "hours": 3600, "minutes": 60}
    unit = next((unit for unit, length in units.items() if seconds >= 2 * length), "s")
    return f"{seconds / units.get(unit, 1):,.0f} {unit}"


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{max(count / 2**20, 0.01):,.2f} MiB"
