"""FlashAttention (arXiv:2307.08691) over the tiles of `segment_tiles.py`.

A program holds one tile of M tokens for one head, and reads the tile's two spans in turn, N tokens at a time.
Only a span's ragged end and the diagonal are masked. K is a head's width, and logarithms are to base 2.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

WIDTHS = (64, 128)
TILE = 64  # tokens
LOG2_E = tl.constexpr(1.4426950408889634)


@dataclass(frozen=True)
class Launcher:
    function: Any
    step: int
    """The tokens that it reads at a time."""
    stages: int

    def run(
        self,
        tiles: Tensor,
        held: Sequence[Tensor],
        read: Sequence[Tensor],
        others: Sequence[Tensor],
        scale: float,
    ) -> None:
        """What it holds and reads is laid out as tokens x heads x width."""
        length, _, width = held[0].shape
        key_heads, heads = sorted((held[0].shape[1], read[0].shape[1]))
        blocks = [(x, TILE) for x in held] + [(x, self.step) for x in read]
        sources = [TensorDescriptor.from_tensor(x.flatten(1), [tokens, width]) for x, tokens in blocks]
        sizes = (length, scale, heads, heads // key_heads, width, TILE, self.step)
        self.function[(len(tiles) * heads,)](tiles, *sources, *others, *sizes, num_stages=self.stages)


@triton.jit
def _spans(tile: tl.tensor, N: tl.constexpr) -> tl.tuple:
    """Returns them with the steps that the first takes, and then the steps that both take."""
    start, end, own_start, own_end = (
        tl.load(tile + 2),
        tl.load(tile + 3),
        tl.load(tile + 4),
        tl.load(tile + 5),
    )
    steps = tl.cdiv(end - start, N)
    return (start, end, own_start, own_end, steps), steps + tl.cdiv(own_end - own_start, N)


@triton.jit
def _at(spans: tl.tuple, step: tl.tensor, N: tl.constexpr) -> tl.tuple:
    """Where this step reads, where its span ends, and whether that is the tile's own segment."""
    start, end, own_start, own_end, steps = spans
    is_own = step >= steps
    at = tl.where(is_own, own_start + (step - steps) * N, start + step * N)
    return at, tl.where(is_own, own_end, end), is_own


@triton.jit
def _masked(
    x_MN: tl.tensor, fill: tl.constexpr, first: tl.tensor, at: tl.tensor, end: tl.tensor, is_own: tl.tensor
) -> tl.tensor:
    """For the queries from `first` and the keys from `at`, with `fill` where a query does not see a key."""
    if at + x_MN.shape[1] > tl.where(is_own, first, end):
        seen_M = tl.where(is_own, first + tl.arange(0, x_MN.shape[0]) + 1, end) - at
        x_MN = tl.where(tl.arange(0, x_MN.shape[1])[None, :] < seen_M[:, None], x_MN, fill)
    return x_MN


@triton.jit
def _store(
    out: tl.tensor,
    values_MK: tl.tensor,
    token_M: tl.tensor,
    last: tl.tensor,
    HEADS: tl.constexpr,
    K: tl.constexpr,
) -> None:
    place_M = (token_M.to(tl.int64) * HEADS + tl.program_id(0) % HEADS) * K
    tl.store(out + place_M[:, None] + tl.arange(0, K), values_MK, (token_M < last)[:, None])


@triton.jit(do_not_specialize=["length"])
def _segment_forward(
    tiles: tl.tensor,
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    out: tl.tensor,
    log_sums: tl.tensor,
    length: tl.tensor,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    K: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    tile, head = tiles + tl.program_id(0) // HEADS * 6, tl.program_id(0) % HEADS
    first, last = tl.load(tile), tl.load(tile + 1)
    spans, steps = _spans(tile, N)
    token_M, q_MK = first + tl.arange(0, M), q.load([first, head * K])
    top_M, sum_M = tl.full([M], -float("inf"), tl.float32), tl.zeros([M], tl.float32)
    out_MK = tl.zeros([M, K], tl.float32)
    for step in range(steps):
        at, end, is_own = _at(spans, step, N)
        k_NK, v_NK = k.load([at, head // SHARING * K]), v.load([at, head // SHARING * K])
        scores_MN = tl.dot(q_MK, tl.trans(k_NK))
        scores_MN = _masked(scores_MN, -float("inf"), first, at, end, is_own)
        new_top_M = tl.maximum(top_M, tl.max(scores_MN, 1) * (SCALE * LOG2_E))
        weights_MN = tl.exp2(scores_MN * (SCALE * LOG2_E) - new_top_M[:, None])
        kept_M = tl.exp2(top_M - new_top_M)
        top_M, sum_M = new_top_M, sum_M * kept_M + tl.sum(weights_MN, 1)
        out_MK = tl.dot(weights_MN.to(v_NK.dtype), v_NK, out_MK * kept_M[:, None])
    _store(out, out_MK / sum_M[:, None], token_M, last, HEADS, K)
    tl.store(log_sums + head * length + token_M, top_M + tl.log2(sum_M), token_M < last)


@triton.jit(do_not_specialize=["length"])
def _segment_query_gradient(
    tiles: tl.tensor,
    q: tl.tensor_descriptor,
    grad: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    log_sums: tl.tensor,
    deltas: tl.tensor,
    dq: tl.tensor,
    length: tl.tensor,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    K: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    tile, head = tiles + tl.program_id(0) // HEADS * 6, tl.program_id(0) % HEADS
    first, last = tl.load(tile), tl.load(tile + 1)
    spans, steps = _spans(tile, N)
    token_M, q_MK, grad_MK = first + tl.arange(0, M), q.load([first, head * K]), grad.load([first, head * K])
    delta_M = tl.sum(grad_MK.to(tl.float32) * out.load([first, head * K]).to(tl.float32), 1)
    tl.store(deltas + head * length + token_M, delta_M, token_M < last)
    log_sum_M = tl.load(log_sums + head * length + token_M, token_M < last, 0.0)
    dq_MK = tl.zeros([M, K], tl.float32)
    for step in range(steps):
        at, end, is_own = _at(spans, step, N)
        k_NK, v_NK = k.load([at, head // SHARING * K]), v.load([at, head // SHARING * K])
        scores_MN, dweights_MN = tl.dot(q_MK, tl.trans(k_NK)), tl.dot(grad_MK, tl.trans(v_NK))
        weights_MN = tl.exp2(scores_MN * (SCALE * LOG2_E) - log_sum_M[:, None])
        weights_MN = _masked(weights_MN, 0.0, first, at, end, is_own)
        dq_MK = tl.dot((weights_MN * (dweights_MN - delta_M[:, None])).to(k_NK.dtype), k_NK, dq_MK)
    _store(dq, dq_MK * SCALE, token_M, last, HEADS, K)


@triton.jit(do_not_specialize=["length"])
def _segment_key_gradient(
    tiles: tl.tensor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    q: tl.tensor_descriptor,
    grad: tl.tensor_descriptor,
    log_sums: tl.tensor,
    deltas: tl.tensor,
    prompt_ends: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    length: tl.tensor,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    K: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    tile, head = tiles + tl.program_id(0) // HEADS * 7, tl.program_id(0) % HEADS
    first, last, is_partly_seen = tl.load(tile), tl.load(tile + 1), tl.load(tile + 6) == 0
    spans, steps = _spans(tile, N)
    token_M = first + tl.arange(0, M)
    k_MK, v_MK = k.load([first, head // SHARING * K]), v.load([first, head // SHARING * K])
    dk_MK, dv_MK = tl.zeros([M, K], tl.float32), tl.zeros([M, K], tl.float32)
    for step in range(steps):
        at, end, is_own = _at(spans, step, N)
        query_N = at + tl.arange(0, N)
        q_NK, grad_NK = q.load([at, head * K]), grad.load([at, head * K])
        log_sum_N = tl.load(log_sums + head * length + query_N, query_N < end, 0.0)
        delta_N = tl.load(deltas + head * length + query_N, query_N < end, 0.0)
        scores_MN, dweights_MN = tl.dot(k_MK, tl.trans(q_NK)), tl.dot(v_MK, tl.trans(grad_NK))
        weights_MN = tl.exp2(scores_MN * (SCALE * LOG2_E) - log_sum_N[None, :])
        if tl.where(is_own, at < last, is_partly_seen) or at + N > end:
            prompt_end_N = tl.load(prompt_ends + query_N, query_N < end, 0)
            seen_to_N = tl.where(is_own, tl.where(query_N < end, query_N + 1, 0), prompt_end_N)
            weights_MN = tl.where(token_M[:, None] < seen_to_N[None, :], weights_MN, 0.0)
        dv_MK = tl.dot(weights_MN.to(grad_NK.dtype), grad_NK, dv_MK)
        dk_MK = tl.dot((weights_MN * (dweights_MN - delta_N[None, :])).to(q_NK.dtype), q_NK, dk_MK)
    _store(dk, dk_MK * SCALE, token_M, last, HEADS, K)
    _store(dv, dv_MK, token_M, last, HEADS, K)


# The fastest of some twenty settings for each, on an H200.
FORWARD = Launcher(_segment_forward, step=64, stages=3)
QUERY_GRADIENT = Launcher(_segment_query_gradient, step=64, stages=2)
KEY_GRADIENT = Launcher(_segment_key_gradient, step=32, stages=3)
