"""AdamW, with its moments in float32 or in 8 bits.

R counts a matrix's rows, G the groups in a row that each share a scale, and K the values in a group.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from grpo_core.learner.host_memory import zeros_like
from grpo_core.learner.optimizer import Slot
from grpo_core.learner.sharded_tensors import local
from grpo_core.planning.memory import STAGED_VALUES

BETAS, EPSILON = (0.9, 0.999), 1e-8
GROUP = 128  # the most 8-bit values that share a scale
# A code is in proportion to a root of its value, so that a group can span four or five orders of magnitude.
_CODES = {"exp_avg": (torch.int8, 2), "exp_avg_sq": (torch.uint8, 4)}
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # whose multiples fall most evenly between whole numbers


class AdamW:
    counts_updates = True

    def first_moments(self, parameter: Tensor, on_host: bool) -> dict[str, Tensor]:
        return {name: zeros_like(parameter, torch.float32, on_host) for name in _CODES}

    def batches(self, slots: Sequence[Slot], most_values: float) -> Iterator[list[Slot]]:
        batch: list[Slot] = []
        values = 0
        for piece in (piece for slot in slots for piece in _pieces(slot, most_values)):
            if batch and values + piece.master.numel() > most_values:
                yield batch
                batch, values = [], 0
            batch.append(piece)
            values += piece.master.numel()
        if batch:
            yield batch

    def update(self, slots: Sequence[Slot], earlier_updates: int, rate: float, decay: float) -> None:
        masters, gradients = [local(slot.master) for slot in slots], [local(slot.gradient) for slot in slots]
        means, squares = ([local(slot.moments[name]) for slot in slots] for name in _CODES)
        counts = list(masters[0].new_full((len(slots),), earlier_updates))
        adamw(
            masters,
            gradients,
            means,
            squares,
            [],
            counts,
            fused=True,
            amsgrad=False,
            beta1=BETAS[0],
            beta2=BETAS[1],
            lr=rate,
            weight_decay=decay,
            eps=EPSILON,
            maximize=False,
        )


class AdamW8bit(AdamW):
    """For tensors of two dimensions or more. A group never spans rows, so any sharding of them will do."""

    def first_moments(self, parameter: Tensor, on_host: bool) -> dict[str, Tensor]:
        one_for_each_group = parameter[..., :: math.gcd(parameter.shape[-1], GROUP)]
        moments = {}
        for name, (dtype, _) in _CODES.items():
            moments[f"{name}_codes"] = zeros_like(parameter, dtype, on_host)
            moments[f"{name}_scales"] = zeros_like(one_for_each_group, torch.float32, on_host)
        return moments

    def batches(self, slots: Sequence[Slot], most_values: float) -> Iterator[list[Slot]]:
        return super().batches(slots, STAGED_VALUES)  # each is decoded to float32

    def update(self, slots: Sequence[Slot], earlier_updates: int, rate: float, decay: float) -> None:
        decoded = [replace(slot, moments={name: _decode(slot, name) for name in _CODES}) for slot in slots]
        super().update(decoded, earlier_updates, rate, decay)
        # Rounding to the nearest code would lose every change of less than half a step, and most are.
        dither = (earlier_updates + 1) * _GOLDEN_RATIO % 1
        for slot, updated in zip(slots, decoded, strict=True):
            for name, moment in updated.moments.items():
                _encode(moment, slot, name, dither)


def _pieces(slot: Slot, most_values: float) -> Iterator[Slot]:
    shard = local(slot.master)
    if shard.ndim == 0:
        yield slot
    elif shard.numel():
        rows = max(int(min(most_values, shard.numel()) // shard[0].numel()), 1)
        yield from (slot.rows(start, start + rows) for start in range(0, len(shard), rows))


def _decode(slot: Slot, name: str) -> Tensor:
    codes, scales_RG = slot.moments[f"{name}_codes"], slot.moments[f"{name}_scales"]
    shares_RGK = codes.view(*scales_RG.shape, -1) / torch.iinfo(codes.dtype).max
    return ((shares_RGK ** _CODES[name][1]).copysign_(shares_RGK) * scales_RG[..., None]).view(codes.shape)


def _encode(moment: Tensor, slot: Slot, name: str, dither: float) -> None:
    codes, scales_RG = slot.moments[f"{name}_codes"], slot.moments[f"{name}_scales"]
    values_RGK, top = moment.view(*scales_RG.shape, -1), torch.iinfo(codes.dtype).max
    sizes_RGK = values_RGK.abs()
    scales_RG.copy_(sizes_RGK.amax(dim=-1))
    shares_RGK = (sizes_RGK / scales_RG[..., None]).nan_to_num_(0) ** (1 / _CODES[name][1])
    # A second moment of 0 under a first one that is not would make a step without bound.
    least = 0 if codes.dtype.is_signed else 1
    codes_RGK = (shares_RGK * top + dither).floor_().clamp_(least, top).copysign_(values_RGK)
    codes.copy_(codes_RGK.view(codes.shape))
