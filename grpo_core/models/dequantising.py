"""A plain bfloat16 copy of an FP8 or MXFP4 model, which the learner, the engines and the exports all open."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grpo_core.models.copies import ModelFiles

if TYPE_CHECKING:
    from torch import Tensor

_SCALES = ("_scale_inv", "_scales", "activation_scale")


def can_dequantise(quantization: Mapping[str, Any]) -> bool:
    return quantization.get("quant_method") in ("fp8", "mxfp4")


def dequantised(files: ModelFiles) -> Path:
    def convert(name: str) -> dict[str, "Tensor"]:
        return {} if name.endswith(_SCALES) else {name.removesuffix("_blocks"): _plain(name, files)}

    return files.copy("dequantise", files.plain_config, convert)


def _plain(name: str, files: ModelFiles) -> "Tensor":
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    read, block = files.read, files.quantization.get("weight_block_size")
    tensor = read(name)
    if name.endswith("_blocks"):
        return convert_moe_packed_tensors(tensor, read(f"{name.removesuffix('_blocks')}_scales"))
    is_fp8 = tensor.is_floating_point() and tensor.itemsize == 1
    if is_fp8 != (f"{name}_scale_inv" in files.places):
        raise ValueError(f"{name} is neither an FP8 tensor with its scales, nor a plain one")
    if not is_fp8:
        return tensor
    scales = read(f"{name}_scale_inv")
    scales = scales.float() if scales.is_floating_point() else (scales.float() - 127).exp2()
    if block:  # the last block of each side may be cut short
        rows, columns = tensor.shape[-2:]
        scales = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :rows, :columns]
    return (tensor.float() * scales).bfloat16()
