"""A model's copy in the format of `four_bit.py`, which the learner, the engines and the exports all open."""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grpo_core.common.errors import InputError
from grpo_core.models.copies import ModelFiles
from grpo_core.models.four_bit import PACKED, check_layers, is_block_linear, is_four_bit, is_w4a16

if TYPE_CHECKING:
    from torch import Tensor

GROUP_SIZES = (64, 32)  # the first that divides every row; vLLM's fastest kernel for Hopper does not take 32


def in_four_bits(name: str, files: ModelFiles) -> Path:
    """Full weights are rounded to the nearest code, which needs no data and is the same on any machine."""
    shapes, stored = files.shapes(), files.quantization
    check_layers(name, shapes)
    if is_w4a16(stored):
        return files.folder
    matrices = {tensor.removesuffix(".weight"): shape for tensor, shape in shapes.items() if len(shape) == 2}
    plain = [module for module in matrices if f"{module}.weight" in shapes]
    if stored:
        is_gptq = stored["quant_method"] == "gptq"
        config = quantization_config(stored.get("group_size", 128), plain, symmetric=is_gptq)
        verb, convert = "repack", partial(_from_gptq if is_gptq else _from_awq, files)
    else:
        group_size = _group_size(name, {matrices[module][1] for module in plain if is_block_linear(module)})
        config = quantization_config(group_size, [module for module in plain if not is_block_linear(module)])
        verb, convert = "quantise", partial(_from_full, files, config)
    return files.copy(verb, files.config | {"quantization_config": config}, convert)


def quantization_config(group_size: int, plain: list[str], symmetric: bool = False) -> dict[str, Any]:
    """For config.json. `plain` has the paths of the layers that are not quantised."""
    weights = {"num_bits": 4, "type": "int", "symmetric": symmetric, "group_size": group_size}
    weights["strategy"] = "channel" if group_size == -1 else "group"
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"blocks": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["re:.*lm_head", *sorted(plain)],
    }


def has_whole_groups(hf: Any, widths: Iterable[int]) -> bool:
    """For the model of this config, with rows of these widths. One in 4 bits has its groups already."""
    is_stored_so = is_four_bit(getattr(hf, "quantization_config", None) or {})
    return is_stored_so or not any(width % min(GROUP_SIZES) for width in widths)


def _group_size(name: str, widths: set[int]) -> int:
    for size in GROUP_SIZES:
        if not (odd := [width for width in widths if width % size]):
            return size
    raise InputError(f"--load_in_4bit needs widths that are multiples of {size}, but {name} has {min(odd)}.")


def _from_full(files: ModelFiles, config: Mapping[str, Any], name: str) -> dict[str, "Tensor"]:
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    tensor, module = files.read(name), name.removesuffix(".weight")
    if not is_block_linear(module):
        return {name: tensor}
    scheme = QuantizationScheme.model_validate(config["config_groups"]["blocks"])
    weight_NK = tensor.float()
    groups = weight_NK.unflatten(1, (-1, scheme.weights.group_size))
    scales_NG, zeros_NG = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)
    # The codes are chosen for the scales as they will be stored.
    layer = {"weight": weight_NK, "weight_scale": scales_NG.to(tensor.dtype), "weight_zero_point": zeros_NG}
    parts = PackedQuantizationCompressor.compress(layer, scheme)
    return {f"{module}.{part}": value for part, value in parts.items()}


def _from_awq(files: ModelFiles, name: str) -> dict[str, "Tensor"]:
    from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter

    module, _, leaf = name.rpartition(".")
    if leaf == "qweight":
        parts = (f"{module}.{part}" for part in ("qweight", "qzeros", "scales"))
        return AutoAWQConverter().process({part: files.read(part) for part in parts})
    return {} if leaf in ("qzeros", "scales") else {name: files.read(name)}


def _from_gptq(files: ModelFiles, name: str) -> dict[str, "Tensor"]:
    """Its codes are packed in the same way, and its matrices transposed."""
    import torch

    module, _, leaf = name.rpartition(".")
    if leaf == "g_idx" and (files.read(name).diff() < 0).any():
        raise ValueError(f"{name} reorders the groups, though desc_act is not set")
    if leaf == "qweight":
        packed = files.read(name).T.contiguous()
        return {
            module + PACKED: packed,
            f"{module}.weight_scale": files.read(f"{module}.scales").T.contiguous(),
            f"{module}.weight_shape": torch.tensor([len(packed), 8 * packed.shape[1]]),
        }
    return {} if leaf in ("qzeros", "scales", "g_idx") else {name: files.read(name)}
