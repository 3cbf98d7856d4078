"""Rotary position embeddings at any positions, with the frequencies that transformers would use."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from grpo_core.common.errors import InputError

# Other kinds change their frequencies with the length of the batch, so packing would alter the result.
_SCALINGS = ("linear", "llama3", "yarn")


@dataclass(frozen=True)
class Rope:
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
    if kind not in _SCALINGS:
        raise InputError(f"The model's RoPE scaling {kind!r} is not supported, only {', '.join(_SCALINGS)}.")
    return Rope(*ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type if per_layer else None))
