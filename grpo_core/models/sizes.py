"""A model's shape without the network, for `grpo plan`."""

import json
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

from grpo_core.config.run_config import ModelConfig
from grpo_core.models.shape import ModelShape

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


def shape_at_hand(model: ModelConfig) -> ModelShape | None:
    """From the model's folder, the Hub's cache, or the table above."""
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
