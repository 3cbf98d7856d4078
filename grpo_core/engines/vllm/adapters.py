"""One LoRA adapter beside each of vLLM's linear layers, so that a sync leaves the base's weights alone.

vLLM's own LoRA serves many adapters at once and reloads them from files. These are ordinary parameters
instead: `load_weights` finds their place in a fused layer and fills them where they lie, so CUDA graphs
stay valid. A fused layer stacks the A's of its parts, and has their B's along the diagonal.
"""

import copy
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader import DefaultModelLoader

from grpo_core.models.tensor_names import FUSED


class AdapterLoader(DefaultModelLoader):
    """Adds the adapters before the model is compiled. They are 0 until the first sync."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(load_config := copy.copy(load_config))
        load_config.load_format = "auto"

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        model = super().load_model(vllm_config, model_config, prefix)
        _add_adapters(model, **vllm_config.additional_config["adapters"])
        return model


def _add_adapters(model: Any, rank: int, targets: Collection[str]) -> None:
    model.placed_factors = set()
    for path, layer in model.named_modules():
        name = path.rpartition(".")[2]
        if isinstance(layer, LinearBase) and not FUSED.get(name, {name}).isdisjoint(targets):
            _adapt(layer, rank, model.placed_factors)


def load_adapters(model: Any, factors: Sequence[tuple[str, Tensor]]) -> None:
    """vLLM passes over some names that it does not know, which would leave a policy wrong in silence."""
    model.placed_factors.clear()
    model.load_weights(iter(factors))
    if lost := [name for name, tensor in factors if tensor.data_ptr() not in model.placed_factors]:
        raise LookupError(f"vLLM's model has no place for {lost[0]}")


class _WithAdapter:
    """In place of a layer's `quant_method`, whose result comes before any exchange between workers."""

    def __init__(self, base: Any) -> None:
        self.base = base

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """In place: uncompiled, a sum would take three times the memory of a prefill's largest tensor."""
        out = self.base.apply(layer, x, bias)
        out.view(-1, out.shape[-1]).addmm_(F.linear(x, layer.lora_A).flatten(0, -2), layer.lora_B.T)
        return out


def _adapt(layer: Any, rank: int, placed: set[int]) -> None:
    rows, device = layer.output_partition_sizes, next(layer.parameters()).device
    columns = getattr(layer, "input_size_per_partition", layer.input_size)

    def load(fill: Any, _: Tensor, factor: Tensor, shard_id: str | int | None = None) -> None:
        fill(layer, factor, "qkv".index(shard_id) if isinstance(shard_id, str) else shard_id)
        placed.add(factor.data_ptr())

    for name, shape, fill in (
        ("lora_A", (len(rows) * rank, columns), _fill_a),
        ("lora_B", (sum(rows), len(rows) * rank), _fill_b),
    ):
        parameter: Any = nn.Parameter(torch.zeros(shape, dtype=layer.params_dtype, device=device), False)
        parameter.weight_loader = partial(load, fill)
        layer.register_parameter(name, parameter)
    layer.quant_method = _WithAdapter(layer.quant_method)


def _fill_a(layer: Any, a: Tensor, part: int | None) -> None:
    """With no `part`, the layer is one matrix in the learner too, and all its parts share one A."""
    places = layer.lora_A.data.unflatten(0, (len(layer.output_partition_sizes), -1))
    (places if part is None else places[part]).copy_(_own_share(layer, a.T, places.shape[2]).T)


def _fill_b(layer: Any, b: Tensor, part: int | None) -> None:
    rows, rank = layer.output_partition_sizes, b.shape[1]
    pieces = dict(enumerate(b.split(_whole_rows(layer, len(b))))) if part is None else {part: b}
    for index, piece in pieces.items():
        place = layer.lora_B.data.split(rows)[index][:, index * rank : (index + 1) * rank]
        place.copy_(_own_share(layer, piece, rows[index]))


def _whole_rows(layer: Any, total: int) -> list[int]:
    """Of each part, over all workers. vLLM counts a key head once for each worker that holds it."""
    first, *rest = getattr(layer, "output_sizes", [total])
    return [first, *(size // getattr(layer, "num_kv_head_replicas", 1) for size in rest)]


def _own_share(layer: Any, whole: Tensor, rows: int) -> Tensor:
    """This worker's `rows`. If there are fewer shares than workers, neighbours have the same."""
    shares = whole.split(rows)
    return shares[layer.tp_rank * len(shares) // layer.tp_size]
