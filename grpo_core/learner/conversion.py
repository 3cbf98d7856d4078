"""Moving weights between a `Policy` and Hugging Face's layout."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import AutoModelForCausalLM

from grpo_core.common.errors import InputError
from grpo_core.config import RunConfig
from grpo_core.config.hardware import LearnerConfig
from grpo_core.learner.backends.catalogue import backend_for
from grpo_core.learner.backends.interface import Policy
from grpo_core.learner.four_bit import four_bit_layers, keep_in_four_bits
from grpo_core.learner.lora import LoraLinear, adapter_path, first_value, is_adapter, merged
from grpo_core.learner.sharded_tensors import whole
from grpo_core.learner.shards import load_blocks
from grpo_core.models.four_bit import dequantise
from grpo_core.models.peft_adapter import factor_key
from grpo_core.models.source import ModelSource
from grpo_core.models.stored_weights import DequantisedWeights
from grpo_core.models.tensor_names import tensor_in


def hf_parameters(policy: Policy) -> dict[str, nn.Parameter]:
    """Every parameter under its Hugging Face name, in order. A tied head appears once, as the embedding."""
    return {policy.hf_name(name): parameter for name, parameter in policy.named_parameters()}


def open_weights(policy: Policy, source: ModelSource) -> DequantisedWeights:
    return DequantisedWeights(policy.stored_weights(source))


def follow_source(policy: Policy, source: ModelSource) -> None:
    """Gives a LoRA policy on the meta device room for any adapter and 4-bit matrices that it starts from."""
    stored = open_weights(policy, source)
    for path, layer in policy.named_modules():
        if source.keeps_adapter and isinstance(layer, LoraLinear):
            layer.keep_start()
        if isinstance(layer, nn.Linear) and (groups := stored.groups(policy.hf_name(f"{path}.weight"))):
            keep_in_four_bits(layer, groups)


@torch.no_grad()
def load_pretrained(
    policy: Policy, source: ModelSource, seed: int = 0, masters: Mapping[str, Tensor] | None = None
) -> None:
    """One tensor at a time, each rank keeping its shard. `seed` draws any adapters that are new.

    `masters`, named as in a checkpoint, get the values unrounded.
    """
    masters = {policy.hf_name(name): master for name, master in (masters or {}).items()}
    stored, adapter = open_weights(policy, source), source.adapter() if source.keeps_adapter else None

    def value(name: str, shape: torch.Size) -> Tensor:
        if not is_adapter(name):
            return stored.read(name)
        return adapter.read(name.replace(".start_", ".lora_")) if adapter else first_value(name, shape, seed)

    for name, buffer in policy.stored_buffers().items():
        if stored.shape(name) is not None:  # as in transformers, one that the files lack keeps its value
            buffer.copy_(stored.read(name))
    for name, layer in four_bit_layers(policy):
        for buffer, tensor in zip(layer.matrix(), stored.read_packed(policy.hf_name(name)), strict=True):
            buffer.copy_(tensor)
    for name, parameter in hf_parameters(policy).items():
        tensor = value(name, parameter.shape)
        if masters.get(name, parameter) is not parameter:
            masters[name].copy_(tensor)
        tensor = tensor.to(parameter.device, parameter.dtype)
        if isinstance(parameter, DTensor):
            tensor = distribute_tensor(
                tensor, parameter.device_mesh, parameter.placements, src_data_rank=None
            )
        parameter.copy_(tensor)


def gather_weights(
    policy: Policy,
    dtype: torch.dtype,
    masters: Mapping[str, Tensor] | None = None,
    device: torch.device | None = None,
) -> Iterator[tuple[str, Tensor]]:
    """Whole tensors with any adapters merged in, one at a time. Every rank must run this to the end.

    The adapters are taken from `masters`, which are named as in a checkpoint. They are merged on `device`,
    or wherever the frozen matrix lies.
    """
    parameters: dict[str, Tensor] = {**hf_parameters(policy)}
    parameters |= {policy.hf_name(name): m for name, m in (masters or {}).items() if is_adapter(name)}

    def with_adapter(name: str, weight: Tensor) -> Tensor:
        if f"{(module := adapter_path(name))}.lora_A" not in parameters:
            return weight.to(dtype)
        weight = weight.to(device or weight.device)
        a, b = (whole(parameters[f"{module}.lora_{x}"].detach().float()).to(weight.device) for x in "AB")
        return merged(weight, a, b, policy.adapters[0].scale).to(dtype)

    for name, parameter in parameters.items():
        if not is_adapter(name):  # weights that are trained are rounded first, so that less is gathered
            own = parameter.detach() if policy.adapters else parameter.detach().to(dtype)
            yield name, with_adapter(name, whole(own))
    for path, layer in four_bit_layers(policy):
        yield (name := policy.hf_name(path)), with_adapter(name, dequantise(*layer.matrix()))


def gather_adapters(policy: Policy, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """The factors alone, with the scale in B. Every rank must run this to the end."""
    for name, factor in policy.trained().items():
        scale = policy.adapters[0].scale if name.endswith("B") else 1
        yield policy.hf_name(name), (whole(factor.detach()) * scale).to(dtype)


def checkpoint_weights(policy: Policy, url: str, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """The same from a checkpoint, with no process group, and a block's worth in memory at a time."""
    for block in load_blocks(policy, url):
        yield from ((policy.hf_name(name), tensor.to(dtype)) for name, tensor in block.items())


def check_loads(policy: Policy, source: ModelSource) -> None:
    """Prove, with no weights in memory, that the files hold every parameter."""
    stored = open_weights(policy, source)
    for name, parameter in hf_parameters(policy).items():
        if (found := stored.shape(name)) is None:
            raise InputError(f"The weights of {source.name} lack {name}.")
        if found != (shape := tuple(parameter.shape)):
            raise InputError(f"In {source.name}, {name} has shape {found}, but config.json gives {shape}.")


def check_continues(config: RunConfig, source: ModelSource) -> None:
    """Prove that the adapter of `source` has exactly the factors that these settings train."""
    policy, adapter = backend_for(source.hf_config(), config.learners).build(), source.adapter()
    matrices = {name.removesuffix(".weight"): tuple(p.shape) for name, p in hf_parameters(policy).items()}
    adapter.check_fits({path: shape for path, shape in matrices.items() if len(shape) == 2})
    policy.add_lora(config.optimizer)
    ours = {factor_key(policy.hf_name(name)) for name in policy.trained()}
    if odd := min(ours ^ adapter.shapes.keys(), default=None):
        raise InputError(
            f"The adapter {source.name} {'lacks' if odd in ours else 'has'} {odd}, but use_peft adapts the "
            "same matrices of every block, and nothing else. Without use_peft, it is merged into its base."
        )


def check_round_trip(source: ModelSource) -> None:
    """Prove that OLMo-core's model will load now, and export after training."""
    config = source.hf_config()
    policy = backend_for(config, LearnerConfig(learner_backend="olmo_core")).build()
    check_loads(policy, source)
    ours = {name: tuple(parameter.shape) for name, parameter in hf_parameters(policy).items()}
    try:
        with torch.device("meta"):
            hf_model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except Exception as error:  # a model class may reject its config with any exception
        raise InputError(f"transformers refuses the config.json of {source.name}: {error}") from error
    try:
        is_same = all(tensor_in(hf_model, name).shape == shape for name, shape in ours.items())
    except AttributeError:
        is_same = False
    if not is_same or sum(map(math.prod, ours.values())) != hf_model.num_parameters():
        raise InputError(f"The model {source.name} could not be exported: the learner's has other tensors.")
