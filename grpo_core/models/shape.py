"""The sizes of a model that decide its memory and how it can be split. They need no weights, and no torch."""

from dataclasses import dataclass, field
from typing import Any, Self

from grpo_core.config.algorithm import OptimizerConfig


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
