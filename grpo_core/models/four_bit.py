"""The one format of 4-bit weights: compressed-tensors' W4A16, which it also calls pack-quantized.

A matrix has N rows of K values, and each row has G groups. A value is its group's scale times the
distance of its code from the group's zero point. In place of `weight`, the files hold:

| Tensor              | Shape    | Content                                                         |
|---------------------|----------|-----------------------------------------------------------------|
| `weight_packed`     | N, K / 8 | Eight codes of 0 to 15 in each int32, the first in its low bits |
| `weight_scale`      | N, G     |                                                                 |
| `weight_zero_point` | N / 8, G | Packed in the same way. Without it, every zero point is 8.      |
| `weight_shape`      | 2        | N and K                                                         |
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from grpo_core.common.errors import InputError
from grpo_core.models.copies import ModelFiles
from grpo_core.models.dequantising import can_dequantise

if TYPE_CHECKING:
    import torch
    from torch import Tensor

PACKED = ".weight_packed"
PARTS = (PACKED, ".weight_scale", ".weight_zero_point", ".weight_shape")
_KERNEL_GROUP_SIZES = (32, 64, 128, -1, None)  # that vLLM takes on every GPU; the last two mean a whole row
_BLOCK = r"(model\.|language_model\.){1,2}layers\.\d+\."
_LINEAR = r"(self_attn\.(q|k|v|o|qkv)|mlp\.(gate|up|down|gate_up))_proj"


def is_block_linear(module: str) -> bool:
    """One of the text model's that vLLM can give an adapter, by its path in the files."""
    return re.fullmatch(_BLOCK + _LINEAR, module) is not None


def is_four_bit(quantization: Mapping[str, Any]) -> bool:
    """In this format, or in one that can be repacked into it with every value kept."""
    return bool(quantization) and not _unusable(quantization)


def is_w4a16(quantization: Mapping[str, Any]) -> bool:
    return is_four_bit(quantization) and quantization["quant_method"] == "compressed-tensors"


def check_quantization(name: str, quantization: Mapping[str, Any]) -> None:
    """That weights which are stored in this way can be trained on, or given an adapter."""
    if quantization and not can_dequantise(quantization) and (found := _unusable(quantization)):
        raise InputError(
            f"The model {name} is quantised with {found}. Use its full-precision version, with "
            "--load_in_4bit if memory is short, or one in fp8, mxfp4, W4A16, AWQ or GPTQ."
        )


def check_loaded_in_four_bits(name: str, load_in_4bit: bool, is_adapter: bool, use_peft: bool) -> None:
    """For a model in 4 bits, or an adapter on one. Without `use_peft` that is merged into a plain copy."""
    if not load_in_4bit and (use_peft or not is_adapter):
        what = "was trained on a 4-bit base" if is_adapter else "is quantised to 4 bits"
        raise InputError(f"The model {name} {what}, so it needs --load_in_4bit and --use_peft.")


def _unusable(quantization: Mapping[str, Any]) -> str | None:
    """What keeps it from being read as this format."""
    method = quantization.get("quant_method", "bitsandbytes")  # whose early files do not name it
    if method == "awq":
        allowed: dict[str, tuple[Any, ...]] = {"version": ("gemm", "GEMM", None), "zero_point": (True, None)}
    elif method == "gptq":
        allowed = {"sym": (True, None), "desc_act": (False, None), "dynamic": (None, {})}
        allowed |= {"checkpoint_format": ("gptq", "gptq_v2", None)}
    elif method == "compressed-tensors":
        return _unusable_scheme(quantization)
    else:
        return str(method)
    return _first_outside(method, quantization, {"bits": (4,), "group_size": _KERNEL_GROUP_SIZES} | allowed)


def _unusable_scheme(quantization: Mapping[str, Any]) -> str | None:
    absent: tuple[Any, ...] = (None, {})
    of_model: dict[str, tuple[Any, ...]] = {"format": ("pack-quantized",)}
    of_model |= dict.fromkeys(("kv_cache_scheme", "sparsity_config", "transform_config"), absent)
    of_weights: dict[str, tuple[Any, ...]] = {"num_bits": (4,), "type": ("int", None)}
    of_weights |= {"group_size": _KERNEL_GROUP_SIZES, "actorder": (None, False, "static", "weight")}
    checks = [(quantization, of_model)]
    for scheme in (quantization.get("config_groups") or {}).values():
        checks.append((scheme, dict.fromkeys(("input_activations", "output_activations"), absent)))
        checks.append((scheme.get("weights") or {}, of_weights))
    return next(filter(None, (_first_outside("compressed-tensors", *check) for check in checks)), None)


def _first_outside(
    method: str, given: Mapping[str, Any], allowed: Mapping[str, tuple[Any, ...]]
) -> str | None:
    key = next((key for key, values in allowed.items() if given.get(key) not in values), None)
    return key and f"{method} whose {key} is {given.get(key)!r:.60}"


def unsuited_layers(shapes: Mapping[str, Sequence[int]]) -> str | None:
    """An engine cannot merge an adapter into 4 bits, so it must be able to keep one beside every matrix."""
    modules = {tensor.rpartition(".")[0] for tensor, shape in shapes.items() if len(shape) > 1}
    packed = {tensor.rpartition(".")[0] for tensor in shapes if tensor.endswith((PACKED, ".qweight"))}
    in_blocks = {module for module in modules if re.match(_BLOCK, module)}
    if others := [module for module in sorted(in_blocks | packed) if not is_block_linear(module)]:
        return f"has {others[0]}"
    return None if in_blocks else "names its layers otherwise"


def check_layers(name: str, shapes: Mapping[str, Sequence[int]]) -> None:
    if found := unsuited_layers(shapes):
        raise InputError(
            f"--load_in_4bit takes dense models with the matrices of Llama or Phi-3, but {name} {found}."
        )


def zero_points(packed_zeros: "Tensor | None", scales_NG: "Tensor") -> "Tensor":
    """`zeros_NG`, from the tensor `weight_zero_point`."""
    import torch

    if packed_zeros is None:
        return torch.full_like(scales_NG, 8, dtype=torch.uint8)
    return _codes(packed_zeros.T.contiguous()).T[: len(scales_NG)].contiguous()


def dequantise(packed: "Tensor", scales_NG: "Tensor", zeros_NG: "Tensor") -> "Tensor":
    """`weight_NK`, in the dtype of the scales. Unlike the library's function, it compiles to one kernel."""
    codes = _codes(packed).view(*scales_NG.shape, -1).to(scales_NG.dtype)
    return ((codes - zeros_NG[..., None]) * scales_NG[..., None]).flatten(1)


def _codes(packed: "Tensor") -> "Tensor":
    """A byte for each code, along the last dimension."""
    import torch

    shifts = torch.arange(0, 8, 4, dtype=torch.uint8, device=packed.device)
    return ((packed.view(torch.uint8)[..., None] >> shifts) & 15).flatten(-2)


def packed_matrix(
    module: str, read: Callable[[str], "Tensor"], has: Callable[[str], bool], dtype: "torch.dtype | None"
) -> tuple["Tensor", "Tensor", "Tensor"]:
    """The arguments of `dequantise` for a linear layer, from a model's files. `dtype` is for the scales."""
    scales_NG, zeros = read(f"{module}.weight_scale"), f"{module}.weight_zero_point"
    zeros_NG = zero_points(read(zeros) if has(zeros) else None, scales_NG)
    return read(module + PACKED), scales_NG.to(dtype or scales_NG.dtype), zeros_NG


def plain_tensors(files: ModelFiles, name: str, dtype: "torch.dtype | None" = None) -> dict[str, "Tensor"]:
    """What a model that is not quantised holds in place of this stored tensor."""
    if not name.endswith(PACKED):
        return {} if name.endswith(PARTS) else {name: files.read(name)}
    module = name.removesuffix(PACKED)
    return {
        f"{module}.weight": dequantise(*packed_matrix(module, files.read, files.places.__contains__, dtype))
    }
