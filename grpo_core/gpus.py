"""What this process's GPU can do."""

from grpo_core.config import RunConfig
from grpo_core.errors import InputError

AMPERE, HOPPER = 8, 9  # major compute capabilities. The first has bfloat16, and the second FlashAttention 3.


def with_supported_dtype(config: RunConfig, gpu_name: str, capability: int) -> RunConfig:
    """An older card, such as a T4, computes in float32."""
    if capability >= AMPERE:
        return config
    if config.model.model_dtype == "bfloat16":
        raise InputError(f"--model_dtype bfloat16 needs an A100 or a later GPU, and this is a {gpu_name}.")
    return config.with_leaves({"model_dtype": "float32"})
