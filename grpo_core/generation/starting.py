"""From a run's settings to a running engine of either kind."""

import os
from dataclasses import replace

from grpo_core.config import RunConfig
from grpo_core.errors import InputError
from grpo_core.generation.engine import Engine, EngineSpec
from grpo_core.generation.memory import MAX_SAMPLES, engine_memory
from grpo_core.models.shape import ModelShape
from grpo_core.models.source import ModelSource

HOPPER = 9  # the only major compute capability that has FlashAttention 3


async def start_engine(
    config: RunConfig,
    source: ModelSource,
    shape: ModelShape,
    kind: str,
    on_gpu: bool,
    shared: bool = False,
    seed: int = 0,
) -> Engine:
    """`shared` is for a GPU that also has a learner."""
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    import torch

    spec = EngineSpec(
        str(source.folder()),
        config.dtype_name(on_gpu),
        config.max_request_length,
        MAX_SAMPLES,
        seed,
        source.trust_remote_code,
        config.engines.deterministic,
        config.supervised.distill_top_k if config.objective == "distill" else 0,
        shape.is_recurrent,
        config.cluster.transfer_timeout,
    )
    if kind == "builtin":
        from grpo_core.generation.builtin import BuiltinEngine

        return BuiltinEngine(spec, torch.device("cuda:0" if on_gpu else "cpu"))
    from vllm.platforms import current_platform

    from grpo_core.generation.vllm_engine import VllmEngine

    if not (on_gpu or current_platform.is_cpu()):
        raise InputError("This build of vLLM needs a GPU, and the run has none. Pass --engine builtin.")
    gpu = torch.cuda.get_device_properties(0) if on_gpu else None
    if config.engines.vllm_grouped_decode and gpu and gpu.major != HOPPER:
        raise InputError(f"vllm_grouped_decode needs a Hopper GPU, such as an H100, and this is {gpu.name}.")
    memory = engine_memory(shape, config, gpu.total_memory if gpu else None, shared)
    engine = VllmEngine(replace(spec, max_samples=memory.max_samples), config.engines, memory)
    await engine.warm_up()
    return engine
