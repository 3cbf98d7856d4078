"""Moving weights between a `Policy` and Hugging Face's layout."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import AutoModelForCausalLM

from grpo_core.common.errors import InputError
from grpo_core.config.hardware import LearnerConfig
from grpo_core.learner.backends.catalogue import backend_for
from grpo_core.learner.backends.interface import Policy
from grpo_core.learner.lora import adapter_path, first_value, is_adapter, merged
from grpo_core.learner.shards import load_blocks
from grpo_core.models.source import ModelSource
from grpo_core.models.tensor_names import tensor_in


def hf_parameters(policy: Policy) -> dict[str, nn.Parameter]:
    """Every parameter under its Hugging Face name, in order. A tied head appears once, as the embedding."""
    return {policy.hf_name(name): parameter for name, parameter in policy.named_parameters()}


@torch.no_grad()
def load_pretrained(
    policy: Policy, source: ModelSource, seed: int = 0, masters: Mapping[str, Tensor] | None = None
) -> None:
    """One tensor at a time, each rank keeping its shard. `seed` draws any adapters.

    `masters`, named as in a checkpoint, get the values unrounded.
    """
    masters = {policy.hf_name(name): master for name, master in (masters or {}).items()}
    stored = policy.stored_weights(source)
    for name, buffer in policy.stored_buffers().items():
        if (
            stored.shape(name) is not None
        ):  # as in transformers, one that the files lack keeps its first value
            buffer.copy_(stored.read(name))
    for name, parameter in hf_parameters(policy).items():
        tensor = first_value(name, parameter.shape, seed) if is_adapter(name) else stored.read(name)
        if masters.get(name, parameter) is not parameter:
            masters[name].copy_(tensor)
        tensor = tensor.to(parameter.device, parameter.dtype)
        if isinstance(parameter, DTensor):
            tensor = distribute_tensor(
                tensor, parameter.device_mesh, parameter.placements, src_data_rank=None
            )
        parameter.copy_(tensor)


def gather_weights(
    policy: Policy, dtype: torch.dtype, masters: Mapping[str, Tensor] | None = None
) -> Iterator[tuple[str, Tensor]]:
    """Whole tensors with any adapters merged in, one at a time. Every rank must run this to the end.

    The adapters are taken from `masters`, which are named as in a checkpoint.
    """
    parameters: dict[str, Tensor] = {**hf_parameters(policy)}
    parameters |= {policy.hf_name(name): m for name, m in (masters or {}).items() if is_adapter(name)}

    def whole(name: str, dtype: torch.dtype) -> Tensor:
        tensor = parameters[name].detach().to(dtype)
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    for name, parameter in parameters.items():
        module = adapter_path(name)
        if f"{module}.lora_A" in parameters:
            a, b = (whole(f"{module}.lora_{factor}", torch.float32) for factor in "AB")
            base = whole(name, parameter.dtype)
            yield name, merged(base, a.to(base.device), b.to(base.device), policy.adapters[0].scale).to(dtype)
        elif not is_adapter(name):
            yield name, whole(name, dtype)


def checkpoint_weights(policy: Policy, url: str, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """The same from a checkpoint, with no process group, and a block's worth in memory at a time."""
    for block in load_blocks(policy, url):
        yield from ((policy.hf_name(name), tensor.to(dtype)) for name, tensor in block.items())


def check_loads(policy: Policy, source: ModelSource) -> None:
    """Prove, with no weights in memory, that the files hold every parameter."""
    stored = policy.stored_weights(source)
    for name, parameter in hf_parameters(policy).items():
        if (found := stored.shape(name)) is None:
            raise InputError(f"The weights of {source.name} lack {name}.")
        if found != (shape := tuple(parameter.shape)):
            raise InputError(f"In {source.name}, {name} has shape {found}, but config.json gives {shape}.")


def check_round_trip(source: ModelSource) -> None:
    """Prove that OLMo-core's model will load now, and export after training."""
    config = source.hf_config()
    policy = backend_for(config, LearnerConfig(learner_backend="olmo_core")).build()
    check_loads(policy, source)
    ours = {name: tuple(parameter.shape) for name, parameter in hf_parameters(policy).items()}
    with torch.device("meta"):
        hf_model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    try:
        is_same = all(tensor_in(hf_model, name).shape == shape for name, shape in ours.items())
    except AttributeError:
        is_same = False
    if not is_same or sum(map(math.prod, ours.values())) != hf_model.num_parameters():
        raise InputError(f"The model {source.name} could not be exported: the learner's has other tensors.")
