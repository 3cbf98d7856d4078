"""The sizes of a model that decide its memory and how it can be split.

They need no weights, and for OLMo-core's families no torch.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, Self, get_args

import numpy as np

from grpo_core.config.algorithm import LoraTarget, OptimizerConfig
from grpo_core.config.run_config import ModelConfig
from grpo_core.models.at_hand import model_at_hand
from grpo_core.models.families import FAMILIES, olmo_core_lacks
from grpo_core.models.quantising import has_whole_groups
from grpo_core.models.tensor_names import FUSED

_FIELDS = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
_FIELDS += ["num_key_value_heads", "head_dim", "vocab_size", "tie_word_embeddings"]
# Those of the large recipes, by the start of their ids, so that a cluster can be sized before any download.
_PUBLISHED = {
    ("Qwen/Qwen3-1.7B",): (2048, 6144, 28, 16, 8, 128, 151_936, True),
    ("Qwen/Qwen3-4B",): (2560, 9728, 36, 32, 8, 128, 151_936, True),
    ("Qwen/Qwen3-8B",): (4096, 12_288, 36, 32, 8, 128, 151_936, False),
    ("Qwen/Qwen3-14B",): (5120, 17_408, 40, 40, 8, 128, 151_936, False),
    ("Qwen/Qwen3-32B",): (5120, 25_600, 64, 64, 8, 128, 151_936, False),
    ("allenai/Olmo-3-1025-7B", "allenai/Olmo-3-7B"): (4096, 11_008, 32, 32, 32, 128, 100_278, False),
    ("allenai/Olmo-3-1125-32B", "allenai/Olmo-3-32B"): (5120, 27_648, 64, 40, 8, 128, 100_278, False),
    ("Qwen/Qwen3-30B-A3B",): (2048, 6144, 48, 32, 4, 128, 151_936, False),
}
# What may follow such a start. Any other ending, such as -AWQ, may mean weights in another format.
_STAGES = r"(-(Base|Instruct|Think(ing)?|SFT|DPO|RL-?Zero-\w+|\d{4}))*"
_PUBLISHED_MIXTURES = {
    "Qwen/Qwen3-30B-A3B": {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 768},
}


def is_lora_target(name: str, targets: Collection[str]) -> bool:
    """With every target named, so is a matrix of any other name. A fused one needs all its parts named."""
    return set(get_args(LoraTarget)) <= set(targets) or FUSED.get(name, {name}) <= set(targets)


def covered_targets(names: Collection[str], targets: Collection[str]) -> set[str]:
    """Those of the targets that a model with matrices of these names has."""
    if names and set(get_args(LoraTarget)) <= set(targets):
        return set(targets)
    return {part for name in names if is_lora_target(name, targets) for part in FUSED.get(name, {name})}


def key_head_copies(heads: int, key_heads: int) -> int:
    """FlexAttention's backward pass shares its work out by key head, so a few leave half the GPU idle."""
    return heads // key_heads if key_heads < 8 else 1


@dataclass(frozen=True)
class Routing:
    """What an engine reports of each token of a mixture: the `chosen` of the `experts`, in every layer."""

    layers: int
    chosen: int
    experts: int

    @property
    def dtype(self) -> np.dtype:
        """It also holds -1, for a token that no engine sampled."""
        return np.min_scalar_type(-self.experts)

    @property
    def bytes_per_token(self) -> int:
        return self.layers * self.chosen * self.dtype.itemsize


@dataclass(frozen=True)
class ModelShape:
    vocabulary: int
    parameters: int
    embedding_parameters: int
    """Of the embedding and the head."""
    activations_per_token: int
    """Values that the blocks keep for the backward pass."""
    cache_per_token: int
    """Values in the KV cache."""
    adapter_widths: dict[str, int] = field(default_factory=dict)
    """For each kind of matrix, the parameters of its LoRA adapters at rank 1."""
    layers: int = 16
    width: int = 2048
    state_per_sample: int = 0
    """Bytes that vLLM's cache holds for a sample of any length, if the model has recurrent layers."""
    splits: dict[str, int] = field(default_factory=dict)
    """What parallel ranks divide between them, by its name in config.json."""
    in_olmo_core: bool = True
    block_parameters: int = 0
    """Of the largest block, where that may be larger than the embedding."""
    is_mixture: bool = False
    routing: Routing | None = None
    """None unless the model is a mixture whose routing can be replayed."""
    takes_four_bits: bool = True

    @property
    def is_recurrent(self) -> bool:
        return self.state_per_sample > 0

    def adapter_parameters(self, options: OptimizerConfig) -> int:
        targets = options.lora_target_modules
        return options.lora_r * sum(
            n for name, n in self.adapter_widths.items() if is_lora_target(name, targets)
        )

    @classmethod
    def of(cls, hf: Any) -> Self:
        """Exact for OLMo-core's attention-only families, and near enough for its others."""
        width, layers, heads = hf.hidden_size, hf.num_hidden_layers, hf.num_attention_heads
        head = getattr(hf, "head_dim", None) or width // heads
        queries, keys = head * heads, head * getattr(hf, "num_key_value_heads", heads)
        mlp = getattr(hf, "intermediate_size", 4 * width)
        block = width * (2 * queries + 2 * keys + 3 * mlp)
        embeddings = width * hf.vocab_size * (1 if getattr(hf, "tie_word_embeddings", False) else 2)
        copies = key_head_copies(heads, keys // head)
        activations = 4 * width + 3 * queries + (1 + 2 * copies) * keys + 3 * mlp
        sides = {"q": queries, "k": keys, "v": keys, "o": queries, "gate": mlp, "up": mlp, "down": mlp}
        adapters = {f"{name}_proj": layers * (width + side) for name, side in sides.items()}
        parameters, state = layers * block + embeddings, 0
        if recurrent := (getattr(hf, "layer_types", None) or []).count("linear_attention"):
            delta_keys = hf.linear_num_key_heads * hf.linear_key_head_dim
            delta_values = hf.linear_num_value_heads * hf.linear_value_head_dim
            parameters += recurrent * width * (2 * delta_keys + 3 * delta_values - 2 * queries - 2 * keys)
            # Every layer takes whole pages, which fit a state in float32, rounded up to 16 tokens' cache.
            convolved = hf.linear_conv_kernel_dim * (2 * delta_keys + delta_values)
            state = 4 * layers * (hf.linear_key_head_dim * delta_values + convolved + 16 * keys)
        return cls(
            hf.vocab_size,
            parameters,
            embeddings,
            layers * activations,
            (layers - recurrent) * 2 * keys,
            adapters,
            layers,
            width,
            state,
            {"num_attention_heads": heads, "num_key_value_heads": keys // head, "intermediate_size": mlp},
            takes_four_bits=not recurrent and has_whole_groups(hf, (width, queries, mlp)),
        )


def shape_of(hf: Any) -> ModelShape:
    """Of the text model of any config."""
    from grpo_core.models.architecture import model_class
    from grpo_core.models.measuring import measured_shape

    if hf.model_type in FAMILIES or model_class(hf) is None:  # a model with code of its own can be evaluated
        return replace(ModelShape.of(hf.get_text_config()), in_olmo_core=not olmo_core_lacks(hf))
    return measured_shape(hf)


def shape_at_hand(model: ModelConfig) -> ModelShape | None:
    """Without the network: from the model's config, or the table above. An adapter has that of its base."""
    found = model_at_hand(model)
    with suppress(Exception):  # a model's class may reject its config in any way
        return _shape_from(found.config)
    for starts, sizes in _PUBLISHED.items():
        if re.fullmatch(f"({'|'.join(starts)}){_STAGES}", found.name):
            return _shape_from(
                dict(zip(_FIELDS, sizes, strict=True)) | _PUBLISHED_MIXTURES.get(starts[0], {})
            )
    return None


def _shape_from(config: dict[str, Any]) -> ModelShape | None:
    if config.get("model_type", "llama") in FAMILIES:
        return ModelShape.of(SimpleNamespace(**config | config.get("text_config", {})))
    from transformers import AutoConfig

    from grpo_core.models.architecture import model_class

    hf = AutoConfig.for_model(**config)
    return shape_of(hf) if model_class(hf) else None
