"""The one place where a run is sized, for `grpo plan` and for training alike."""

from dataclasses import dataclass, replace

from grpo_core.config import RunConfig
from grpo_core.models.shape import ModelShape
from grpo_core.planning.hardware import HOPPER, Gpu, Hardware, compute_dtype
from grpo_core.planning.layouts import Layout, choose_layout
from grpo_core.planning.memory import BUILTIN_CACHE_BYTES, BUILTIN_SAMPLES, EngineMemory, MemoryModel, Rows


@dataclass(frozen=True)
class Plan:
    hardware: Hardware
    layout: Layout
    dtype: str
    rows: Rows
    learner_bytes: int
    """An estimate of one learner's peak on a GPU, with those rows."""
    least_learner_bytes: int
    """The same with the shortest rows that it would take."""
    engine: EngineMemory
    least_engine_bytes: int
    """On each of an engine's GPUs."""
    gains_from_groups: bool
    """Whether decoding would be faster for reading each group's prompt only once."""


def plan(config: RunConfig, shape: ModelShape, hardware: Hardware, with_engines: bool = True) -> Plan:
    """Reads nothing but its arguments. A replay has no engines, though its objective does.

    Raises InputError for settings that the hardware does not allow. Too little memory is `engine.misfit`.
    """
    layout = choose_layout(config, hardware.gpus, with_engines and config.objective.needs_engines)
    gpu = hardware.gpu if layout.on_gpu else None
    dtype = compute_dtype(config.model, gpu)
    # `grpo plan` gives a GPU's figures even for a run on the CPU.
    on_gpu = MemoryModel(config, shape, compute_dtype(config.model, gpu or Gpu()))
    if gpu:
        rows = on_gpu.longest_rows(gpu.memory_bytes, layout.shared)
        engine = (
            on_gpu.engine_beside_learner(gpu.memory_bytes, rows)
            if layout.shared
            else on_gpu.engine_alone(gpu.memory_bytes)
        )
    else:
        on_cpu = MemoryModel(config, shape, dtype)
        rows, engine = on_cpu.shortest_rows(on_gpu=False), on_cpu.engine_on_cpu()
    if layout.engine == "builtin":
        engine = replace(engine, cache_bytes=BUILTIN_CACHE_BYTES, max_samples=BUILTIN_SAMPLES)
    return Plan(
        hardware=hardware,
        layout=layout,
        dtype=dtype,
        rows=rows,
        learner_bytes=on_gpu.learner_bytes(rows),
        least_learner_bytes=on_gpu.learner_bytes(on_gpu.shortest_rows()),
        engine=engine,
        least_engine_bytes=sum(on_gpu.engine_parts()),
        gains_from_groups=gpu is not None and gpu.capability == HOPPER and on_gpu.gains_from_groups(),
    )
