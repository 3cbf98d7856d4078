"""LoRA (arXiv:2106.09685): a frozen matrix W acts as W + (alpha / r) B A, and only A and B are trained."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
import torch.nn.functional as F
from olmo_core.nn.transformer import Transformer
from torch import Tensor, nn

from grpo_core.config.algorithm import OptimizerConfig

# From Hugging Face's names, which `lora_target_modules` uses, to a block's.
_TARGETS = {
    "q_proj": "attention.w_q",
    "k_proj": "attention.w_k",
    "v_proj": "attention.w_v",
    "o_proj": "attention.w_out",
    "gate_proj": "feed_forward.w1",
    "down_proj": "feed_forward.w2",
    "up_proj": "feed_forward.w3",
}


class LoraLinear(nn.Linear):
    """Still a Linear, with `weight` where it was, so that OLMo-core's plans shard it as before."""

    def __init__(self, base: nn.Linear, options: OptimizerConfig) -> None:
        super().__init__(base.in_features, base.out_features, bias=False, device="meta")
        self.weight, self.bias = base.weight, base.bias
        # Float32 like every master weight, whatever the base is kept in. Named as in PEFT.
        self.lora_A = nn.Parameter(torch.empty(options.lora_r, base.in_features, device="meta"))
        self.lora_B = nn.Parameter(torch.empty(base.out_features, options.lora_r, device="meta"))
        self.scale, self.enabled = options.lora_scale, True

    def forward(self, x: Tensor) -> Tensor:
        out = super().forward(x)
        return out + F.linear(F.linear(x, self.lora_A) * self.scale, self.lora_B) if self.enabled else out


def add_adapters(model: Transformer, options: OptimizerConfig) -> list[LoraLinear]:
    """To a model on the meta device, all of whose own parameters are then frozen."""
    model.requires_grad_(False)
    adapters = []
    for block in model.blocks.values():
        present = dict(block.named_modules())
        chosen = [
            (path, f"attention.{name}")
            for name, path in _TARGETS.items()
            if name in options.lora_target_modules
        ]
        # A recurrent layer's matrices have Hugging Face's names, and are adapted if PEFT would take them.
        for path in filter(present.__contains__, chain.from_iterable(chosen)):
            adapters.append(LoraLinear(block.get_submodule(path), options))
            block.set_submodule(path, adapters[-1])
    return adapters


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_A", ".lora_B"))


def first_value(name: str, shape: torch.Size, seed: int) -> Tensor:
    """B is 0, so training starts from the base. A is drawn as PEFT's is, and is the same in any layout."""
    if name.endswith("B"):
        return torch.zeros(shape)
    random = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return (2 * torch.rand(shape, generator=random) - 1) / shape[1] ** 0.5


def merged(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """In float32, so that the sum is rounded only once."""
    return torch.addmm(weight.float(), b, a, alpha=scale)


@contextmanager
def switched_off(adapters: list[LoraLinear]) -> Iterator[None]:
    """The model is then its base."""
    for adapter in adapters:
        adapter.enabled = False
    try:
        yield
    finally:
        for adapter in adapters:
            adapter.enabled = True
