"""A random model that is written a block at a time and with no GPU, for shapes too large to hold whole."""

import json
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig

from grpo_core.models.copies import INDEX
from grpo_core.models.four_bit import PACKED, is_block_linear
from grpo_core.models.quantising import GROUP_SIZES, quantization_config

DEVIATION = 0.02  # of the weights, as transformers draws them
_CODE_DEVIATION = 4.6  # of a code that is uniform over 0 to 15


def write_random_model(hf: PreTrainedConfig, folder: Path, in_four_bits: bool) -> None:
    """Its weights and config.json. The tokenizer and the generation config are the caller's to add."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(hf, dtype=torch.bfloat16)
    random, weight_map = np.random.default_rng(0), {}
    folder.mkdir(parents=True, exist_ok=True)
    blocks = groupby(model.named_parameters(), key=lambda item: item[0].split(".")[:3])
    for number, (_, block) in enumerate(blocks, start=1):
        tensors: dict[str, Tensor] = {}
        for name, parameter in block:
            tensors |= _random_tensors(name, parameter.shape, in_four_bits, random)
        save_file(tensors, folder / (file := f"model-{number:05d}.safetensors"), metadata={"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    config = json.loads(hf.to_json_string()) | {"architectures": [type(model).__name__], "dtype": "bfloat16"}
    if in_four_bits:
        config["quantization_config"] = quantization_config(GROUP_SIZES[0], [])
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def _random_tensors(
    name: str, shape: torch.Size, in_four_bits: bool, random: np.random.Generator
) -> dict[str, Tensor]:
    def bits(dtype: torch.dtype, *sides: int) -> Tensor:
        size = int(np.prod(sides))
        words = random.bit_generator.random_raw(size * dtype.itemsize // 8 + 1)
        return torch.from_numpy(words).view(dtype)[:size].view(sides)

    if len(shape) == 1:
        return {name: torch.full(shape, float("norm" in name), dtype=torch.bfloat16)}
    if not (is_block_linear(module := name.removesuffix(".weight")) and in_four_bits):
        return {name: bits(torch.int8, *shape).bfloat16().add_(0.5).mul_(DEVIATION * 12**0.5 / 256)}
    rows, groups = shape[0], shape[1] // GROUP_SIZES[0]
    return {
        module + PACKED: bits(torch.int32, rows, shape[1] // 8),
        f"{module}.weight_scale": torch.full(
            (rows, groups), DEVIATION / _CODE_DEVIATION, dtype=torch.bfloat16
        ),
        # Each is 7 or 8, so that the weights have a mean of 0.
        f"{module}.weight_zero_point": (bits(torch.int32, rows // 8, groups) & 0x11111111) + 0x77777777,
        f"{module}.weight_shape": torch.tensor(shape),
    }
