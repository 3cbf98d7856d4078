"""The shape of any architecture, counted on the meta device."""

from collections import Counter
from typing import Any

from transformers import PreTrainedConfig

from grpo_core.models.architecture import (
    block_matrices,
    blocks_of,
    experts_by_layer,
    experts_per_token,
    text_model,
)
from grpo_core.models.four_bit import unsuited_layers
from grpo_core.models.quantising import has_whole_groups
from grpo_core.models.shape import ModelShape, Routing

STATE_PER_WIDTH = 256  # values of a recurrent layer's state; Mamba 2 has 128 for each of twice its width


def measured_shape(hf: PreTrainedConfig) -> ModelShape:
    """The counts of parameters are exact, and leave out other towers. The rest are estimates."""
    model, text = text_model(hf), hf.get_text_config()
    blocks, experts, chosen = blocks_of(model), experts_by_layer(model), experts_per_token(hf)
    vocabulary, width = model.get_input_embeddings().weight.shape
    in_blocks = [sum(parameter.numel() for parameter in block.parameters()) for block in blocks]

    def size(name: str, default: int) -> int:
        value: Any = vars(text).get(text.attribute_map.get(name, name))
        return value if isinstance(value, int) and value > 0 else default

    heads = size("num_attention_heads", 1)
    key_heads, mlp = size("num_key_value_heads", heads), size("intermediate_size", 4 * width)
    adapter_widths: Counter[str] = Counter()
    activations = 0
    matrices = block_matrices(model)
    for path, matrix in matrices.items():
        is_stack, sides = matrix.ndim == 3, sum(matrix.shape[-2:])
        adapter_widths[path.rpartition(".")[2]] += sides * (len(matrix) if is_stack else 1)
        activations += sides * (2 * chosen if is_stack else 1)  # experts are not compiled, so keep more
    activations = max(activations, 16 * width * len(blocks))
    count = max((module.num_experts for module in experts.values()), default=0)
    only_attends = set(getattr(text, "layer_types", None) or [None]) <= {"attention", "full_attention"}
    is_recurrent = model._is_stateful and not only_attends
    is_suited = not unsuited_layers({name: parameter.shape for name, parameter in model.named_parameters()})
    return ModelShape(
        vocabulary,
        model.num_parameters(),
        model.num_parameters() - sum(in_blocks),
        activations,
        2 * len(blocks) * key_heads * size("head_dim", width // heads),
        dict(adapter_widths),
        len(blocks),
        width,
        4 * len(blocks) * width * STATE_PER_WIDTH if is_recurrent else 0,
        {
            "num_attention_heads": heads,
            "num_key_value_heads": key_heads,
            "intermediate_size": size("moe_intermediate_size", mlp),
        },
        in_olmo_core=False,
        block_parameters=max(in_blocks),
        is_mixture=bool(experts) or any("Expert" in type(module).__name__ for module in model.modules()),
        routing=Routing(len(blocks), chosen, count) if count and chosen else None,
        takes_four_bits=is_suited
        and has_whole_groups(hf, (matrix.shape[-1] for matrix in matrices.values())),
    )
