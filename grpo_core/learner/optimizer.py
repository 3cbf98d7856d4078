"""The optimiser: float32 master weights, gradients and moments, on the GPU or in host memory.

Where they are kept changes no number, since every update is computed on the learner's own device.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Protocol

import torch
from torch import Tensor, nn

from grpo_core.learner.gradient_sums import GradientSum
from grpo_core.learner.host_memory import zeros_like
from grpo_core.learner.sharded_tensors import local, whole
from grpo_core.planning.memory import STAGED_VALUES, STAGES


@dataclass(frozen=True)
class Slot:
    """What a rule needs of one trained tensor, or of some rows of it."""

    parameter: Tensor
    """What the model computes with."""
    master: Tensor
    """The parameter itself, if that is in float32."""
    moments: dict[str, Tensor]
    """By their names in a checkpoint."""
    gradient: Tensor

    def rows(self, start: int, end: int) -> "Slot":
        """Of this rank's shard."""
        master, gradient = local(self.master)[start:end], local(self.gradient)[start:end]
        parameter = master if self.parameter is self.master else self.parameter[start:end]
        moments = {name: local(moment)[start:end] for name, moment in self.moments.items()}
        return Slot(parameter, master, moments, gradient)


class Rule(Protocol):
    """How gradients move master weights."""

    counts_updates: bool

    def first_moments(self, parameter: Tensor, on_host: bool) -> dict[str, Tensor]: ...

    def batches(self, slots: Sequence[Slot], most_values: float) -> Iterator[list[Slot]]:
        """What to update at once. A rule that needs whole matrices may pass the limit."""

    def update(self, slots: Sequence[Slot], earlier_updates: int, rate: float, decay: float) -> None: ...


def masters_of(parameters: Mapping[str, nn.Parameter], on_host: bool) -> dict[str, Tensor]:
    """Yet to be filled. Under FSDP a parameter is its own master, and FSDP makes the copy that computes."""
    return {
        name: p if p.dtype == torch.float32 else zeros_like(p.detach(), torch.float32, on_host)
        for name, p in parameters.items()
    }


class Optimizer:
    """`rules` gives each parameter's. Under FSDP, `clip` and `step` are collectives."""

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], rules: Mapping[str, Rule], on_host: bool
    ) -> None:
        self._parameters, self._rules, self._on_host = parameters, rules, on_host
        self.masters = masters_of(parameters, on_host)
        self._moments = {
            name: rules[name].first_moments(p.detach(), on_host) for name, p in parameters.items()
        }
        self._updates = torch.zeros(())
        self._sums = {name: GradientSum(p) for name, p in parameters.items() if self.masters[name] is not p}
        self._device = next(iter(parameters.values())).device
        self._streams = [torch.Stream(self._device) for _ in range(STAGES if on_host else 0)]

    def gradients(self) -> dict[str, Tensor]:
        """In float32, and zero for a parameter that no pass has used."""
        return {name: self._gradient(name) for name in self._parameters}

    def _gradient(self, name: str) -> Tensor:
        if name in self._sums:
            return self._sums[name].total()
        parameter = self._parameters[name]
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter.detach())
        return parameter.grad

    def zero_grad(self) -> None:
        for each in self._sums.values():
            each.clear()
        for parameter in self._parameters.values():
            parameter.grad = None

    @torch.no_grad()
    def clip(self, most: float) -> float:
        """Scales the gradient down to this norm, and returns the norm that it had."""
        gradients = list(self.gradients().values())
        norm = whole(torch.nn.utils.get_total_norm(gradients))
        torch._foreach_mul_([local(gradient) for gradient in gradients], (most / (norm + 1e-6)).clamp(max=1))
        return norm.item()

    @torch.no_grad()
    def step(self, rate: float, decay: float) -> None:
        gradients = self.gradients()
        for rule in dict.fromkeys(self._rules.values()):
            slots = [
                Slot(parameter, self.masters[name], self._moments[name], gradients[name])
                for name, parameter in self._parameters.items()
                if self._rules[name] is rule
            ]
            batches = rule.batches(slots, STAGED_VALUES if self._on_host else math.inf)
            for batch in self._staged(batches) if self._on_host else batches:
                rule.update(batch, int(self._updates), rate, decay)
                if cast := [slot for slot in batch if slot.parameter.dtype != torch.float32]:
                    torch._foreach_copy_([slot.parameter for slot in cast], [slot.master for slot in cast])
        self._updates += 1

    def state_dict(self) -> dict[str, Tensor]:
        """Named as torch names a flattened one. Loading into these tensors fills the optimiser's own."""
        state: dict[str, Tensor] = {}
        for name, moments in self._moments.items():
            counter = {"step": self._updates} if self._rules[name].counts_updates else {}
            state |= {f"state.{name}.{key}": value for key, value in (moments | counter).items()}
        return state

    def _staged(self, batches: Iterator[list[Slot]]) -> Iterator[list[Slot]]:
        """Each batch on the device, and then back in host memory.

        Batches take the streams in turn, so one arrives while another is updated and a third leaves.
        """
        device = torch.get_device_module(self._device)
        device.synchronize()
        for batch, stream in zip(batches, cycle(self._streams), strict=False):
            copies: list[tuple[Tensor, Tensor]] = []
            with device.stream(stream):
                yield [self._on_device(slot, copies) for slot in batch]
                for kept, staged in copies:
                    kept.copy_(staged, non_blocking=True)
        device.synchronize()

    def _on_device(self, slot: Slot, copies: list[tuple[Tensor, Tensor]]) -> Slot:
        def fetch(kept: Tensor) -> Tensor:
            copies.append((local(kept), local(kept).to(self._device, non_blocking=True, copy=True)))
            return copies[-1][1]

        master = slot.master if slot.master is slot.parameter else fetch(slot.master)
        return replace(slot, master=master, moments={name: fetch(m) for name, m in slot.moments.items()})
