"""A vLLM plugin that lets the official CUDA wheel run on a CPU, for tests only.

That wheel lacks the compiled CPU kernels, so plain PyTorch stands in for the few that tiny models
need. The scheduler, paged cache, prefix cache, model code and weight loaders remain vLLM's own.
The names are private to vLLM, and match the version in constraints.txt.
"""

import torch


def register():
    from vllm import _custom_ops
    from vllm.model_executor.custom_op import CustomOp
    from vllm.utils import cpu_triton_utils

    CustomOp.enabled = classmethod(lambda cls: False)
    torch.ops._C.init_cpu_memory_env = lambda *_: None
    torch.ops._C.silu_and_mul = None
    torch.ops._C.fused_gumbel_argmax = draw_tokens
    _custom_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _custom_ops.cpu_attn_reshape_and_cache = write_cache
    _custom_ops.cpu_attention_with_kv_cache = attend
    _custom_ops.cpu_prepack_moe_weight = lambda weight, _: weight
    _custom_ops.cpu_fused_moe = run_experts
    _custom_ops.cpu_gemm_wna16 = multiply_four_bits
    cpu_triton_utils._compute_slot_mapping_kernel_impl = map_slots


def draw_tokens(logits_BV, seeds_B):
    draws = [
        torch.multinomial(logits_V.softmax(0), 1, generator=torch.Generator().manual_seed(int(seed)))
        for logits_V, seed in zip(logits_BV, seeds_B, strict=True)
    ]
    return torch.cat(draws)


def run_experts(output_SD, hidden_SD, gate_up_EFD, down_EDF, _, __, weights_SK, ids_SK, *___):
    gate, up = torch.einsum("sd,skfd->skf", hidden_SD, gate_up_EFD[ids_SK.long()]).chunk(2, dim=2)
    inner_SKF = torch.nn.functional.silu(gate) * up * weights_SK[..., None]
    output_SD.copy_(torch.einsum("skf,skdf->sd", inner_SKF, down_EDF[ids_SK.long()]))


def multiply_four_bits(input, q_weight, scales, zeros, bias, **_):
    """`q_weight` is in blocks of 16 outputs. Scales and zero points are [groups, outputs]."""

    def codes(packed):
        return ((packed[..., None] >> torch.arange(0, 32, 4)) & 15).flatten(-2)

    codes_KN = codes(q_weight.unflatten(1, (-1, 2)).transpose(0, 1).flatten(1))
    steps = codes_KN.unflatten(0, (len(scales), -1)) - (8 if zeros is None else codes(zeros)[:, None])
    return torch.nn.functional.linear(input, (steps * scales[:, None]).flatten(0, 1).T, bias)


def map_slots(num_tokens, max_tokens, starts, positions, block_table, stride, slots, block_size, *_):
    for request, (start, end) in enumerate(zip(starts[:-1].tolist(), starts[1:].tolist(), strict=True)):
        own = positions[start:end]
        slots[start:end] = block_table[request, own // block_size] * block_size + own % block_size


def write_cache(keys, values, key_cache, value_cache, slots, *_, **__):
    """A cache is [blocks, heads, block_size, head_dim]."""
    block_size = key_cache.shape[2]
    for new, cache in ((keys, key_cache), (values, value_cache)):
        cache.transpose(1, 2)[slots // block_size, slots % block_size] = new[: len(slots)]


def attend(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **options
):
    window = options.get("sliding_window", -1)
    for request, length in enumerate(seq_lens.tolist()):
        start, end = query_start_loc[request : request + 2].tolist()
        blocks = block_table[request, : -(-length // key_cache.shape[2])].long()
        distance = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        visible = (distance >= 0) & (distance < (window if window > 0 else length))
        seen = visible.any(dim=0)  # blocks behind the window have been freed, and hold anything
        keys, values = (
            c[blocks].transpose(0, 1).flatten(1, 2)[:, :length][:, seen] for c in (key_cache, value_cache)
        )
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1), keys, values, visible[:, seen], scale=scale, enable_gqa=True
        ).transpose(0, 1)
