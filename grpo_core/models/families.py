"""The architectures that OLMo-core trains, how each differs from Llama, and what no back end takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from grpo_core.common.errors import InputError
from grpo_core.models.four_bit import check_quantization

# Other kinds change their frequencies with the length of the batch, so packing would alter the result.
ROPE_KINDS = ("default", "linear", "llama3", "yarn")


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


def rope_settings(text_config: Any) -> list[dict[str, Any]]:
    """One set for all layers, or one for each kind of layer."""
    rope = getattr(text_config, "rope_parameters", None) or {}
    return [settings for settings in rope.values() if isinstance(settings, dict)] or [rope]


def olmo_core_lacks(hf: Any) -> str | None:
    """What keeps OLMo-core from building the model of this config."""
    if hf.model_type not in FAMILIES:
        return f"the architecture {hf.model_type}"
    text = hf.get_text_config()
    if (activation := getattr(text, "hidden_act", "silu")) != "silu":
        return f"the activation {activation}"
    kinds = {settings.get("rope_type", "default") for settings in rope_settings(text)} - set(ROPE_KINDS)
    return f"the RoPE scaling {min(kinds)}" if kinds else None


def check_supported(name: str, config_json: Mapping[str, Any]) -> None:
    """Refuse a model from its config.json alone, before its weights are fetched or its code is run."""
    model_type, architectures = str(config_json.get("model_type")), config_json.get("architectures") or []
    classes = (
        {FAMILIES[model_type].architecture} if model_type in FAMILIES else _generating_classes(model_type)
    )
    if not classes or (architectures and classes.isdisjoint(architectures)):
        found = architectures[0] if architectures else f"of type {model_type!r}"
        raise InputError(
            f"The model {name} is {found}, which is not one of the installed transformers' causal language "
            "models. Code from a model's repository is never trained."
        )
    # transformers obeys it at either level, and takes null for false.
    if not all(level.get("is_causal", True) for level in (config_json, config_json.get("text_config") or {})):
        raise InputError(
            f"The config.json of {name} turns is_causal off, so each token sees the ones after it. "
            "Only causal models can be trained."
        )
    check_quantization(name, config_json.get("quantization_config") or {})


def _generating_classes(model_type: str) -> set[str]:
    from transformers.models.auto import modeling_auto as auto

    tables = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return {table[model_type] for table in tables if model_type in table}
