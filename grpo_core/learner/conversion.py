"""Moving weights between a `Policy` and Hugging Face's layout. The two differ in names only."""

from collections.abc import Iterator
from itertools import groupby

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig

from grpo_core.errors import InputError
from grpo_core.learner.lora import first_value, is_adapter, merged
from grpo_core.learner.policy import CHECKPOINTED, Policy
from grpo_core.learner.shards import load_shards
from grpo_core.models.families import Family
from grpo_core.models.source import ModelSource

_ROOT_MODULES = {"embeddings": "model.embed_tokens", "lm_head.norm": "model.norm", "lm_head.w_out": "lm_head"}
_BLOCK_MODULES = {
    "attention.w_q": "self_attn.q_proj",
    "attention.w_k": "self_attn.k_proj",
    "attention.w_v": "self_attn.v_proj",
    "attention.w_out": "self_attn.o_proj",
    "attention.q_norm": "self_attn.q_norm",
    "attention.k_norm": "self_attn.k_norm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
}
_NORMS_BEFORE = {"attention_norm": "input_layernorm", "feed_forward_norm": "post_attention_layernorm"}
_NORMS_AFTER = {
    "attention_norm": "post_attention_layernorm",
    "feed_forward_norm": "post_feedforward_layernorm",
}


def hf_name(name: str, family: Family) -> str:
    module, _, leaf = name.replace(f"{CHECKPOINTED}.", "").rpartition(".")
    if module in _ROOT_MODULES:
        return f"{_ROOT_MODULES[module]}.{leaf}"
    _, layer, inner = module.split(".", 2)
    block_modules = _BLOCK_MODULES | (_NORMS_AFTER if family.norm_after else _NORMS_BEFORE)
    return f"model.layers.{layer}.{block_modules[inner]}.{leaf}"


def hf_parameters(policy: Policy) -> dict[str, nn.Parameter]:
    """Every parameter under its Hugging Face name, in order. A tied head appears once, as the embedding."""
    return {hf_name(name, policy.family): parameter for name, parameter in policy.named_parameters()}


@torch.no_grad()
def load_pretrained(policy: Policy, source: ModelSource, seed: int = 0) -> None:
    """One tensor at a time, each rank keeping its shard. `seed` draws any adapters."""
    files = source.weight_files()
    for name, parameter in hf_parameters(policy).items():
        if is_adapter(name):
            tensor = first_value(name, parameter.shape, seed)
        else:
            with safe_open(files[name], "pt") as file:
                tensor = file.get_tensor(name)
        tensor = tensor.to(parameter.device, parameter.dtype)
        if isinstance(parameter, DTensor):
            tensor = distribute_tensor(
                tensor, parameter.device_mesh, parameter.placements, src_data_rank=None
            )
        parameter.copy_(tensor)


def gather_weights(policy: Policy, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Whole tensors with any adapters merged in, one at a time. Every rank must run this to the end."""
    parameters = hf_parameters(policy)

    def whole(name: str, dtype: torch.dtype) -> Tensor:
        tensor = parameters[name].detach().to(dtype)
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    for name, parameter in parameters.items():
        module = name.removesuffix(".weight")
        if f"{module}.lora_A" in parameters:
            a, b = (whole(f"{module}.lora_{factor}", torch.float32) for factor in "AB")
            yield name, merged(whole(name, parameter.dtype), a, b, policy.adapters[0].scale).to(dtype)
        elif not is_adapter(name):
            yield name, whole(name, dtype)


def checkpoint_weights(
    config: PreTrainedConfig, url: str, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """The same from a checkpoint, with no process group, and a block's worth in memory at a time."""
    policy = Policy(config)
    names = dict(zip(dict(policy.named_parameters()), hf_parameters(policy), strict=True))
    for _, block in groupby(names, key=lambda name: name.split(".")[:2]):
        tensors = {name: torch.empty(policy.get_parameter(name).shape) for name in block}
        load_shards({"model": tensors}, url, alone=True)
        yield from ((names[name], tensor.to(dtype)) for name, tensor in tensors.items())


def check_round_trip(source: ModelSource) -> None:
    """Prove, with no weights in memory, that the model will load now and export after training."""
    config = source.hf_config()
    ours = {name: tuple(parameter.shape) for name, parameter in hf_parameters(Policy(config)).items()}
    with torch.device("meta"):
        hf_model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    theirs = {name: tuple(parameter.shape) for name, parameter in hf_model.named_parameters()}
    if differing := sorted({name for name, _ in ours.items() ^ theirs.items()}):
        raise InputError(
            f"The model {source.name} could not be exported: OLMo-core differs in {differing[0]}."
        )

    files = source.weight_files()
    for name, shape in ours.items():
        if name not in files:
            raise InputError(f"The weights of {source.name} lack {name}.")
        with safe_open(files[name], "pt") as file:
            if (stored := tuple(file.get_slice(name).get_shape())) != shape:
                raise InputError(
                    f"In {source.name}, {name} has shape {stored}, but config.json gives {shape}."
                )
