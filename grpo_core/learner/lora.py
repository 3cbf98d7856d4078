"""LoRA (arXiv:2106.09685): a frozen matrix W acts as W + (alpha / r) B A, and only A and B are trained."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grpo_core.config.algorithm import OptimizerConfig


class LoraLinear(nn.Linear):
    """Still a Linear, with `weight` where it was, so that a back end's plans shard it as one."""

    start_A: nn.Parameter | None
    start_B: nn.Parameter | None

    def __init__(self, base: nn.Linear, options: OptimizerConfig) -> None:
        super().__init__(base.in_features, base.out_features, bias=False, device="meta")
        self.weight, self.bias = base.weight, base.bias
        # Float32 like every master weight, whatever the base is kept in. Named as in PEFT.
        self.lora_A = nn.Parameter(torch.empty(options.lora_r, base.in_features, device="meta"))
        self.lora_B = nn.Parameter(torch.empty(base.out_features, options.lora_r, device="meta"))
        self.start_A = self.start_B = None
        self.scale, self.enabled = options.lora_scale, True

    def keep_start(self) -> None:
        """For an adapter that was trained before: a frozen copy of it belongs to the reference policy."""
        self.start_A, self.start_B = (
            nn.Parameter(torch.empty_like(factor, dtype=self.weight.dtype), requires_grad=False)
            for factor in (self.lora_A, self.lora_B)
        )

    def forward(self, x: Tensor) -> Tensor:
        out = super().forward(x)
        a, b = (self.lora_A, self.lora_B) if self.enabled else (self.start_A, self.start_B)
        return out if a is None or b is None else out + F.linear(F.linear(x, a) * self.scale, b)


class LoraStack(nn.Module):
    """One adapter for each matrix of a stack of experts. The experts' forward pass applies it."""

    def __init__(self, stack: Tensor, options: OptimizerConfig) -> None:
        super().__init__()
        experts, rows, columns = stack.shape
        self.lora_A = nn.Parameter(torch.empty(experts, options.lora_r, columns, device="meta"))
        self.lora_B = nn.Parameter(torch.empty(experts, rows, options.lora_r, device="meta"))
        self.scale, self.enabled = options.lora_scale, True


Adapter = LoraLinear | LoraStack


def adapt(model: nn.Module, path: str, options: OptimizerConfig) -> Adapter:
    """`path` leads to a linear layer, or to a stack."""
    parent, _, name = path.rpartition(".")
    owner = model.get_submodule(parent)
    if isinstance(base := getattr(owner, name), nn.Linear):
        owner.add_module(name, linear := LoraLinear(base, options))
        return linear
    if not hasattr(owner, "adapters"):
        owner.add_module("adapters", nn.ModuleDict())
    owner.get_submodule("adapters").add_module(name, stack := LoraStack(base, options))
    return stack


def adapter_path(weight_name: str) -> str:
    """Where the factors of this weight's adapter are, if it has one."""
    parent, _, name = weight_name.rpartition(".")
    return parent if name == "weight" else f"{parent}.adapters.{name}"


def add_adapters(model: nn.Module, hf_name: Callable[[str], str], options: OptimizerConfig) -> list[Adapter]:
    """To a model on the meta device, whose own parameters are then frozen. Targets are named as in PEFT."""
    model.requires_grad_(False)
    paths = [path for path, module in model.named_modules() if isinstance(module, nn.Linear)]
    targets = [
        path for path in paths if hf_name(f"{path}.weight").split(".")[-2] in options.lora_target_modules
    ]
    return [adapt(model, path, options) for path in targets]


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_A", ".lora_B", ".start_A", ".start_B"))


def first_value(name: str, shape: torch.Size, seed: int) -> Tensor:
    """B is 0, so training starts from the base. A is drawn as PEFT's is, and is the same in any layout."""
    if name.endswith("B"):
        return torch.zeros(shape)
    random = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return (2 * torch.rand(shape, generator=random) - 1) / shape[-1] ** 0.5


def merged(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """In float32, so that the sum is rounded only once."""
    return (torch.addmm if weight.ndim == 2 else torch.baddbmm)(weight.float(), b, a, alpha=scale)


@contextmanager
def switched_off(adapters: Sequence[Adapter]) -> Iterator[None]:
    """The model is then the one that the run started from."""
    for adapter in adapters:
        adapter.enabled = False
    try:
        yield
    finally:
        for adapter in adapters:
            adapter.enabled = True
