"""Mixtures of experts: grouped matrix products, and replay of the engine's routing (arXiv:2510.11370).

S counts a row's tokens, K the experts that each goes to, N = S x K, E all experts, and D the model's width.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

ALIGNMENT = 8  # values; the grouped kernel wants each row of a matrix to start at a multiple of 16 bytes


class Mixture(TorchFunctionMode):
    """Takes over one layer's experts, and the choice that its router makes.

    Routers differ in how they score and weigh experts, but nearly all choose with `topk`. Answering that one
    call with the engine's choice leaves the weights, and their gradient, to the model's own code.
    """

    given_SK: Tensor | None = None
    """The engine's choices, and -1 where there are none. It must outlive the row's backward pass."""
    own_SK: Tensor | None = None
    """What the router would have chosen in the last pass, if that was replayed."""
    chosen_SK: Tensor
    weights_SK: Tensor

    def __init__(self, layer: nn.Module, experts: Any) -> None:
        """`layer` runs both the router and the `experts`."""
        super().__init__()
        self.count: int = experts.num_experts
        experts.forward = partial(self._run_experts, experts)
        layer.forward = torch.compiler.disable(partial(self._run_layer, layer.forward))

    def _run_layer(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.own_SK = None
        if self.given_SK is None:
            return forward(*args, **kwargs)
        with self:
            return forward(*args, **kwargs)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, given_SK = function(*args, **(kwargs or {})), self.given_SK
        if function not in (torch.topk, Tensor.topk) or given_SK is None:
            return result
        if args[0].shape[-1] != self.count or result.indices.numel() != given_SK.numel():
            return result  # some routers first choose among groups of experts
        self.own_SK = result.indices.view_as(given_SK)
        ids = torch.where(given_SK >= 0, given_SK, self.own_SK).view_as(result.indices)
        return torch.return_types.topk((args[0].gather(-1, ids), ids))

    def _run_experts(self, experts: Any, hidden_SD: Tensor, ids_SK: Tensor, weights_SK: Tensor) -> Tensor:
        """As transformers' `grouped_mm` does, but with adapters, and with a repeatable gradient on a CPU."""
        self.chosen_SK, self.weights_SK = ids_SK, weights_SK.detach()
        ids_N, order_N = ids_SK.flatten().sort(stable=True)
        every_E = torch.arange(self.count, device=ids_N.device)
        ends_E = torch.searchsorted(ids_N, every_E, right=True, out_int32=True)
        x = hidden_SD.index_select(0, order_N // ids_SK.shape[1])
        if experts.has_gate:
            x = experts._apply_gate(_project(experts, "gate_up_proj", x, ids_N, ends_E))
        else:
            x = experts.act_fn(_project(experts, "up_proj", x, ids_N, ends_E))
        out_ND = _project(experts, "down_proj", x, ids_N, ends_E).index_select(0, order_N.argsort())
        return (out_ND.unflatten(0, ids_SK.shape) * weights_SK[..., None]).sum(dim=1).to(hidden_SD.dtype)


def _project(experts: Any, name: str, x: Tensor, ids_N: Tensor, ends_E: Tensor) -> Tensor:
    """Each row of `x` through its own expert's matrix. The rows are in the order of their experts."""

    def through(x: Tensor, stack: Tensor) -> Tensor:
        return F.grouped_mm(x.to(stack.dtype), stack if experts.is_transposed else stack.mT, offs=ends_E)

    out = through(x, getattr(experts, name))
    adapter = getattr(getattr(experts, "adapters", None), name, None)
    if adapter is not None and adapter.enabled:
        spare = -adapter.lora_B.shape[2] % ALIGNMENT
        a, b = F.pad(adapter.lora_A, (0, 0, 0, spare)), F.pad(adapter.lora_B, (0, spare))
        first, second = (b, a) if experts.is_transposed else (a, b)
        out = out + through(through(x, first) * adapter.scale, second)
    return out + getattr(experts, f"{name}_bias").index_select(0, ids_N) if experts.has_bias else out
