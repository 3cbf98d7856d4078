"""Treating a tensor alike, whether or not it is sharded over the ranks."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


def local(tensor: Tensor) -> Tensor:
    """This rank's shard, or all of a tensor that is not sharded."""
    with torch.no_grad():
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """A collective, if the tensor is sharded."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
