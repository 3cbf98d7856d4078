"""The part of our engine that runs inside vLLM's worker processes."""

from functools import cached_property
from typing import Any

import torch

from grpo_core.weights.transports import WeightReceiver


class WorkerExtension:
    """vLLM mixes this into its worker class, which has the attributes below."""

    device: torch.device
    rank: int
    model_runner: Any

    @cached_property
    def _weight_receiver(self) -> WeightReceiver:
        return WeightReceiver(self.model_runner.get_model().load_weights, self.device, self.rank)

    def answer(self) -> None:
        """A sign of life."""

    def receive_weights(self, message: bytes) -> None:
        """`load_weights` copies into the live tensors, so compiled code and CUDA graphs stay valid."""
        with torch.no_grad():
            self._weight_receiver.handle(message)
