"""Linear layers that keep a frozen matrix in 4 bits, as in QLoRA (arXiv:2305.14314).

The matrix, of N rows and K columns in G groups, is dequantised for each product and then dropped.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from grpo_core.learner.lora import LoraLinear
from grpo_core.models.four_bit import dequantise


class FourBitLinear(nn.Linear):
    """Its tensors are buffers, so FSDP leaves every rank a whole copy."""

    packed: Tensor
    scales_NG: Tensor
    zeros_NG: Tensor

    def forward(self, x: Tensor) -> Tensor:
        out = _product(x, *self.matrix(), False, torch.compiler.is_compiling())
        return out if self.bias is None else out + self.bias

    def matrix(self) -> tuple[Tensor, Tensor, Tensor]:
        """The arguments of `dequantise`."""
        return self.packed, self.scales_NG, self.zeros_NG


class FourBitLoraLinear(LoraLinear, FourBitLinear):
    pass


def keep_in_four_bits(layer: nn.Linear, groups: int) -> None:
    """Changes a layer on the meta device in place, so that it stays among its policy's adapters."""
    (rows, columns), dtype = layer.weight.shape, layer.weight.dtype
    layer.__class__ = FourBitLoraLinear if isinstance(layer, LoraLinear) else FourBitLinear
    layer.register_parameter("weight", None)
    for name, width, kind in (
        ("packed", columns // 8, torch.int32),
        ("scales_NG", groups, dtype),
        ("zeros_NG", groups, torch.uint8),
    ):
        layer.register_buffer(name, torch.empty(rows, width, dtype=kind, device="meta"), persistent=False)


def four_bit_layers(model: nn.Module) -> Iterator[tuple[str, FourBitLinear]]:
    """Each with the name that its `weight` would have."""
    return ((f"{path}.weight", m) for path, m in model.named_modules() if isinstance(m, FourBitLinear))


# An operator is opaque to the compiler, which would otherwise keep the matrix for the backward pass.
@torch.library.custom_op("grpo::four_bit_product", mutates_args=())
def _product(
    x: Tensor, packed: Tensor, scales_NG: Tensor, zeros_NG: Tensor, is_backward: bool, fused: bool
) -> Tensor:
    # With a row for each group, one compiled kernel serves matrices of every shape.
    by_group = (tensor.view(scales_NG.numel(), -1) for tensor in (packed, scales_NG, zeros_NG))
    weight_NK = (_fused_dequantise() if fused else dequantise)(*by_group).view(len(packed), -1)
    return x @ (weight_NK if is_backward else weight_NK.T)


@cache
def _fused_dequantise() -> Any:
    return torch.compile(dequantise)


@_product.register_fake
def _(
    x: Tensor, packed: Tensor, scales_NG: Tensor, zeros_NG: Tensor, is_backward: bool, fused: bool
) -> Tensor:
    return x.new_empty(*x.shape[:-1], 8 * packed.shape[1] if is_backward else len(packed))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, *matrix, ctx.is_backward, ctx.fused = inputs
    ctx.save_for_backward(*matrix)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return _product(gradient, *ctx.saved_tensors, not ctx.is_backward, ctx.fused), *[None] * 5


_product.register_autograd(_backward, setup_context=_remember)
