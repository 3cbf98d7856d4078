"""Grouped decoding against attention written out in float32."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

HEADS, WIDTH, BLOCK, ROWS, COLUMNS = 8, 128, 16, 96, 32


def batch(seed):
    """Groups of all sizes, some behind one system prompt and some with no whole block, then padding."""
    random, fresh = np.random.default_rng(seed), itertools.count(1)
    system = list(itertools.islice(fresh, 2))
    table, lengths = np.zeros((ROWS, COLUMNS), np.int32), np.zeros(ROWS, np.int32)
    row = itertools.count()
    for samples in random.permutation([1, 1, 2, 5, 16, 40, *random.integers(1, 9, 3)]):
        prompt = system * random.integers(2) + list(itertools.islice(fresh, random.choice([0, 1, 7, 20])))
        for index in itertools.islice(row, samples):
            own = random.integers(1, 100)
            blocks = prompt + list(itertools.islice(fresh, -(-own // BLOCK)))
            table[index, : len(blocks)], lengths[index] = blocks, len(prompt) * BLOCK + own
    return table, lengths, np.arange(ROWS + 1, dtype=np.int32).clip(max=next(row))


def written_out(query_HK, cache, blocks, length):
    keys_SHK, values_SHK = (
        half.flatten(0, 1)[:length].repeat_interleave(HEADS // cache.shape[1], 1).float()
        for half in cache[blocks].transpose(1, 2).split(WIDTH, -1)
    )
    weights_SH = ((keys_SHK * query_HK.float()).sum(-1) / WIDTH**0.5).softmax(0)
    return (weights_SH[..., None] * values_SHK).sum(0)


@pytest.mark.parametrize(("key_heads", "window"), [(HEADS, None), (2, COLUMNS * BLOCK), (1, None)])
def test_one_cuda_graph_attends_correctly_in_any_batch(key_heads, window, importing_vllm):
    with importing_vllm():
        from grpo_core.engines.vllm.grouped_attention import GroupedAttention

    attention = GroupedAttention(HEADS, WIDTH, WIDTH**-0.5, key_heads, None, window, "auto")
    if attention.vllm_flash_attn_version != 3:
        pytest.skip("this GPU has no FlashAttention 3")
    attention.agrees = True  # the check at start-up needs a real layer
    torch.manual_seed(0)
    cache = torch.randn(1000, key_heads, BLOCK, 2 * WIDTH, device="cuda", dtype=torch.bfloat16)
    query = 2 * torch.randn(ROWS, HEADS, WIDTH, device="cuda", dtype=torch.bfloat16)
    output = torch.empty_like(query)
    table, lengths, starts = inputs = [torch.from_numpy(part).cuda() for part in batch(0)]

    def attend():
        step = SimpleNamespace(block_table=table, seq_lens=lengths, query_start_loc=starts, max_query_len=1)
        step.num_actual_tokens, step.max_seq_len, step.max_num_splits = ROWS, COLUMNS * BLOCK, 32
        attention.forward(None, query, None, None, cache, step, output)
        assert step.prefix_runs.prefix_lengths_B.shape == (ROWS,)  # it did not take the usual path

    attend()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        attend()

    for seed in range(1, 9):
        for tensor, part in zip(inputs, batch(seed), strict=True):
            tensor.copy_(torch.from_numpy(part))
        graph.replay()
        for row in range(starts[-1]):
            expected = written_out(query[row], cache, table[row], lengths[row])
            assert (output[row] - expected).norm() < 0.01 * expected.norm()
