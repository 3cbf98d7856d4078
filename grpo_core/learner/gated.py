"""Qwen3.5's attention and norms. OLMo-core could hold neither without changing the weights' values or shapes.

S counts tokens, H heads and K a head's width.
"""

import torch
import torch.nn.functional as F
from olmo_core.nn.attention import Attention
from olmo_core.nn.layer_norm import RMSNorm
from torch import Tensor, nn


class ZeroCentredNorm(nn.Module):
    """Its weight is the scale less 1."""

    def __init__(self, plain: RMSNorm) -> None:
        super().__init__()
        self.weight, self.eps = plain.weight, plain.eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.weight.shape, 1 + self.weight.float(), self.eps).to(x.dtype)


class GatedAttention(nn.Module):
    """Each head's query comes with a gate on that head's output."""

    def __init__(self, plain: Attention) -> None:
        super().__init__()
        queries, width = plain.w_q.weight.shape
        has_bias, dtype = plain.w_q.bias is not None, plain.w_q.weight.dtype
        self.w_q = nn.Linear(width, 2 * queries, has_bias, device="meta", dtype=dtype)
        self.w_k, self.w_v, self.w_out = plain.w_k, plain.w_v, plain.w_out
        self.q_norm, self.k_norm, self.rope = plain.q_norm, plain.k_norm, plain.rope
        self.backend, self._head_dim = plain.backend, plain.head_dim

    def forward(self, x_1SD: Tensor, **angles: Tensor) -> Tensor:
        q_1SHK, gate_1SHK = self.w_q(x_1SD).unflatten(2, (-1, 2 * self._head_dim)).chunk(2, dim=3)
        k_1SHK, v_1SHK = (linear(x_1SD).unflatten(2, (-1, self._head_dim)) for linear in (self.w_k, self.w_v))
        q_1SHK, k_1SHK = self.rope(self.q_norm(q_1SHK), self.k_norm(k_1SHK), head_first=False, **angles)
        return self.w_out((self.backend((q_1SHK, k_1SHK, v_1SHK)) * torch.sigmoid(gate_1SHK)).flatten(2))


def centre_norms(model: nn.Module) -> None:
    for path, module in list(model.named_modules()):
        if isinstance(module, RMSNorm):
            model.set_submodule(path, ZeroCentredNorm(module))
