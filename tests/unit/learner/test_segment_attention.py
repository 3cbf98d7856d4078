"""Our own attention kernels against a dense mask in float32. Without a GPU, Triton interprets them."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from grpo_core.common.rollouts import Sample
from grpo_core.learner.attention import attend, attention_mask
from grpo_core.learner.packing import collate, row_length


def some_row(seed, longest):
    """A group, an episode whose segments share more or less than a prompt, a lone sample, and padding."""
    random = np.random.default_rng(seed)

    def tokens(least=1):
        return random.integers(1000, size=random.integers(least, longest), dtype=np.int32)

    def sample(prompt_P, response_T):
        return Sample(0, prompt_P, response_T, response_T.astype(np.float32), response_T >= 0, 0.0)

    prompt_P, trunk_T = tokens(longest // 2), tokens(longest // 2)
    group = [sample(prompt_P, response_T) for response_T in (tokens(), tokens()[:1], tokens())]
    prompts = (np.append(prompt_P, trunk_T[:-9]), prompt_P[:-5], np.append(prompt_P, trunk_T[:3]))
    episode = [sample(prompt_P, trunk_T), *(sample(np.append(p, tokens()[:4]), tokens()) for p in prompts)]
    row = [group, episode, [sample(tokens(), tokens())]]
    return collate(row, row_length(row) + -row_length(row) % 128)


def check(function, row, heads, key_heads, width, dtype):
    device, length = row.tokens_S.device, len(row.tokens_S)
    q, grad, k, v = (
        torch.randn(1, length, n, width, device=device).to(dtype).transpose(1, 2)
        for n in (heads, heads, key_heads, key_heads)
    )
    results = []
    for how, kernel, each in ((function, "segments", dtype), (attend, "sdpa", torch.float32)):
        inputs = [x.to(each).detach().requires_grad_() for x in (2 * q, k, v)]
        out = how(*inputs, attention_mask(row, None, kernel), 0.1)
        results.append([out, *torch.autograd.grad(out, inputs, grad.to(each))])
    for ours, expected in zip(*results, strict=True):
        assert (ours - expected).norm() < torch.finfo(dtype).eps * expected.norm()


@pytest.mark.slow
def test_interpreted_kernels_give_the_dense_masks_output_and_gradients():
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, __file__], env=environment, check=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "key_heads", "width"), [(12, 2, 128), (9, 3, 64)])
def test_compiled_kernels_give_the_dense_masks_output_and_gradients(heads, key_heads, width):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("only a Hopper GPU uses them")
    for seed in range(4):
        check(attend, some_row(seed, 700).to(torch.device("cuda")), heads, key_heads, width, torch.bfloat16)


if __name__ == "__main__":
    torch.manual_seed(0)
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    check(compiled, some_row(0, 40), 4, 2, 64, torch.float16)
    check(attend, some_row(1, 150), 1, 1, 128, torch.float16)
