"""Our packed attention, behind transformers' interfaces for masks and attention kernels.

S counts tokens, H heads and K a head's width.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from grpo_core.learner.attention import Kernel, Tiles, attend, attention_mask
from grpo_core.learner.packing import PackedRow

PACKED = "grpo_flow_packed"  # the implementation's name in a config

_row: ContextVar[tuple[PackedRow, Kernel]] = ContextVar("row")


@dataclass(frozen=True)
class RowMask:
    """Not a tensor, so a model that would read or change its mask fails, and is then trained unpacked."""

    mask: Tiles | Tensor
    ndim: ClassVar[int] = 4  # transformers asks, when one model hands its mask to another


@contextmanager
def reading(row: PackedRow, kernel: Kernel) -> Iterator[None]:
    """A model that runs in here makes its masks from the row, and hands them to its blocks as usual."""
    token = _row.set((row, kernel))
    try:
        yield
    finally:
        _row.reset(token)


def _mask(local_size: int | None = None, **_: Any) -> RowMask:
    row, kernel = _row.get()
    return RowMask(attention_mask(row, local_size, kernel))


def _attention(
    module: nn.Module,
    q_1HSK: Tensor,
    k_1HSK: Tensor,
    v_1HSK: Tensor,
    attention_mask: RowMask,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sliding_window: int | None = None,  # the mask has it. Among `others`, each would get a graph of its own.
    **others: Any,
) -> tuple[Tensor, None]:
    for name, value in others.items():
        if isinstance(value, Tensor) and name != "position_ids":
            raise NotImplementedError(f"its attention also takes {name}")
    out_1HSK = attend(q_1HSK, k_1HSK, v_1HSK, attention_mask.mask, scaling, softcap, s_aux)
    return out_1HSK.transpose(1, 2).contiguous(), None


AttentionInterface.register(PACKED, _attention)
AttentionMaskInterface.register(PACKED, _mask)
