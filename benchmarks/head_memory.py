"""GPU memory of a forward and backward pass over a 16k-token prompt, with a 150k vocabulary."""

import json

import numpy as np
import torch
from transformers import Qwen3Config

from grpo_core.common.rollouts import Sample
from grpo_core.learner.backends.olmo_core.policy import OlmoPolicy
from grpo_core.learner.packing import collate

PROMPT, RESPONSE, SAMPLES = 16_384, 1024, 8


def peak_gib(vocabulary: int) -> float:
    """Less the weights and their gradients. The model is narrow, so that its own activations hide nothing."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 1, "num_key_value_heads": 1}
    policy = OlmoPolicy(Qwen3Config(vocab_size=vocabulary, num_hidden_layers=1, **sizes), torch.bfloat16)
    device = torch.device("cuda")
    policy.init_weights(device=device)
    for parameter in policy.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    tokens = np.random.default_rng(0).integers(1000, size=PROMPT + RESPONSE, dtype=np.int32)
    sample = Sample(
        0, tokens[:PROMPT], tokens[PROMPT:], np.zeros(RESPONSE, np.float32), np.ones(RESPONSE, bool), 1
    )
    row = collate([[sample] * SAMPLES], PROMPT + SAMPLES * RESPONSE).to(device)
    for _ in range(2):  # the first pass compiles
        policy.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        policy(row, temperature=1.0)[0].sum().backward()
    return (torch.cuda.max_memory_allocated() - 2 * sum(p.nbytes for p in policy.parameters())) / 2**30


if __name__ == "__main__":
    whole_logits = (PROMPT + RESPONSE) * SAMPLES * 151_936 * 2 / 2**30
    print(json.dumps({"peak_gib": peak_gib(151_936), "whole_bfloat16_logits_gib": whole_logits}))
