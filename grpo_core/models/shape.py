"""The sizes of a model that decide its memory and how it can be split. They need no weights, and no torch."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

from grpo_core.config.algorithm import OptimizerConfig
from grpo_core.config.run_config import ModelConfig

_FIELDS = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
_FIELDS += ["num_key_value_heads", "head_dim", "vocab_size", "tie_word_embeddings"]
# Those of the large recipes, by the start of their ids, so that a cluster can be sized before any download.
_PUBLISHED = {
    ("Qwen/Qwen3-1.7B",): (2048, 6144, 28, 16, 8, 128, 151_936, True),
    ("Qwen/Qwen3-4B",): (2560, 9728, 36, 32, 8, 128, 151_936, True),
    ("Qwen/Qwen3-8B",): (4096, 12_288, 36, 32, 8, 128, 151_936, False),
    ("allenai/Olmo-3-1025-7B", "allenai/Olmo-3-7B"): (4096, 11_008, 32, 32, 32, 128, 100_278, False),
    ("allenai/Olmo-3-1125-32B", "allenai/Olmo-3-32B"): (5120, 27_648, 64, 40, 8, 128, 100_278, False),
}


def key_head_copies(heads: int, key_heads: int) -> int:
    """FlexAttention's backward pass shares its work out by key head, so a few leave half the GPU idle."""
    return heads // key_heads if key_heads < 8 else 1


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
    least_share_kept: float = 0.2
    """Of the activations, when all are recomputed: the blocks' inputs, and one block's with gradients."""
    state_per_sample: int = 0
    """Bytes that vLLM's cache holds for a sample of any length, if the model has recurrent layers."""
    splits: dict[str, int] = field(default_factory=dict)
    """What parallel ranks divide between them, by its name in config.json."""

    @property
    def is_recurrent(self) -> bool:
        return self.state_per_sample > 0

    def adapter_parameters(self, options: OptimizerConfig) -> int:
        return options.lora_r * sum(
            self.adapter_widths.get(name, 0) for name in set(options.lora_target_modules)
        )

    @classmethod
    def of(cls, hf: Any) -> Self:
        """Exact for the attention-only families that can be trained, and near enough for other models."""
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
        least = min(width / activations + 2 / layers, 1.0)
        return cls(
            hf.vocab_size,
            parameters,
            embeddings,
            layers * activations,
            (layers - recurrent) * 2 * keys,
            adapters,
            least,
            state,
            {"num_attention_heads": heads, "num_key_value_heads": keys // head, "intermediate_size": mlp},
        )


def shape_at_hand(model: ModelConfig) -> ModelShape | None:
    """Without the network: from the model's folder, the Hub's cache, or the table above."""
    from huggingface_hub import try_to_load_from_cache

    name = model.model_name_or_path
    with suppress(OSError, ValueError, TypeError, AttributeError):
        path = Path(name, "config.json").expanduser()
        if not path.exists():
            path = Path(str(try_to_load_from_cache(name, path.name, revision=model.model_revision)))
        config = json.loads(path.read_text())
        return ModelShape.of(SimpleNamespace(**config | config.get("text_config", {})))
    for starts, sizes in _PUBLISHED.items():
        if name.startswith(starts):
            return ModelShape.of(SimpleNamespace(**dict(zip(_FIELDS, sizes, strict=True))))
    return None
