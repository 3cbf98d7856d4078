"""Attention within a packed row: our own kernels or FlexAttention on a GPU, and SDPA on a CPU.

There is one mask rule. A token sees two spans of the row: its own segment up to itself, and its
prompt. A sliding window shortens those spans. S counts tokens, H heads, K a head's width, N tiles.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch._dynamo import maybe_mark_dynamic
from torch.distributed import DeviceMesh
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from grpo_core.common.errors import InputError
from grpo_core.learner.head import soft_cap
from grpo_core.learner.packing import PackedRow
from grpo_core.learner.sequence import split_heads, split_tokens
from grpo_core.models.shape import key_head_copies
from grpo_core.planning.hardware import AMPERE, HOPPER

if TYPE_CHECKING:
    from grpo_core.learner.segment_attention import Segments

Kernel = Literal["segments", "flex", "sdpa"]

TILE = 128  # tokens; FlexAttention skips whole tiles of the score matrix

# Uncompiled, FlexAttention builds the whole score matrix.
_flex_attention: Any = torch.compile(flex_attention)
# Bytes of shared memory for a block on an A100. An L4, 4090, L40S or 5090 has 101,376.
A100_SHARED_MEMORY = 166_912
SMALL_TILES = {f"BLOCK_{side}": 32 for side in ("M", "N", "M1", "N1", "M2", "N2")} | {
    "num_stages": 1,
    "num_warps": 4,
}
# For heads of 128 bfloat16 values on Hopper. Short responses leave less of a small tile masked.
HOPPER_TILES = {"fwd_BLOCK_M": 64, "fwd_BLOCK_N": 64, "fwd_num_stages": 3, "fwd_num_warps": 4}
HOPPER_TILES |= {"bwd_num_stages": 3, "bwd_num_warps": 4}
HOPPER_TILES |= {"bwd_BLOCK_M1": 32, "bwd_BLOCK_N1": 64, "bwd_BLOCK_M2": 64, "bwd_BLOCK_N2": 32}


@dataclass(frozen=True)
class Visibility:
    """Token q sees [own_start[q], q] and [prompt_start[q], prompt_end[q])."""

    own_start_S: Tensor
    prompt_start_S: Tensor
    prompt_end_S: Tensor

    @classmethod
    def of(cls, row: PackedRow, window: int | None) -> Self:
        own_start_S, prompt_start_S = row.segment_start_S, row.prompt_start_S
        if window is not None:
            index_S = torch.arange(len(own_start_S), device=own_start_S.device)
            own_start_S = torch.maximum(own_start_S, index_S - window + 1)
            # The window is over positions, and other responses may lie between a token and its prompt.
            prompt_start_S = prompt_start_S + (row.positions_S - window + 1).clamp(min=0)
        return cls(own_start_S.int(), prompt_start_S.int(), row.prompt_end_S.int())

    def sees(self, q: Tensor, k: Tensor) -> Tensor:
        own = (k >= self.own_start_S[q]) & (k <= q)
        return own | ((k >= self.prompt_start_S[q]) & (k < self.prompt_end_S[q]))

    def dense(self) -> Tensor:
        index_S = torch.arange(len(self.own_start_S), device=self.own_start_S.device)
        return self.sees(index_S[:, None], index_S[None, :])

    def tiled(self) -> "Tiles":
        """Counts each tile's visible pairs from the spans, so nothing of size S x S is built."""
        length, device = len(self.own_start_S), self.own_start_S.device
        edges_N = torch.arange(0, length, TILE, device=device)

        def overlap_SN(start_S: Tensor, end_S: Tensor) -> Tensor:
            ends, starts = (
                torch.minimum(end_S[:, None], edges_N + TILE),
                torch.maximum(start_S[:, None], edges_N),
            )
            return (ends - starts).clamp(min=0)

        seen_SN = overlap_SN(self.own_start_S, torch.arange(1, length + 1, device=device))
        seen_SN += overlap_SN(self.prompt_start_S, self.prompt_end_S)
        seen_NN = seen_SN.view(-1, TILE, len(edges_N)).sum(dim=1)
        full_NN = seen_NN == TILE * TILE

        def listed(tiles_NN: Tensor) -> tuple[Tensor, Tensor]:
            tiles = tiles_NN.int().contiguous()[None, None]
            return tiles.sum(dim=-1).int(), tiles.argsort(dim=-1, descending=True, stable=True).int()

        partial_NN = (seen_NN > 0) & ~full_NN
        lists = tuple(
            x for tiles_NN in (partial_NN, full_NN, partial_NN.T, full_NN.T) for x in listed(tiles_NN)
        )
        for tensor in (*lists, self.own_start_S, self.prompt_start_S, self.prompt_end_S):
            maybe_mark_dynamic(tensor, [dim for dim, size in enumerate(tensor.shape) if size > 1])
        is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == HOPPER
        return Tiles(self, lists, _needs_small_tiles(device), is_hopper)


@dataclass(frozen=True)
class Tiles:
    """The parts of a `BlockMask`, which holds its length as a number that would be compiled in."""

    visibility: Visibility
    lists: tuple[Tensor, ...]
    """For each tile of queries, the count and the indices of the key tiles that it sees in part, and of those
    that it sees in full. Then the same for each tile of keys."""
    small_tiles: bool
    is_hopper: bool
    segments: "Segments | None" = None
    """The same mask for our own kernel, which the layers that it suits prefer."""

    def block_mask(self, length: int) -> BlockMask:
        sees = self.visibility.sees
        parts: Any = ((length, length), *self.lists, (TILE, TILE), lambda batch, head, q, k: sees(q, k))
        return BlockMask(*parts)


def kernel_options(width: int, value_bytes: int, mask: Tiles) -> Any:
    """FlexAttention's own tiles for the widest heads do not fit in the smaller GPUs' shared memory."""
    if mask.small_tiles and width * value_bytes > 256:
        return {"IS_DIVISIBLE": True, **SMALL_TILES}
    return {
        "IS_DIVISIBLE": True,
        **(HOPPER_TILES if mask.is_hopper and (width, value_bytes) == (128, 2) else {}),
    }


def _needs_small_tiles(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    gpu: Any = torch.cuda.get_device_properties(device)
    return gpu.shared_memory_per_block_optin < A100_SHARED_MEMORY


def attention_kernel(backend: str, device: torch.device) -> Kernel:
    """Triton, which compiles FlexAttention, supports compute capability 8.0 (the A100) and later."""
    if backend == "flex" and device.type != "cuda":
        raise InputError("--attention_backend flex needs a GPU: on a CPU it has no backward pass.")
    if backend != "auto":
        return "flex" if backend == "flex" else "sdpa"
    major = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    return "segments" if major == HOPPER else "flex" if major >= AMPERE else "sdpa"


def attention_mask(row: PackedRow, window: int | None, kernel: Kernel) -> Tiles | Tensor:
    visibility = Visibility.of(row, window)
    if kernel == "sdpa":
        return visibility.dense()
    if kernel == "flex" or window is not None:
        return visibility.tiled()
    from grpo_core.learner.segment_attention import Segments  # a Mac has no Triton

    return replace(visibility.tiled(), segments=Segments.of(row))


class PackedAttention(nn.Module):
    """Stands in for a layer's attention kernel. The model sets `mask` before each forward pass."""

    cp_enabled = False
    group: dist.ProcessGroup
    mask: Tiles | Tensor

    def apply_cp(self, cp_mesh: DeviceMesh, **_: Any) -> None:
        self.cp_enabled, self.group = True, cp_mesh.get_group()

    def forward(self, qkv: tuple[Tensor, Tensor, Tensor], **_: Any) -> Tensor:
        if self.cp_enabled:
            return split_tokens(
                self._attend(*(split_heads(x, self.group) for x in qkv)), self.group
            ).contiguous()
        return self._attend(*qkv)

    def _attend(self, *qkv: Tensor) -> Tensor:
        q_1HSK, k_1HSK, v_1HSK = (x_1SHK.transpose(1, 2) for x_1SHK in qkv)
        return attend(q_1HSK, k_1HSK, v_1HSK, self.mask).transpose(1, 2).contiguous()


def attend(
    q_1HSK: Tensor,
    k_1HSK: Tensor,
    v_1HSK: Tensor,
    mask: Tiles | Tensor,
    scale: float | None = None,
    cap: float | None = None,
    sinks_H: Tensor | None = None,
) -> Tensor:
    """`cap` is a soft cap on the scores. A sink is one more score in the softmax, which has no value."""
    _, heads, length, width = q_1HSK.shape
    is_plain = not cap and sinks_H is None
    if isinstance(mask, Tiles):
        if is_plain and mask.segments is not None and mask.segments.suits(q_1HSK, v_1HSK):
            return mask.segments.attend(q_1HSK, k_1HSK, v_1HSK, scale or width**-0.5)
        if (copies := key_head_copies(heads, k_1HSK.shape[1])) > 1:
            k_1HSK, v_1HSK = (x.repeat_interleave(copies, 1) for x in (k_1HSK, v_1HSK))
        result = _flex_attention(
            *(q_1HSK, k_1HSK, v_1HSK),
            score_mod=(lambda score, batch, head, q, k: soft_cap(score, cap)) if cap else None,
            block_mask=mask.block_mask(length),
            scale=scale,
            enable_gqa=True,
            kernel_options=kernel_options(width, q_1HSK.element_size(), mask),
            return_aux=None if sinks_H is None else AuxRequest(lse=True),
        )
        return result if sinks_H is None else _with_sinks(result[0], result[1].lse, sinks_H)
    if is_plain and not q_1HSK.is_cuda:
        return F.scaled_dot_product_attention(q_1HSK, k_1HSK, v_1HSK, mask, scale=scale, enable_gqa=True)
    # The one GPU kernel that takes a mask, and never builds the scores, wants a key head per query.
    k_1HSK, v_1HSK = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k_1HSK, v_1HSK))
    if is_plain:
        return F.scaled_dot_product_attention(q_1HSK, k_1HSK, v_1HSK, mask, scale=scale)
    scores_1HSS = soft_cap((q_1HSK @ k_1HSK.mT).float() * (scale or width**-0.5), cap)
    scores_1HSS = scores_1HSS.masked_fill(~mask, -torch.inf)
    out_1HSK = scores_1HSS.softmax(dim=3).to(v_1HSK.dtype) @ v_1HSK
    return out_1HSK if sinks_H is None else _with_sinks(out_1HSK, scores_1HSS.logsumexp(dim=3), sinks_H)


def _with_sinks(out_1HSK: Tensor, log_sum_1HS: Tensor, sinks_H: Tensor) -> Tensor:
    kept_1HS = torch.sigmoid(log_sum_1HS - sinks_H.float()[:, None])
    return (out_1HSK * kept_1HS[..., None]).to(out_1HSK.dtype)
