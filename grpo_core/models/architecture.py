"""transformers' own class for a model, built without weights, and the parts that every architecture has."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, PreTrainedConfig

EXPERT_MATRICES = ("gate_up_proj", "up_proj", "down_proj")  # each a stack, with one matrix for every expert
ROUTERS = ("gate", "router")
CHOSEN_EXPERTS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")
"""What configs call the number of experts that a token goes to."""


def has_towers(hf: PreTrainedConfig) -> bool:
    """Besides its text model, such as one for images."""
    return hf.get_text_config() is not hf


def model_class(hf: PreTrainedConfig) -> Any:
    """None if transformers has no class that generates text from this config."""
    if has_towers(hf) and type(hf) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(hf)]
    return MODEL_FOR_CAUSAL_LM_MAPPING.get(type(hf), None)


def own_attention(hf: PreTrainedConfig) -> str | None:
    """transformers' default kernel, unless that would ignore a soft cap on the scores."""
    return "eager" if getattr(hf.get_text_config(), "attn_logit_softcapping", None) else None


def text_model(hf: PreTrainedConfig, attention: str | None = None) -> Any:
    """In float32 on the meta device, with dropout off and without other towers."""
    hf = copy.deepcopy(hf)
    with torch.device("meta"):
        model = model_class(hf)._from_config(
            hf,
            dtype=torch.float32,
            attn_implementation=attention or own_attention(hf),
            experts_implementation="eager",
        )
    if has_towers(hf):
        _keep_only(model, {model.get_decoder(), model.get_output_embeddings()})
    return model.eval()


def _keep_only(module: nn.Module, kept: set[nn.Module]) -> None:
    for name, child in list(module.named_children()):
        if kept.isdisjoint(child.modules()):
            setattr(module, name, None)
        elif child not in kept:
            _keep_only(child, kept)


def allocate(model: Any, device: torch.device, to_empty: Callable[..., object]) -> None:
    """Gives memory to a model on the meta device, and computes its buffers as `from_pretrained` would.

    `to_empty` is that of the model, or of the FSDP unit that holds it.
    """
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, buffer in list(model.named_buffers()):
        _assign(model, name, torch.zeros_like(buffer, device="cpu"))
    for name, parameter in parameters.items():  # drawing the weights would be slow, and if sharded collective
        _assign(model, name, nn.Parameter(torch.empty(parameter.shape, device="meta")))
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()
    buffers = dict(model.named_buffers())
    for name, parameter in parameters.items():
        _assign(model, name, parameter)
    to_empty(device=device)
    first_names: dict[int, str] = {}
    for name, parameter in parameters.items():  # `to_empty` unties a tied head
        _assign(model, name, model.get_parameter(first_names.setdefault(id(parameter), name)))
    for name, buffer in buffers.items():
        _assign(model, name, buffer.to(device))


def _assign(model: nn.Module, name: str, tensor: Tensor) -> None:
    path, _, leaf = name.rpartition(".")
    setattr(model.get_submodule(path), leaf, tensor)


def blocks_of(model: nn.Module) -> nn.ModuleList:
    """The layers between the embedding and the head."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return max(lists, key=lambda layers: sum(parameter.numel() for parameter in layers.parameters()))


def is_experts(module: nn.Module) -> bool:
    """Whether it holds a layer's experts as stacks of matrices, behind transformers' experts interface."""
    return hasattr(module, "is_transposed") and hasattr(module, "has_gate")


def experts_by_layer(model: nn.Module) -> dict[int, Any]:
    blocks = enumerate(blocks_of(model))
    return {layer: module for layer, block in blocks for module in block.modules() if is_experts(module)}


def experts_per_token(hf: PreTrainedConfig) -> int:
    """0 if the config does not say, or gives its layers different counts."""
    counts = [getattr(hf.get_text_config(), name, None) for name in CHOSEN_EXPERTS]
    counts += [count[0] for count in counts if isinstance(count, list) and len(set(count)) == 1]
    return next((count for count in counts if isinstance(count, int)), 0)


def block_matrices(model: nn.Module) -> dict[str, Tensor]:
    """Those that LoRA can adapt, by the path of their linear layer or stack. Routers are left out."""
    matrices, in_blocks = {}, set(blocks_of(model).modules())
    for path, module in model.named_modules():
        if module not in in_blocks:
            continue
        if type(module) is nn.Linear and set(path.split(".")).isdisjoint(ROUTERS):
            matrices[path] = module.weight
        elif is_experts(module):
            matrices |= {f"{path}.{n}": getattr(module, n) for n in EXPERT_MATRICES if hasattr(module, n)}
    return matrices
