"""Keeping tensors in host memory that a GPU can copy from and to while it computes."""

import mmap
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from grpo_core.learner.sharded_tensors import local


def zeros_like(tensor: Tensor, dtype: torch.dtype, on_host: bool) -> Tensor:
    """Sharded as `tensor` is. In host memory they are page-locked, since other memory is copied in turns."""
    if not (on_host and tensor.is_cuda and local(tensor).numel()):
        return torch.zeros_like(tensor, dtype=dtype, memory_format=torch.contiguous_format)
    zeros = torch.empty_like(tensor, dtype=dtype, device="cpu", memory_format=torch.contiguous_format)
    shard = local(zeros)
    # `pin_memory` would round every size up to a power of two.
    pages = mmap.mmap(-1, shard.nbytes, mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_HUGEPAGE)
    shard.data = torch.frombuffer(pages, dtype=dtype).view(shard.shape).zero_()
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(shard.data_ptr(), shard.nbytes, 0))
    weakref.finalize(pages, runtime.cudaHostUnregister, shard.data_ptr()).atexit = False
    return zeros


class Parking:
    """Takes tensors that never change off the GPU, and brings them back. Only the way back is a copy."""

    def __init__(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        self._device = device
        self._pairs = [(t, zeros_like(t, t.dtype, on_host=True).copy_(t.detach())) for t in tensors]

    def park(self) -> None:
        for tensor, copy in self._pairs:
            tensor.data = copy

    def fetch(self) -> None:
        for tensor, copy in self._pairs:
            tensor.data = copy.to(self._device, non_blocking=True)
