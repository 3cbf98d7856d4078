"""Reading a model's tensors, however the program that saved them named and cut them."""

from collections.abc import Iterator
from typing import Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from grpo_core.models.four_bit import PACKED, PARTS, dequantise, packed_matrix
from grpo_core.models.source import ModelSource
from grpo_core.models.tensor_names import CONVOLUTION, UNTRAINED_PREFIXES, convolution_part, plain_name


class Weights(Protocol):
    def shape(self, name: str) -> tuple[int, ...] | None:
        """None if the files lack it."""

    def read(self, name: str) -> Tensor: ...

    def untrained(self) -> Iterator[tuple[str, Tensor]]: ...


class StoredWeights:
    """A model's files, by any spelling of a tensor's name."""

    def __init__(self, source: ModelSource) -> None:
        self._places = {plain_name(name): (path, name) for name, path in source.weight_files().items()}

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.read(name)) for name in self._places)

    def shape(self, name: str) -> tuple[int, ...] | None:
        if (place := self._places.get(plain_name(name))) is None:
            return None
        if CONVOLUTION.fullmatch(name):
            return tuple(self.read(name).shape)
        with safe_open(place[0], "pt") as file:
            return tuple(file.get_slice(place[1]).get_shape())

    def read(self, name: str) -> Tensor:
        if not (parts := CONVOLUTION.fullmatch(name)):
            return self._as_stored(name)
        # transformers holds these three as one, and saves that in equal thirds, whatever their true sizes.
        whole = torch.cat([self._as_stored(f"{parts[1]}.{letter}_conv1d.weight") for letter in "qkv"])
        return convolution_part(whole, parts[2], keys=len(self._as_stored(f"{parts[1]}.k_proj.weight")))

    def _as_stored(self, name: str) -> Tensor:
        path, stored_name = self._places[plain_name(name)]
        with safe_open(path, "pt") as file:
            return file.get_tensor(stored_name)

    def untrained(self) -> Iterator[tuple[str, Tensor]]:
        """Such as a vision tower, without which an export would not load as its original does."""
        return ((name, self.read(name)) for name in self._places if name.startswith(UNTRAINED_PREFIXES))


class DequantisedWeights:
    """Other weights, in which each 4-bit matrix also reads as a plain `weight`, in float32."""

    def __init__(self, stored: Weights) -> None:
        self._stored = stored

    def groups(self, name: str) -> int:
        """In each row of the matrix, or 0 if it is not stored in 4 bits."""
        module = name.removesuffix(".weight")
        scales = self._has(module + PACKED) and self._stored.shape(f"{module}.weight_scale")
        return scales[1] if scales else 0

    def shape(self, name: str) -> tuple[int, ...] | None:
        if not self.groups(name):
            return self._stored.shape(name)
        packed = self._stored.shape(name.removesuffix(".weight") + PACKED)
        return packed and (packed[0], 8 * packed[1])

    def read(self, name: str) -> Tensor:
        return dequantise(*self.read_packed(name)) if self.groups(name) else self._stored.read(name)

    def read_packed(self, name: str) -> tuple[Tensor, Tensor, Tensor]:
        return packed_matrix(name.removesuffix(".weight"), self._stored.read, self._has, torch.float32)

    def untrained(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, tensor) for name, tensor in self._stored.untrained() if not name.endswith(PARTS))

    def _has(self, name: str) -> bool:
        return self._stored.shape(name) is not None
