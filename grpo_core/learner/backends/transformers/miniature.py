"""A narrow copy of a model's config, with every layer, in which a short row shows what a long one would."""

import copy
import re
from typing import Any

from transformers import PreTrainedConfig

from grpo_core.models.architecture import CHOSEN_EXPERTS

VOCABULARY, HEADS, WINDOW = 64, 2, 5

# By what configs call them. A size that is not here stays, and only makes the copy larger.
_SIZES = {
    r"vocab_size.*": VOCABULARY,
    r".*(intermediate_size.*|ffn_dim|ffn_hidden_size|_lora_rank)|n_inner|d_ff|dff|block_ff_dim": 32,
    r"(num|n|moe_num)_(local_|routed_)?experts": 4,
    "|".join([*CHOSEN_EXPERTS, "n_group"]): 2,
    r"n_groups|topk_group|mamba_n_groups|num_key_value_heads|num_kv_heads|num_global_key_value_heads": 1,
    r"linear_num_(key_|value_)?heads|decoder_attention_heads": HEADS,
    r".*window.*(?<!_layers)(?<!_pattern)|attention_chunk_size|floor_scale|index_topk": WINDOW,
    r"(mamba_)?chunk_size|mamba_d_state|(ssm_)?state_size": 8,
    r".*soft_?cap.*": 2,  # low enough to bend the scores of random weights
}
_WITH_THE_WIDTH = ("mamba_n_heads", "mamba_num_heads", "num_heads", "lru_width")


def miniature(hf: PreTrainedConfig) -> PreTrainedConfig:
    """Each head keeps its width, which the settings for RoPE depend on. Other towers stay as they are."""
    small = copy.deepcopy(hf)
    text = small.get_text_config()
    width, heads = text.hidden_size, _value(text, "num_attention_heads")
    has_own_keys = _value(text, "num_key_value_heads") == heads
    narrow = HEADS * (width // heads) if isinstance(heads, int) else 128
    narrow += -narrow % 8
    for name, value in list(vars(text).items()):
        if name in _WITH_THE_WIDTH and isinstance(value, int):
            setattr(text, name, max(value * narrow // width, 1))
        elif re.fullmatch(r"(pad|bos|eos|unk|mask)_(token_id|index)", name):
            setattr(text, name, _at_most(value, VOCABULARY - 1))
        elif limit := next((size for names, size in _SIZES.items() if re.fullmatch(names, name)), None):
            setattr(text, name, _at_most(value, limit))
    text.hidden_size = narrow
    if _value(text, "mamba_d_ssm"):
        text.mamba_d_ssm = text.mamba_n_heads * text.mamba_d_head
    if isinstance(heads, int):
        text.num_attention_heads = HEADS
        if has_own_keys:
            text.num_key_value_heads = HEADS
    rope = getattr(text, "rope_parameters", None) or {}
    if "llama_4_scaling_beta" in rope:  # queries grow with each such stretch of positions
        rope["original_max_position_embeddings"] = WINDOW
    return small


def _value(text: PreTrainedConfig, name: str) -> Any:
    return vars(text).get(text.attribute_map.get(name, name))


def _at_most(value: Any, limit: int) -> Any:
    if isinstance(value, list | tuple):
        return [_at_most(item, limit) for item in value]
    return type(value)(min(value, limit)) if type(value) in (int, float) else value
