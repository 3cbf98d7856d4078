"""The architectures that can be trained, and how each differs from Llama."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from grpo_core.common.errors import InputError


@dataclass(frozen=True)
class Family:
    title: str
    architecture: str
    norm_after: bool = False
    """The norms act on the outputs of attention and the MLP, not on their inputs."""
    qk_norm: Literal["per_head", "whole"] | None = None
    qkv_bias: bool = False
    delta_net: Literal["olmo", "qwen"] | None = None
    """The kind of its recurrent layers, whose norms always come first."""
    gated: bool = False
    """Attention has a gate, and norms store their scale less 1."""


_QWEN3_5: dict[str, Any] = {"qk_norm": "per_head", "delta_net": "qwen", "gated": True}
# By `model_type` in config.json.
FAMILIES = {
    "llama": Family("Llama", "LlamaForCausalLM"),
    "olmo2": Family("OLMo 2", "Olmo2ForCausalLM", norm_after=True, qk_norm="whole"),
    "olmo3": Family("Olmo 3", "Olmo3ForCausalLM", norm_after=True, qk_norm="whole"),
    "qwen2": Family("Qwen2.5", "Qwen2ForCausalLM", qkv_bias=True),
    "qwen3": Family("Qwen3", "Qwen3ForCausalLM", qk_norm="per_head"),
    "olmo_hybrid": Family(
        "Olmo-Hybrid", "OlmoHybridForCausalLM", norm_after=True, qk_norm="whole", delta_net="olmo"
    ),
    "qwen3_5": Family("Qwen3.5", "Qwen3_5ForConditionalGeneration", **_QWEN3_5),
    "qwen3_5_text": Family("Qwen3.5's text part", "Qwen3_5ForCausalLM", **_QWEN3_5),
}


def check_supported(name: str, config_json: Mapping[str, Any]) -> None:
    """Refuse a model from its config.json alone, before its weights are fetched or its code is run."""
    model_type = config_json.get("model_type")
    family = FAMILIES.get(str(model_type))
    architectures = config_json.get("architectures") or []
    if family is None or (architectures and family.architecture not in architectures):
        supported = ", ".join(f"{known.title} ({known.architecture})" for known in FAMILIES.values())
        found = architectures[0] if architectures else f"of type {model_type!r}"
        raise InputError(f"The model {name} is {found}, which is not supported. Supported: {supported}.")
    if config_json.get("quantization_config"):
        raise InputError(f"The model {name} is quantised. Train its full-precision version.")
    if (activation := config_json.get("hidden_act", "silu")) != "silu":
        raise InputError(f"The model {name} has the activation {activation!r}; only 'silu' is supported.")
