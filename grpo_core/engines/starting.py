"""From a run's settings to a running engine of either kind."""

import os
from dataclasses import replace

from grpo_core.common.errors import InputError
from grpo_core.config import RunConfig
from grpo_core.engines.interface import Engine, EngineSpec
from grpo_core.models.shape import ModelShape
from grpo_core.models.source import ModelSource
from grpo_core.planning.gpus import HOPPER, dtype_name, with_supported_dtype
from grpo_core.planning.memory import GIB, MAX_SAMPLES, engine_memory

# The least of a decode step's reading that grouping must spare. On an H100, 3 GiB only paid for itself.
GROUPING_BYTES = 6 * GIB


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

    if gpu := torch.cuda.get_device_properties(0) if on_gpu else None:
        config = with_supported_dtype(config, gpu.name, gpu.major)
    spec = EngineSpec(
        str(source.folder()),
        dtype_name(config, on_gpu),
        config.sizes.max_request_length,
        MAX_SAMPLES,
        seed,
        source.trust_remote_code,
        config.engines.deterministic,
        config.supervised.distill_top_k if config.objective.is_teacher else 0,
        shape.is_recurrent,
        config.cluster.transfer_timeout,
    )
    if kind == "builtin":
        from grpo_core.engines.builtin import BuiltinEngine

        return BuiltinEngine(spec, torch.device("cuda:0" if on_gpu else "cpu"))
    from vllm.platforms import current_platform

    from grpo_core.engines.vllm.engine import VllmEngine

    if not (on_gpu or current_platform.is_cpu()):
        raise InputError("This build of vLLM needs a GPU, and the run has none. Pass --engine builtin.")
    if config.engines.vllm_grouped_decode and gpu and gpu.major != HOPPER:
        raise InputError(f"vllm_grouped_decode needs a Hopper GPU, such as an H100, and this is {gpu.name}.")
    memory = engine_memory(shape, config, gpu.total_memory if gpu else None, shared)
    groups = bool(gpu and gpu.major == HOPPER) and _gains_from_groups(config, shape)
    spec = replace(spec, max_samples=memory.max_samples, gains_from_groups=groups)
    engine = VllmEngine(spec, config.engines, memory)
    await engine.warm_up()
    return engine


def _gains_from_groups(config: RunConfig, shape: ModelShape) -> bool:
    engines = config.engines
    if not (config.objective.samples and engines.vllm_enable_prefix_caching) or shape.is_recurrent:
        return False
    if config.model.model_dtype == "float32":  # which FlashAttention does not take
        return False
    if engines.vllm_enforce_eager or engines.deterministic:  # the GPU is not the limit then
        return False
    samples = min(config.sizes.samples_in_flight / engines.vllm_num_engines, MAX_SAMPLES)
    repeats = samples * (1 - 1 / config.sampling.num_samples_per_prompt_rollout)
    prompt_bytes = 2 * shape.cache_per_token * config.sizes.prompt_length
    return repeats * prompt_bytes / engines.vllm_tensor_parallel_size > GROUPING_BYTES
