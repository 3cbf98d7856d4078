"""The hardware that a run is planned for, and what it can do."""

from dataclasses import dataclass

from grpo_core.common.errors import InputError
from grpo_core.config.run_config import ModelConfig

GIB = 2**30
AMPERE, HOPPER = 8, 9  # major compute capabilities. The first has bfloat16, and the second FlashAttention 3.


@dataclass(frozen=True)
class Gpu:
    memory_bytes: int = 80 * GIB
    capability: int = HOPPER
    name: str = "H100"


@dataclass(frozen=True)
class Hardware:
    gpus: int
    """In the whole cluster."""
    gpu: Gpu = Gpu()
    """The driver may not see a card, so it assumes this one. Each actor plans again for its own."""


def compute_dtype(model: ModelConfig, gpu: Gpu | None) -> str:
    """An older card, such as a T4, computes in float32, as a CPU does."""
    if model.model_dtype == "auto":
        return "bfloat16" if gpu and gpu.capability >= AMPERE else "float32"
    if model.model_dtype == "bfloat16" and gpu and gpu.capability < AMPERE:
        raise InputError(f"--model_dtype bfloat16 needs an A100 or a later GPU, and this is a {gpu.name}.")
    return model.model_dtype
