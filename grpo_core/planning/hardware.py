"""The hardware that a run is planned for, and what it can do."""

import re
from dataclasses import dataclass

from grpo_core.common.errors import InputError
from grpo_core.config.run_config import ModelConfig

GIB = 2**30
AMPERE, HOPPER = 8, 9  # major compute capabilities. The first has bfloat16, and an H100 is of the second.


@dataclass(frozen=True)
class Speeds:
    """A card's peaks, each a second."""

    flops: float
    """Dense, in bfloat16."""
    memory_bytes: float
    host_bytes: float
    """To or from host memory."""


# By part of the card's name. The first match counts.
_SPEEDS = {
    "B200": Speeds(2250e12, 8e12, 64e9),
    "H200": Speeds(989e12, 4.8e12, 64e9),
    "H100 PCIe": Speeds(756e12, 2e12, 64e9),
    "H100 NVL": Speeds(835e12, 3.9e12, 64e9),
    "H100": Speeds(989e12, 3.35e12, 64e9),
    "A100": Speeds(312e12, 2e12, 32e9),
    "L40S": Speeds(362e12, 0.86e12, 32e9),
    "5090": Speeds(210e12, 1.8e12, 64e9),
    "4090": Speeds(165e12, 1e12, 32e9),
    "3090": Speeds(71e12, 0.94e12, 32e9),
}
_MODEST = Speeds(120e12, 0.5e12, 32e9)  # between an L4 and an A10G
# Also by the first match, since an "RTX 6000 Ada" is newer than a "Quadro RTX 6000".
_CAPABILITIES = {
    r"H[128]00|\bH20\b": HOPPER,
    r"\b(A\d+|L\d+|G?B\d+|Ada\b|Blackwell|RTX.?PRO)|[345]0[5-9]0": AMPERE,
    r"\b(G?[KMPTV]\d+|GTX|Quadro|Titan|RTX.?8000)|(10|16|20)[5-8]0": AMPERE - 1,
}


def known_speeds(name: str) -> Speeds | None:
    return next((speeds for part, speeds in _SPEEDS.items() if part.lower() in name.lower()), None)


def capability_of(name: str) -> int | None:
    """For a card that is only named. Where it is at hand, the driver says. None for an unknown name."""
    return next((major for part, major in _CAPABILITIES.items() if re.search(part, name, re.I)), None)


@dataclass(frozen=True)
class Gpu:
    memory_bytes: int = 80 * GIB
    """That are free for the run."""
    capability: int = HOPPER
    name: str = "H100"
    taken_bytes: int = 0
    """By the driver and by other programs."""

    @property
    def total_bytes(self) -> int:
        return self.memory_bytes + self.taken_bytes

    @property
    def speeds(self) -> Speeds:
        return known_speeds(self.name) or _MODEST


@dataclass(frozen=True)
class Hardware:
    gpus: int
    """In the whole cluster."""
    gpu: Gpu = Gpu()
    """The one of the run's cards that has the least free, since all ranks must cut a step alike."""
    host_bytes: int | None = None
    """Free on each node. None if that is not known, and so taken to be enough."""


def compute_dtype(model: ModelConfig, gpu: Gpu | None) -> str:
    """An older card, such as a T4, computes in float32, as a CPU does."""
    if model.model_dtype == "auto":
        return "bfloat16" if gpu and gpu.capability >= AMPERE else "float32"
    if model.model_dtype == "bfloat16" and gpu and gpu.capability < AMPERE:
        raise InputError(f"--model_dtype bfloat16 needs an A100 or a later GPU, and this is a {gpu.name}.")
    return model.model_dtype
