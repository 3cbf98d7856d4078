"""A decode step's attention, in two kernels: one attends to each piece of the cache, and one merges them.

A piece's rows are its requests' query heads that share one key head. B counts requests, H query heads, G key
heads, K a head's width, P pieces and R a piece's rows. The cache has N blocks of T tokens.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpo_core.engines.vllm.decode_pieces import Pieces, cut_pieces

WIDTHS = (64, 128, 256)  # of a head
ROWS = 16  # the fewest that a matrix product on the tensor cores takes
PROGRAMS = 4096  # of full size, so that the GPU's processors all finish at about the same time
TILE_VALUES = 64 * 128  # of keys, that are read at a time
MERGED = 8  # pieces at a time


def plan_decode(table_BW: Tensor, lengths_B: Tensor, heads: int, cache_NGT2K: Tensor) -> Pieces:
    """For every layer of that shape."""
    _, key_heads, block_size, _ = cache_NGT2K.shape
    longest_run = _rows(heads // key_heads) // (heads // key_heads)
    return cut_pieces(table_BW, lengths_B, block_size, longest_run, max(PROGRAMS // key_heads, 1))


def decode(
    query_BHK: Tensor,
    cache_NGT2K: Tensor,
    table_BW: Tensor,
    pieces: Pieces,
    scale: float,
    cap: float,
    out_BHK: Tensor,
) -> None:
    """A token's key comes before its value in the cache. `cap` is a soft cap on the scores, or 0."""
    (_, heads, width), (_, key_heads, block_size, _) = query_BHK.shape, cache_NGT2K.shape
    sharing = heads // key_heads
    outs_PGRK = query_BHK.new_empty(len(pieces.work_P4), key_heads, _rows(sharing), width)
    log_sums_PGR = torch.empty_like(outs_PGRK[..., 0], dtype=torch.float32)
    shared = (outs_PGRK, log_sums_PGR, key_heads, sharing, _rows(sharing), width)
    _decode_piece[(len(pieces.work_P4) * key_heads,)](
        *(pieces.work_P4, query_BHK, *query_BHK.stride()[:2], cache_NGT2K, *cache_NGT2K.stride()[:3]),
        *(table_BW, table_BW.stride(0), *shared, block_size, TILE_VALUES // width, scale, cap),
        num_stages=2,  # other programs on the same processor hide the wait for memory better than more do
    )
    _decode_merge[len(pieces.parts_B5), heads](
        pieces.parts_B5, out_BHK, *out_BHK.stride()[:2], *shared, MERGED, num_warps=1
    )


def _rows(sharing: int) -> int:
    return max(ROWS, triton.next_power_of_2(sharing))


@triton.jit(do_not_specialize=["table_stride"])
def _decode_piece(
    work: tl.tensor,
    queries: tl.tensor,
    request_stride: tl.tensor,
    head_stride: tl.tensor,
    cache: tl.tensor,
    block_stride: tl.tensor,
    key_head_stride: tl.tensor,
    token_stride: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    outs: tl.tensor,
    log_sums: tl.tensor,
    KEY_HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    own, key_head = work + program // KEY_HEADS * 4, program % KEY_HEADS
    request, served, start, end = tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
    if start >= end:
        return
    row_R, column_K = tl.arange(0, ROWS), tl.arange(0, WIDTH)
    is_used_R = row_R < served * SHARING
    query_R = (request + row_R // SHARING) * request_stride
    query_R += (key_head * SHARING + row_R % SHARING) * head_stride
    query_RK = tl.load(queries + query_R[:, None] + column_K, is_used_R[:, None], 0.0)
    top_R, sum_R = tl.full([ROWS], -float("inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    out_RK = tl.zeros([ROWS, WIDTH], tl.float32)
    for first in range(start, end, TILE):
        token_T = first + tl.arange(0, TILE)
        is_key_T = token_T < end
        block_T = tl.load(table + request * table_stride + token_T // BLOCK, is_key_T, 0).to(tl.int64)
        place_T = block_T * block_stride + token_T % BLOCK * token_stride
        place_TK = cache + key_head.to(tl.int64) * key_head_stride + place_T[:, None] + column_K
        keys_TK = tl.load(place_TK, is_key_T[:, None], 0.0)
        values_TK = tl.load(place_TK + WIDTH, is_key_T[:, None], 0.0)
        scores_RT = tl.dot(query_RK, tl.trans(keys_TK)) * SCALE
        if CAP != 0:
            scores_RT = CAP * (2 * tl.sigmoid(2 * scores_RT / CAP) - 1)  # tanh
        scores_RT = tl.where(is_key_T, scores_RT, -float("inf"))
        new_top_R = tl.maximum(top_R, tl.max(scores_RT, 1))
        weights_RT, kept_R = tl.exp(scores_RT - new_top_R[:, None]), tl.exp(top_R - new_top_R)
        out_RK = tl.dot(weights_RT.to(values_TK.dtype), values_TK, out_RK * kept_R[:, None])
        top_R, sum_R = new_top_R, sum_R * kept_R + tl.sum(weights_RT, 1)
    slot_R = program * ROWS + row_R
    tl.store(outs + slot_R[:, None] * WIDTH + column_K, out_RK / sum_R[:, None], is_used_R[:, None])
    tl.store(log_sums + slot_R, top_R + tl.log(sum_R), is_used_R)


@triton.jit
def _decode_merge(
    parts: tl.tensor,
    result: tl.tensor,
    request_stride: tl.tensor,
    head_stride: tl.tensor,
    outs: tl.tensor,
    log_sums: tl.tensor,
    KEY_HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    MERGED: tl.constexpr,
) -> None:
    request, head, column_K = tl.program_id(0), tl.program_id(1), tl.arange(0, WIDTH)
    own = parts + request * 5
    place, first_of_prefix, in_prefix = tl.load(own), tl.load(own + 1), tl.load(own + 2)
    first_of_rest, count = tl.load(own + 3), in_prefix + tl.load(own + 4)
    top, total, out_K = -float("inf"), 0.0, tl.zeros([WIDTH], tl.float32)
    for first in range(0, count, MERGED):
        index_M = first + tl.arange(0, MERGED)
        is_prefix_M, is_piece_M = index_M < in_prefix, index_M < count
        piece_M = index_M + tl.where(is_prefix_M, first_of_prefix, first_of_rest - in_prefix)
        row_M = tl.where(is_prefix_M, place * SHARING, 0) + head % SHARING
        slot_M = (piece_M * KEY_HEADS + head // SHARING) * ROWS + row_M
        log_sums_M = tl.load(log_sums + slot_M, is_piece_M, -float("inf"))
        outs_MK = tl.load(outs + slot_M[:, None] * WIDTH + column_K, is_piece_M[:, None], 0.0)
        new_top = tl.maximum(top, tl.max(log_sums_M))
        weights_M, kept = tl.exp(log_sums_M - new_top), tl.exp(top - new_top)
        out_K = out_K * kept + tl.sum(weights_M[:, None] * outs_MK.to(tl.float32), 0)
        top, total = new_top, total * kept + tl.sum(weights_M)
    # The total is at least 1, but for padding, which has no piece.
    tl.store(
        result + request * request_stride + head * head_stride + column_K, out_K / tl.maximum(total, 1.0)
    )
