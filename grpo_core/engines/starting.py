"""From a run's settings to a running engine of either kind."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from importlib import import_module

from grpo_core.common.errors import InputError
from grpo_core.config import RunConfig
from grpo_core.engines.interface import Engine, EngineSpec
from grpo_core.engines.vllm.early_process import EarlyProcess
from grpo_core.engines.vllm.releases import is_tested_release
from grpo_core.models.shape import ModelShape
from grpo_core.models.source import ModelSource
from grpo_core.planning.hardware import AMPERE
from grpo_core.planning.layouts import stored_routing
from grpo_core.planning.plan import Plan


def import_engine(kind: str) -> AbstractContextManager[None]:
    """The slow part of a start that needs no GPU. Call `start_engine` within what it returns."""
    if kind == "builtin":
        import_module("grpo_core.engines.builtin")
        return nullcontext()
    standing_in = EarlyProcess().standing_in() if is_tested_release() else nullcontext()
    import_module("grpo_core.engines.vllm.engine")
    return standing_in


async def start_engine(
    config: RunConfig, source: ModelSource, shape: ModelShape, plan: Plan, seed: int = 0
) -> Engine:
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    import torch

    on_gpu, gpu = plan.layout.on_gpu, plan.hardware.gpu
    spec = EngineSpec(
        str(source.folder()),
        plan.dtype,
        config.sizes.max_request_length,
        plan.engine.max_samples,
        seed,
        source.trust_remote_code,
        config.engines.deterministic,
        config.supervised.distill_top_k if config.objective.is_teacher else 0,
        shape.is_recurrent,
        config.cluster.transfer_timeout,
        plan.decodes_in_groups,
        shape.is_mixture,
        stored_routing(config, shape),
        compiles=plan.compiles_engine,
        has_fp8_cache=config.sampling.has_fp8_cache,
    )
    if plan.sends_adapters:
        lora = config.optimizer
        spec = replace(spec, lora_rank=lora.lora_r, lora_targets=tuple(lora.lora_target_modules))
    if plan.layout.engine == "builtin":
        from grpo_core.engines.builtin import BuiltinEngine

        return BuiltinEngine(spec, torch.device("cuda:0" if on_gpu else "cpu"))
    from vllm.platforms import current_platform

    from grpo_core.engines.vllm.engine import VllmEngine

    if not (on_gpu or current_platform.is_cpu()):
        raise InputError("This build of vLLM needs a GPU, and the run has none. Pass --engine builtin.")
    if config.engines.vllm_grouped_decode and on_gpu and gpu.capability < AMPERE:
        raise InputError(f"vllm_grouped_decode needs an A100 or any later GPU, and this is {gpu.name}.")
    engine = VllmEngine(spec, config.engines, plan.engine)
    await engine.warm_up()
    return engine
