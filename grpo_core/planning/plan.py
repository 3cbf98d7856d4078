"""The one place where a run is sized, for `grpo plan` and for training alike."""

from dataclasses import dataclass, replace

from grpo_core.common.errors import InputError
from grpo_core.config import RunConfig
from grpo_core.config.objectives import EVAL
from grpo_core.models.shape import ModelShape
from grpo_core.planning.fitting import Fit, Fitter, shortest_rows
from grpo_core.planning.hardware import GIB, Gpu, Hardware, compute_dtype
from grpo_core.planning.layouts import Layout, choose_layout, float32_problems
from grpo_core.planning.memory import (
    BUILTIN_CACHE_BYTES,
    BUILTIN_SAMPLES,
    PROCESS_BYTES,
    EngineMemory,
    EngineSizes,
    LearnerMemory,
    Rows,
    Way,
)
from grpo_core.planning.timing import Timing
from grpo_core.weights.contents import sends_only_adapters

# Compiling delays vLLM's start by about 30 s and makes it about 3% faster, which repays a run of this length.
COMPILING_SECONDS = 20 * 60
_BYTES = {"bfloat16": 2, "float32": 4}


@dataclass(frozen=True)
class Plan(Fit):
    """But for `host_bytes`, its bytes and seconds are a GPU's even for a run on the CPU."""

    hardware: Hardware
    layout: Layout
    dtype: str
    decodes_in_groups: bool
    """Whether a group's samples share their reading of its prompt."""
    compiles_engine: bool
    sends_adapters: bool
    """Whether a sync carries only LoRA's adapters, for which the engine must then make room."""

    @property
    def misfit(self) -> str:
        """Why even the leanest way does not fit. Empty if this plan does."""
        free, on_host = self.hardware.gpu.memory_bytes, self.hardware.host_bytes
        if not self.layout.on_gpu or self.gpu_bytes <= free:
            return ""
        needed = max(self.gpu_bytes / GIB, free / GIB + 0.1)  # or rounding could make the two the same
        larger = "An engine" if self.engine_bytes > self.learner_bytes else "A learner"
        host = "" if on_host is None else f", with {on_host / GIB:.0f} GiB of host memory to offload to"
        return (
            f"{'The run' if self.layout.shared else larger} needs at least {needed:.1f} GiB "
            f"of a GPU that has {free / GIB:.1f} free{host}."
        )

    def __str__(self) -> str:
        way, rows, free = self.way, self.rows, self.hardware.gpu.memory_bytes
        choices = {
            f"rows of {rows.tokens:,} tokens": self.layout.on_gpu and self.learner_bytes,
            f"up to {1 - rows.share_kept:.0%} of the blocks recomputed": rows.share_kept < 1,
            "their inputs in host memory": rows.offloads_inputs,
            "the optimiser in host memory": way.offloads_optimizer,
            "the engine asleep while the learner trains": way.takes_turns,
            "frozen weights in host memory while it samples": way.parks_weights,
            f"about {self.gpu_bytes / GIB:.1f} of {free / GIB:.1f} GiB": self.layout.on_gpu,
        }
        return "; ".join([str(self.layout), *(choice for choice, is_made in choices.items() if is_made)])


def plan(
    config: RunConfig, shape: ModelShape, hardware: Hardware, with_engines: bool = True, setbacks: int = 0
) -> Plan:
    """Reads nothing but its arguments. A replay has no engines, though its objective does.

    `setbacks` counts the times that memory has run out, and each makes the plan leaner.
    Raises InputError for settings that the hardware does not allow. Too little memory is `misfit`.
    """
    layout = choose_layout(config, hardware.gpus, with_engines and config.objective.needs_engines)
    gpu = hardware.gpu if layout.on_gpu else None
    dtype = compute_dtype(config.model, gpu)
    in_float32 = dtype == "float32" and layout.engine == "vllm"
    if gpu and in_float32 and (problems := float32_problems(config, f"a {gpu.name} computes in float32")):
        raise InputError("\n".join(problems))
    value = _BYTES[compute_dtype(config.model, gpu or Gpu())]
    fit = Fitter(config, shape, hardware, layout, value).fastest(setbacks)
    if not gpu:
        fit = _on_cpu(fit, config, EngineSizes(config, shape, _BYTES[dtype]), setbacks)
    if layout.engine == "builtin":
        fit = replace(
            fit, engine=replace(fit.engine, cache_bytes=BUILTIN_CACHE_BYTES, max_samples=BUILTIN_SAMPLES)
        )
    if not gpu:
        fit = replace(fit, host_bytes=_bytes_on_cpu(fit, config, shape, layout, _BYTES[dtype]))
    timing = Timing(config, shape, hardware.gpu.speeds, value)
    return Plan(
        **vars(fit),
        hardware=hardware,
        layout=layout,
        dtype=dtype,
        decodes_in_groups=layout.on_gpu and timing.decodes_in_groups(fit.engine.max_samples),
        compiles_engine=not gpu or _compiles_engine(config, fit.step_seconds),
        sends_adapters=sends_only_adapters(config, shape, layout.engine),
    )


def _on_cpu(fit: Fit, config: RunConfig, sizes: EngineSizes, setbacks: int) -> Fit:
    """There is nowhere to offload to, so only what the user asks for is done, or to recompute."""
    learners, tokens = config.learners, shortest_rows(config, on_gpu=False)
    way = Way(bool(learners.offload_optimizer), bool(config.engines.vllm_enable_sleep_mode))
    recomputes = setbacks > 0 if learners.gradient_checkpointing is None else learners.gradient_checkpointing
    offloads = bool(learners.offload_activations)
    rows = Rows(tokens, tokens, share_kept=0 if recomputes or offloads else 1, offloads_inputs=offloads)
    cache = int(max(min(sizes.most_cache(), 4 * GIB), 2 * sizes.least_cache()))
    return replace(fit, way=way, rows=rows, engine=EngineMemory(0.05, cache, sizes.samples_in(cache)))


def _bytes_on_cpu(fit: Fit, config: RunConfig, shape: ModelShape, layout: Layout, value: int) -> int:
    """All that a GPU would hold is in host memory, whatever is offloaded."""
    learner = PROCESS_BYTES + LearnerMemory(config, shape, value).peak(Way(), fit.rows)
    sizes = EngineSizes(config, shape, value)
    engine = PROCESS_BYTES + sizes.weights + min(fit.engine.cache_bytes or 0, sizes.most_cache())
    learners = max(config.learners.per_node) if layout.learners else 0
    return int(PROCESS_BYTES + learners * learner + layout.engines * layout.engine_width * engine)


def _compiles_engine(config: RunConfig, step_seconds: float) -> bool:
    if config.engines.vllm_compile is not None:
        return config.engines.vllm_compile
    # In episodes, most steps of the engine also read a turn, and only compiling gives those a CUDA graph.
    has_episodes = bool(config.tools.tools or config.tools.rollout)
    steps = 1 if config.objective is EVAL else config.sizes.steps
    return has_episodes or steps * step_seconds > COMPILING_SECONDS
