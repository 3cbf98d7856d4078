"""Tiny real models with peaked logits, and plain transformers code to compare against."""

import string
from dataclasses import replace

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from grpo_core.common.rollouts import Sample

BOS, EOS = 0, 1
VOCABULARY = ["<s>", "</s>", "<unk>", *string.digits, *string.ascii_lowercase, *" \n+?:"]
TEMPLATE = "{{ bos_token }}{% for message in messages %}{{ message.content }}\n{% endfor %}:"

SLIDING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
PLAIN = {"rope_type": "default", "rope_theta": 1e4}
MROPE = {**PLAIN, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10], "mrope_interleaved": True}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
HYBRID |= {"linear_num_value_heads": 4, "linear_key_head_dim": 64, "linear_value_head_dim": 128}
# vLLM's kernels for it want keys and values of one width, as the published models have.
QWEN3_5 = {"head_dim": 256, "linear_value_head_dim": 64, "rope_parameters": MROPE}

VARIANTS = {
    "llama": ("llama", {}),
    "llama-tied": ("llama", {"tie_word_embeddings": True}),
    "llama3-biased": ("llama", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}),
    "olmo2": ("olmo2", {}),
    "olmo3-sliding": (
        "olmo3",
        {**SLIDING, "rope_parameters": {"sliding_attention": PLAIN, "full_attention": YARN}},
    ),
    "qwen2-tied": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2-sliding": ("qwen2", {**SLIDING, "use_sliding_window": True}),
    "qwen3": ("qwen3", {"head_dim": 64}),
}
HYBRIDS = {
    "olmo-hybrid": ("olmo_hybrid", {**HYBRID, "rope_parameters": PLAIN}),
    "olmo-hybrid-nope": ("olmo_hybrid", {**HYBRID, "rope_parameters": {**PLAIN, "rope_theta": None}}),
    "qwen3.5": (
        "qwen3_5_text",
        {**HYBRID, **QWEN3_5, "tie_word_embeddings": True},
    ),
}


def tokenizer():
    """One token per character. The pad token is EOS, as in many real models."""
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(VOCABULARY)}, [], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=TEMPLATE, add_bos_token=True, **special
    )


def model(variant, seed=0, head_scale=3.0, spare_words=0, **changes):
    """On a flat random model every bug gives the same logprobs, so no weight is left near its default."""
    model_type, options = (VARIANTS | HYBRIDS)[variant]
    sizes = {"hidden_size": 128, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model(
        model_type,
        vocab_size=len(VOCABULARY) + spare_words,
        num_hidden_layers=2,
        max_position_embeddings=512,
        bos_token_id=BOS,
        eos_token_id=EOS,
        pad_token_id=EOS,
        **{**sizes, "tie_word_embeddings": False, **options, **changes},
    )
    built = AutoModelForCausalLM.from_config(config)
    random = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in built.named_parameters():
            noise = torch.randn(parameter.shape, generator=random)
            parameter.copy_(1 + 0.2 * noise if "norm" in name else noise / 128**0.5)
        built.lm_head.weight.mul_(head_scale)
    return built.eval()


def with_vision(text):
    """Qwen3.5 as it is published: the text model inside one that also takes images."""
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 128}
    vision |= {"patch_size": 2, "num_position_embeddings": 4}
    config = AutoConfig.for_model(
        "qwen3_5", text_config=text.config.to_dict(), vision_config=vision, tie_word_embeddings=True
    )
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    return whole


def save(built, folder):
    built.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def all_logprobs(built, prompt, response, temperature=1.0):
    """One unpacked sample through transformers: of every word, at each of the response's positions."""
    tokens = torch.tensor(np.concatenate([prompt, response]), dtype=torch.int64, device=built.device)
    return (built(tokens[None]).logits[0, len(prompt) - 1 : -1].float() / temperature).log_softmax(-1)


def logprobs(built, prompt, response, temperature=1.0):
    targets = torch.tensor(response, dtype=torch.int64, device=built.device)
    return all_logprobs(built, prompt, response, temperature).gather(1, targets[:, None])[:, 0]


def samples(*groups, seed=0):
    """Each group is (prompt length, response lengths)."""
    random = np.random.default_rng(seed)

    def tokens(length):
        return random.integers(len(VOCABULARY), size=length, dtype=np.int32)

    made = []
    for group_id, (prompt_length, lengths) in enumerate(groups):
        prompt = tokens(prompt_length)
        for n in lengths:
            engine_logprobs = random.uniform(-7, -3, n).astype(np.float32)
            made.append(
                Sample(group_id, prompt, tokens(n), engine_logprobs, np.ones(n, bool), random.normal())
            )
    return made


def conversations():
    """For SFT: with turns that are not in the loss, and teachers that kept 5, 3 or no tokens."""
    random, made = np.random.default_rng(0), []
    for sample, top_k in zip(samples((6, [40]), (9, [30]), (3, [1]), (20, [25])), (5, 0, 3, 5), strict=True):
        mask = np.arange(len(sample.response_T)) % 10 < 7
        tokens = random.random((mask.sum(), len(VOCABULARY))).argsort()[:, :top_k].astype(np.int32)
        teacher = tokens, random.uniform(-6, -1, tokens.shape).astype(np.float32)
        made.append(replace(sample, loss_mask_T=mask, teacher=teacher if top_k else None))
    return made
