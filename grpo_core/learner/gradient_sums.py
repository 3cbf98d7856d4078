"""Float32 sums, over a step's rows, of the gradients of parameters that are not in float32.

A linear layer adds to its sum within the matrix product. That spares rounding each row's gradient, writing it
to memory and reading it back. T counts tokens, I a layer's inputs and O its outputs.
"""

from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._functorch import config as functorch_config


class GradientSum:
    """Takes the place of the parameter's `grad`."""

    def __init__(self, parameter: nn.Parameter) -> None:
        self._parameter = parameter
        self._total: Tensor | None = None
        _SUMS[parameter.data_ptr(), parameter.shape] = self
        parameter.register_post_accumulate_grad_hook(_move_to_sum)

    def total(self) -> Tensor:
        if self._total is None:
            self._total = torch.zeros_like(self._parameter.detach(), dtype=torch.float32)
        return self._total

    def clear(self) -> None:
        """Frees the memory too."""
        self._total = None

    def add_product(self, grad_TO: Tensor, inputs_TI: Tensor) -> None:
        total_OI = self.total()
        if total_OI.is_cuda:
            torch.addmm(total_OI, grad_TO.T, inputs_TI, out_dtype=torch.float32, out=total_OI)
        else:
            total_OI.addmm_(grad_TO.T.float(), inputs_TI.float())


# By the parameter's address, since compiled code passes tensors of its own over the same memory.
_SUMS: WeakValueDictionary[tuple[int, torch.Size], GradientSum] = WeakValueDictionary()


def sum_of(weight: Tensor) -> GradientSum | None:
    return _SUMS.get((weight.data_ptr(), weight.shape))


def sum_within_products(model: nn.Module) -> None:
    """In each plain linear layer whose weight has a sum.

    The compiler does not know of the sums. It would merge two equal calls of a layer, and drop one whose
    input's gradient is never read, so the model must have neither. Declaring the effect would keep the
    backward pass out of its cache.
    """
    functorch_config.autograd_cache_allow_custom_autograd_functions = True
    for layer in model.modules():
        if type(layer) is nn.Linear and sum_of(layer.weight):
            layer.__class__ = _SummingLinear


def _move_to_sum(parameter: Tensor) -> None:
    gradient, parameter.grad, own = parameter.grad, None, sum_of(parameter)
    assert own is not None
    if gradient is not None:  # as after a head that has added to the sum itself
        own.total().add_(gradient)


class _SummingLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        # The sum is a side effect of finding the input's gradient, so it needs that to be asked for.
        if not (torch.is_grad_enabled() and input.requires_grad):
            return F.linear(input, self.weight, self.bias)
        # Shaped out here, since torch lets no model change in place a view that a Function has made.
        outputs_TO = _Linear.apply(input.reshape(-1, input.shape[-1]), self.weight.detach(), self.bias)
        return outputs_TO.view(*input.shape[:-1], len(self.weight))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs_TI: Tensor, weight_OI: Tensor, bias_O: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs_TI, weight_OI)
        return F.linear(inputs_TI, weight_OI, bias_O)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, Tensor | None]:
        grad_bias_O = grads[0].sum(dim=0) if ctx.needs_input_grad[2] else None
        return _linear_backward(grads[0], *ctx.saved_tensors), None, grad_bias_O


@torch.library.custom_op("grpo_flow::linear_backward", mutates_args=())
def _linear_backward(grad_TO: Tensor, inputs_TI: Tensor, weight_OI: Tensor) -> Tensor:
    own = sum_of(weight_OI)
    assert own is not None
    own.add_product(grad_TO, inputs_TI)
    return grad_TO @ weight_OI


@_linear_backward.register_fake
def _(grad_TO: Tensor, inputs_TI: Tensor, weight_OI: Tensor) -> Tensor:
    return inputs_TI.new_empty(inputs_TI.shape)
