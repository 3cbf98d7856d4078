"""Attention within a packed row on a Hopper GPU, by our own kernels, as an operator that torch can compile.

FlexAttention's tiles lie on a fixed grid, so short responses leave much of them masked. Ours start where each
prompt and response does. S counts tokens, H heads, G key heads, K a head's width and T tiles.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch._dynamo import maybe_mark_dynamic

from grpo_core.learner import segment_kernels as kernels
from grpo_core.learner.packing import PackedRow
from grpo_core.learner.segment_tiles import key_tiles, query_tiles


@dataclass(frozen=True)
class Segments:
    """A row's mask, for a layer with no sliding window."""

    queries_T6: Tensor
    keys_T7: Tensor
    prompt_end_S: Tensor

    @classmethod
    def of(cls, row: PackedRow) -> Self:
        tiles = [torch.from_numpy(cut(row.segments_N4, kernels.TILE)) for cut in (query_tiles, key_tiles)]
        parts = [x.int().to(row.tokens_S.device, non_blocking=True) for x in (*tiles, row.prompt_end_S)]
        for part in parts:
            maybe_mark_dynamic(part, 0)
        return cls(*parts)

    def suits(self, q_1HSK: Tensor, v_1HSK: Tensor) -> bool:
        return q_1HSK.element_size() == 2 and q_1HSK.shape[3] == v_1HSK.shape[3] in kernels.WIDTHS

    def attend(self, q_1HSK: Tensor, k_1HSK: Tensor, v_1HSK: Tensor, scale: float) -> Tensor:
        qkv = (x_1HSK[0].transpose(0, 1).contiguous() for x_1HSK in (q_1HSK, k_1HSK, v_1HSK))
        out_SHK, _ = _attend(*qkv, self.queries_T6, self.keys_T7, self.prompt_end_S, scale)
        return out_SHK.transpose(0, 1)[None]


@torch.library.custom_op("grpo_flow::segment_attention", mutates_args=())
def _attend(
    q_SHK: Tensor,
    k_SGK: Tensor,
    v_SGK: Tensor,
    queries_T6: Tensor,
    keys_T7: Tensor,
    prompt_end_S: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor]:
    results = _empty_results(q_SHK)
    kernels.FORWARD.run(queries_T6, [q_SHK], [k_SGK, v_SGK], results, scale)
    return results


@torch.library.custom_op("grpo_flow::segment_attention_backward", mutates_args=())
def _gradients(
    grad_SHK: Tensor,
    out_SHK: Tensor,
    log_sums_HS: Tensor,
    q_SHK: Tensor,
    k_SGK: Tensor,
    v_SGK: Tensor,
    queries_T6: Tensor,
    keys_T7: Tensor,
    prompt_end_S: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Those of the keys and values come for each query head, so that few key heads still fill the GPU."""
    dq_SHK, dk_SHK, dv_SHK = gradients = _empty_gradients(grad_SHK)
    sums = (log_sums_HS, torch.empty_like(log_sums_HS))  # one kernel fills the second for the other
    keys, queries = [k_SGK, v_SGK], [q_SHK, grad_SHK]
    kernels.QUERY_GRADIENT.run(queries_T6, [*queries, out_SHK], keys, [*sums, dq_SHK], scale)
    kernels.KEY_GRADIENT.run(keys_T7, keys, queries, [*sums, prompt_end_S, dk_SHK, dv_SHK], scale)
    return gradients


def _empty_results(q_SHK: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    length, heads, _width = q_SHK.shape
    return torch.empty_like(q_SHK), q_SHK.new_empty(heads, length, dtype=torch.float32)


def _empty_gradients(grad_SHK: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return torch.empty_like(grad_SHK), torch.empty_like(grad_SHK), torch.empty_like(grad_SHK)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale = inputs
    ctx.key_heads = inputs[1].shape[1]
    ctx.save_for_backward(*output, *tensors)


def _backward(ctx: Any, grad_SHK: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    dq_SHK, *by_query_head = _gradients(grad_SHK.contiguous(), *ctx.saved_tensors, ctx.scale)
    dk_SGK, dv_SGK = (x_SHK.unflatten(1, (ctx.key_heads, -1)).sum(dim=2) for x_SHK in by_query_head)
    return dq_SHK, dk_SGK, dv_SGK, None, None, None, None


_attend.register_fake(_empty_results)
_gradients.register_fake(_empty_gradients)
_attend.register_autograd(_backward, setup_context=_keep)
