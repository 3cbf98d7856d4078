"""Between the tensors in a model's files and those in transformers' modules, by transformers' own rules.

Files may name a tensor otherwise, or hold each expert apart. vLLM takes them as the files have them.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from grpo_core.models.source import ModelSource

Parts = list[tuple[str, str | None]]
"""The stored tensors that make up one of a module's, each with the pattern of the converter that takes it."""


class FileFormat:
    """Works on one tensor at a time, so that no rank ever holds a whole model."""

    def __init__(self, model: Any) -> None:
        self.model = model
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        # The rules that `save_pretrained` reverses. Unless they are here, each call looks them up again.
        current = get_model_conversion_mapping(model, add_legacy=False)
        model._weight_conversions = [rule for rule in current if not isinstance(rule, PrefixChange)]

    def split(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """What the files hold for one of the module's tensors."""
        return revert_weight_conversion(self.model, {name: tensor})

    def parts(self, stored_names: Iterable[str]) -> dict[str, Parts]:
        """By the name in the module."""
        own, prefix, parts = self.model.state_dict(), self.model.base_model_prefix, defaultdict(list)
        for stored in sorted(stored_names, key=dot_natural_key):
            name, pattern = rename_source_key(stored, self._renamings, self._converters, prefix, own)
            if name not in own and stored in own:
                name, pattern = stored, None
            parts[name].append((stored, pattern))
        return dict(parts)

    def join(self, name: str, parts: Parts, read: Callable[[str], Tensor]) -> Tensor:
        """The inverse of `split`."""
        stored, pattern = parts[0]
        if pattern is None:
            return read(stored)
        converter = copy.deepcopy(next(one for one in self._converters if pattern in one.source_patterns))
        for stored, pattern in parts:
            converter.add_tensor(name, stored, pattern, read(stored))
        joined = converter.convert(name, model=self.model, config=self.model.config)[name]
        return joined[0] if isinstance(joined, list) else joined


class ConvertedWeights:
    """A model's files, by the names and in the shapes of its module's tensors."""

    def __init__(self, source: ModelSource, file_format: FileFormat) -> None:
        self._files, self._format = source.weight_files(), file_format
        self._parts = file_format.parts(self._files)

    def shape(self, name: str) -> tuple[int, ...] | None:
        if name not in self._parts:
            return None
        return tuple(self._format.join(name, self._parts[name], self._without_values).shape)

    def read(self, name: str) -> Tensor:
        return self._format.join(name, self._parts[name], self._as_stored)

    def untrained(self) -> Iterator[tuple[str, Tensor]]:
        """All but the parameters, such as a vision tower or a router's bias, just as the files have them."""
        trained = dict(self._format.model.named_parameters(remove_duplicate=False))
        others = [stored for name, parts in self._parts.items() if name not in trained for stored, _ in parts]
        return ((stored, self._as_stored(stored)) for stored in others)

    def _as_stored(self, stored: str) -> Tensor:
        with safe_open(self._files[stored], "pt") as file:
            return file.get_tensor(stored)

    def _without_values(self, stored: str) -> Tensor:
        with safe_open(self._files[stored], "pt") as file:
            return torch.empty(file.get_slice(stored).get_shape(), device="meta")
