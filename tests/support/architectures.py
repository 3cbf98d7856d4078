"""A tiny random model of any architecture in transformers."""

import copy

import torch
from transformers import AutoConfig

from grpo_core.learner.backends.transformers.miniature import miniature
from grpo_core.models.architecture import model_class
from support import tiny

_TOWER = {"depth": 1, "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
_TOWER |= {"num_heads": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
_SHARED_KEYS = {"layer_types": 2 * ["sliding_attention", "full_attention"]}
_SHARED_KEYS |= {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
# Where the defaults leave out what the published models have, or describe no model at all.
_PUBLISHED = {
    "bamba": {"attn_layer_indices": [1]},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6},
    "gemma2": {"head_dim": 32},
    "gemma3_text": {"head_dim": 32, "final_logit_softcapping": 2.0},
    "gemma3n_text": _SHARED_KEYS,
    "gemma4": {"text_config": _SHARED_KEYS},
    "gemma4_text": _SHARED_KEYS,
    "gemma4_unified": {"text_config": _SHARED_KEYS},
    "gemma4_unified_text": _SHARED_KEYS,
    "granite": {"logits_scaling": 0.5, "embedding_multiplier": 12.0, "attention_multiplier": 0.1},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "jamba": {"attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2, "num_dense_layers": 1},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "phi3": {"sliding_window": 2047},
    "xglm": {"d_model": 64},  # or its scaled and tied embedding leaves float32 no gradient to compare
}


def config(model_type):
    hf = AutoConfig.for_model(model_type, **copy.deepcopy(_PUBLISHED.get(model_type, {})))
    text = hf.get_text_config()
    if not text.is_encoder_decoder and hasattr(text, "is_decoder"):
        text.is_decoder = True
    if text.num_hidden_layers > 4:
        _keep_one_layer_of_each_kind(text)
    hf = miniature(hf)
    for tower in (getattr(hf, name) for name in hf.sub_configs):
        if tower is not None and hf.get_text_config() not in (hf, tower):
            tower.update({name: size for name, size in _TOWER.items() if name in vars(tower)})
    hf.get_text_config().update({"bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS})
    return hf


def _keep_one_layer_of_each_kind(text):
    layers = text.num_hidden_layers
    lists = {name: one for name, one in vars(text).items() if isinstance(one, list) and len(one) == layers}
    kinds = [repr([one[layer] for one in lists.values()]) for layer in range(layers)]
    kept = sorted({0, 1, *(kinds.index(kind) for kind in kinds)})[:4]
    text.update({name: [one[layer] for layer in kept] for name, one in lists.items()})
    text.num_hidden_layers = len(kept)
    if hasattr(text, "decoder_layers"):
        text.decoder_layers = len(kept)
    if getattr(text, "first_k_dense_replace", 0):
        text.first_k_dense_replace = 1


def model(hf, head_scale=3.0, seed=0):
    """No weight, and no router's bias, is left near its default."""
    with torch.device("meta"):
        assert model_class(hf)._from_config(hf).num_parameters() < 100e6
    built, random = model_class(hf)._from_config(hf, dtype=torch.float32), torch.Generator().manual_seed(seed)
    biases = [buffer for name, buffer in built.named_buffers() if "bias" in name and buffer.ndim == 1]
    for tensor in built.parameters():
        noise = torch.randn(tensor.shape, generator=random)
        tensor.data.copy_(0.6 + 0.2 * noise if tensor.ndim < 2 else noise / tensor.shape[-1] ** 0.5)
    for bias in biases:  # an entry that is not 0 is a constant, which `from_pretrained` sets again
        bias.copy_(torch.where(bias == 0, 0.6 + 0.2 * torch.randn(bias.shape, generator=random), bias))
    built.get_output_embeddings().weight.data.mul_(head_scale)
    return built.eval()


def save(model_type, folder, **options):
    return tiny.save(model(config(model_type), **options), folder)


def load(folder):
    """As a user would, with transformers' plainest kernels."""
    plainest = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    loaded = model_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, **plainest)
    loaded.config.get_text_config().use_cache = False
    return loaded
