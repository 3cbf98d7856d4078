"""Grouped decoding against attention written out in float32. Without a GPU, Triton interprets the kernels."""

import itertools
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

pytestmark = pytest.mark.slow

BLOCK, COLUMNS = 16, 32


def batch(seed, sizes, rows):
    """Groups of these sizes, some behind one system prompt and some with no whole block, then padding."""
    random, fresh = np.random.default_rng(seed), itertools.count(1)
    system = list(itertools.islice(fresh, 2))
    table, lengths = np.zeros((rows, COLUMNS), np.int32), np.zeros(rows, np.int32)
    row = itertools.count()
    for samples in random.permutation(sizes):
        prompt = system * random.integers(2) + list(itertools.islice(fresh, random.choice([0, 1, 7, 20])))
        for index in itertools.islice(row, samples):
            own = random.integers(1, 150)
            blocks = prompt + list(itertools.islice(fresh, -(-own // BLOCK)))
            table[index, : len(blocks)], lengths[index] = blocks, len(prompt) * BLOCK + own
    return torch.from_numpy(table), torch.from_numpy(lengths)


def check(output, query, cache, table, lengths, cap=0):
    _, heads, width = query.shape
    for row, length in enumerate(lengths.tolist()):
        keys_SHK, values_SHK = (
            half.flatten(0, 1)[:length].repeat_interleave(heads // cache.shape[1], 1).float()
            for half in cache[table[row]].transpose(1, 2).split(width, -1)
        )
        scores_SH = (keys_SHK * query[row].float()).sum(-1) / width**0.5
        weights_SH = (cap * torch.tanh(scores_SH / cap) if cap else scores_SH).softmax(0)
        expected = (weights_SH[..., None] * values_SHK).sum(0)
        assert (output[row] - expected).norm() <= 0.01 * expected.norm()


def test_the_kernels_attend_correctly():
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, __file__], env=environment, check=True)


def check_interpreted():
    from grpo_core.engines.vllm import decode_kernels

    decode_kernels.PROGRAMS, decode_kernels.MERGED = 32, 2
    torch.manual_seed(0)
    for seed, (heads, key_heads, width, cap) in enumerate([(2, 2, 64, 0), (6, 1, 128, 0), (4, 2, 256, 2.0)]):
        table, lengths = batch(seed, [1, 5], rows=7)
        # Laid out as vLLM does, and with no number where nothing has been written.
        cache = torch.randn(table.max() + 1, BLOCK, key_heads, 2 * width).half().transpose(1, 2)
        cache[0] = cache[table[0, (lengths[0] - 1) // BLOCK], :, (lengths[0] - 1) % BLOCK + 1 :] = torch.nan
        query = 2 * torch.randn(len(table), heads + 1, width).half()[:, :heads]
        output = torch.full(query.shape, torch.nan)
        pieces = decode_kernels.plan_decode(table, lengths, heads, cache)
        decode_kernels.decode(query, cache, table, pieces, width**-0.5, cap, output)
        check(output, query, cache, table, lengths, cap)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("key_heads", "width", "window", "cap"),
    [(12, 128, None, 0), (2, 128, COLUMNS * BLOCK, 0), (1, 64, None, 0), (3, 256, None, 2.0)],
)
def test_one_cuda_graph_attends_correctly_in_any_batch(key_heads, width, window, cap, importing_vllm):
    with importing_vllm():
        from grpo_core.engines.vllm.grouped_attention import GroupedAttention

    heads, rows, sizes = 12, 96, [1, 1, 2, 3, 5, 7, 16, 40]
    attention = GroupedAttention(heads, width, width**-0.5, key_heads, None, window, "auto", cap)
    attention.agrees = True  # the check at start-up needs a real layer
    torch.manual_seed(0)
    cache = torch.randn(1000, key_heads, BLOCK, 2 * width, device="cuda", dtype=torch.bfloat16)
    query = 2 * torch.randn(rows, heads, width, device="cuda", dtype=torch.bfloat16)
    output = torch.empty_like(query)
    table, lengths = inputs = [part.cuda() for part in batch(0, sizes, rows)]

    def attend():
        step = SimpleNamespace(block_table=table, seq_lens=lengths, max_query_len=1)
        step.decodes, step.max_seq_len = rows, COLUMNS * BLOCK
        attention.forward(None, query, None, None, cache, step, output)
        assert len(step.pieces.parts_B5) == rows  # it did not take the usual path

    attend()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        attend()

    for seed in range(1, 9):
        for tensor, part in zip(inputs, batch(seed, sizes, rows), strict=True):
            tensor.copy_(part)
        graph.replay()
        check(output, query, cache, table, lengths, cap)


if __name__ == "__main__":
    check_interpreted()
