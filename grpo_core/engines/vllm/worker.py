"""The part of our engine that runs inside vLLM's worker processes."""

import logging
import os
import traceback
from collections.abc import Iterable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader

from grpo_core.engines.vllm.adapters import AdapterLoader, load_adapters
from grpo_core.engines.vllm.engine import PLAIN_NAMES, REASONS_FILE, WITH_ADAPTERS
from grpo_core.models.source import ModelSource
from grpo_core.models.stored_weights import StoredWeights
from grpo_core.models.tensor_names import CONVOLUTION
from grpo_core.weights.transports import WeightReceiver


class _Reasons(logging.Handler):
    """vLLM logs what stopped a worker, and raises only "see above" in the process that waits."""

    def emit(self, record: logging.LogRecord) -> None:
        path = os.environ.get(REASONS_FILE, "")
        if record.exc_info and os.path.exists(path):
            with open(path, "a") as reasons:
                print(*"".join(traceback.format_exception_only(record.exc_info[1])).split(), file=reasons)


logging.getLogger("vllm").addHandler(_Reasons(logging.ERROR))
register_model_loader(WITH_ADAPTERS)(AdapterLoader)


@register_model_loader(PLAIN_NAMES)
class PlainNamesLoader(DefaultModelLoader):
    """For Olmo-Hybrid, which transformers saves under names and in shapes that vLLM does not take."""

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        with torch.no_grad():
            _load(model, StoredWeights(ModelSource(model_config.model)))


class WorkerExtension:
    """vLLM mixes this into its worker class, which has the attributes below."""

    device: torch.device
    rank: int
    model_runner: Any
    vllm_config: Any

    @cached_property
    def _weight_receiver(self) -> WeightReceiver:
        load = load_adapters if self.vllm_config.load_config.load_format == WITH_ADAPTERS else _load
        return WeightReceiver(partial(load, self.model_runner.get_model()), self.device, self.rank)

    def answer(self) -> None:
        """A sign of life."""

    def receive_weights(self, message: bytes) -> str | None:
        """`load_weights` copies into the live tensors, so compiled code and CUDA graphs stay valid.

        A failure is returned. Were it raised, vLLM would leave the other workers' replies unread, and take
        them for the answers to later calls.
        """
        try:
            with torch.no_grad():
                self._weight_receiver.handle(message)
        except Exception as error:
            traceback.print_exc()
            return f"{type(error).__name__}: {error}"
        return None


def _load(model: Any, weights: Iterable[tuple[str, Tensor]]) -> None:
    def is_left_to_vllm(name: str, tensor: Tensor) -> bool:
        """vLLM 0.26 does not tell the loader of Olmo-Hybrid's fused convolution which part it is given."""
        if parts := CONVOLUTION.fullmatch(name):
            fused = model.get_parameter(f"{parts[1]}.conv1d.weight")
            fused.weight_loader(fused, tensor, "qkv".index(parts[2]))
        return not parts

    model.load_weights(pair for pair in weights if is_left_to_vllm(*pair))
