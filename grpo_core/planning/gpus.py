"""What this process's GPU can do."""

from grpo_core.common.errors import InputError
from grpo_core.config import RunConfig

AMPERE, HOPPER = 8, 9  # major compute capabilities. The first has bfloat16, and the second FlashAttention 3.


def with_supported_dtype(config: RunConfig, gpu_name: str, capability: int) -> RunConfig:
    """An older card, such as a T4, computes in float32."""
    if capability >= AMPERE:
        return config
    if config.model.model_dtype == "bfloat16":
        raise InputError(f"--model_dtype bfloat16 needs an A100 or a later GPU, and this is a {gpu_name}.")
    return config.with_settings({"model_dtype": "float32"})


def dtype_name(config: RunConfig, on_gpu: bool) -> str:
    if config.model.model_dtype == "auto":
        return "bfloat16" if on_gpu else "float32"
    return config.model.model_dtype
