"""The names of a model's tensors, where its files and transformers' modules disagree."""

import re
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor, nn

TEXT_PREFIX = "model.language_model."  # in a model that also takes images
UNTRAINED_PREFIXES = ("model.visual.", "mtp.")
CONVOLUTION = re.compile(r"(.+)\.([qkv])_conv1d\.weight")  # Olmo-Hybrid's
FUSED = {"qkv_proj": {"q_proj", "k_proj", "v_proj"}, "gate_up_proj": {"gate_proj", "up_proj"}}
_SPELLINGS = {
    TEXT_PREFIX: "model.",
    ".attention_layer_norm.": ".input_layernorm.",
    ".feedforward_layer_norm.": ".post_attention_layernorm.",
}


def plain_name(name: str) -> str:
    """The same for every way in which files spell it."""
    for spelling, plain in _SPELLINGS.items():
        name = name.replace(spelling, plain)
    return name


def tensor_in(model: "nn.Module", name: str) -> "Tensor":
    """The part of a transformers model that the stored tensor fills. Raises AttributeError if none."""
    with suppress(AttributeError):
        return model.get_parameter(name)
    name = plain_name(name)
    parts = CONVOLUTION.fullmatch(name)
    if not parts or not hasattr(layer := model.get_submodule(parts[1]), "conv1d"):
        return model.get_parameter(name)
    whole, keys = layer.get_parameter("conv1d.weight"), len(layer.get_parameter("k_proj.weight"))
    return convolution_part(whole, parts[2], keys)


def convolution_part(whole: "Tensor", letter: str, keys: int) -> "Tensor":
    return whole.tensor_split([keys, 2 * keys])["qkv".index(letter)]
