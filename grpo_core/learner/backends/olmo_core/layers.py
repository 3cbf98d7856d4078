"""Where a family differs from OLMo-core's layers: RoPE at any positions, and Qwen3.5's attention and norms.

OLMo-core could hold neither of the last two without changing the weights' values or shapes.
S counts tokens, H heads and K a head's width.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from olmo_core.nn.attention import Attention
from olmo_core.nn.layer_norm import RMSNorm
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


@dataclass(frozen=True)
class Rope:
    """With the frequencies that transformers would use."""

    frequencies: Tensor
    scale: float

    def sin_cos(self, positions_S: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
        """The keyword arguments by which an OLMo-core block takes its angles."""
        angles = positions_S[:, None].float() * self.frequencies.to(positions_S.device, non_blocking=True)
        angles = torch.cat((angles, angles), dim=-1)
        return {
            "pos_sin": (angles.sin() * self.scale).to(dtype),
            "pos_cos": (angles.cos() * self.scale).to(dtype),
        }


def rope_of(config: PreTrainedConfig, layer_type: str, head_dim: int) -> Rope | None:
    """Olmo 3 scales only its full-attention layers, so the parameters may depend on the layer's type."""
    if not config.rope_parameters:
        return None
    per_layer = layer_type in config.rope_parameters
    parameters = config.rope_parameters[layer_type] if per_layer else config.rope_parameters
    if parameters.get("rope_theta") is None:  # Olmo-Hybrid may leave positions to its recurrent layers
        return None
    kind = parameters.get("rope_type", "default")
    if kind == "default":
        rotated = int(head_dim * parameters.get("partial_rotary_factor", 1))
        exponents = torch.arange(0, rotated, 2, dtype=torch.float32) / rotated
        return Rope(1.0 / parameters["rope_theta"] ** exponents, 1.0)
    return Rope(*ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type if per_layer else None))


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
