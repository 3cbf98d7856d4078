"""The least time that a step of each workload could take on an H100, from its FLOPs and the bytes it moves.

    python benchmarks/floor.py

It takes the card's rated speeds, a full batch at every decode step, and a group's prompt computed and read
only once. No real kernel reaches those.
"""

import json
from types import SimpleNamespace

import numpy as np
from workloads import WORKLOADS, Workload

from grpo_core.models.shape import ModelShape
from grpo_core.planning.memory import MAX_SAMPLES

FLOPS, BYTES_PER_SECOND = 989e12, 3.35e12  # dense bfloat16, and HBM3
ADAM_BYTES = 28  # reads weight, gradient and two moments, and writes three of them, in float32


def floor(workload: Workload) -> dict[str, float]:
    hf = SimpleNamespace(vocab_size=workload.vocabulary, **workload.shape)
    shape, samples, prompt = ModelShape.of(hf), workload.prompts * workload.samples, workload.prompt_tokens
    blocks, head = shape.parameters - shape.embedding_parameters, hf.hidden_size * workload.vocabulary
    positions_L = np.arange(workload.max_response_tokens)
    reaching_L = (
        samples * (1 - workload.stop_tokens / workload.vocabulary) ** positions_L
    )  # samples that get so far
    tokens, own_pairs = reaching_L.sum(), (reaching_L * positions_L).sum()

    per_pair = 4 * hf.hidden_size * hf.num_hidden_layers  # FLOPs, for a query and a key
    prefill = workload.prompts * (2 * blocks * prompt + per_pair * prompt**2 / 2)
    decode = 2 * (blocks + head) * tokens + per_pair * (own_pairs + tokens * prompt)
    cache_read = 2 * shape.cache_per_token * (own_pairs + tokens * prompt / workload.samples)
    weights_read = 2 * (blocks + head) * tokens / MAX_SAMPLES
    seconds = {
        "generate": prefill / FLOPS + max(decode / FLOPS, (cache_read + weights_read) / BYTES_PER_SECOND),
        "train": 3 * (prefill + decode) / FLOPS + ADAM_BYTES * shape.parameters / BYTES_PER_SECOND,
    }
    return seconds | {"tokens": tokens, "tokens_per_second": tokens / sum(seconds.values())}


if __name__ == "__main__":
    for name in ("long-prompt", "reasoning", "reasoning-gqa"):
        print(json.dumps({"workload": name} | {k: round(v, 2) for k, v in floor(WORKLOADS[name]).items()}))
