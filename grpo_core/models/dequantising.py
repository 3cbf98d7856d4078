"""A plain bfloat16 copy of an FP8 or MXFP4 model, which the learner, the engines and the exports all open."""

import hashlib
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock
from safetensors import safe_open

from grpo_core.common.caches import cache_root
from grpo_core.common.errors import RunError

if TYPE_CHECKING:
    from torch import Tensor

LOCK_SECONDS = 2 * 3600
_INDEX = "model.safetensors.index.json"
_SCALES = ("_scale_inv", "_scales", "activation_scale")


def can_dequantise(quantization: Mapping[str, Any]) -> bool:
    return quantization.get("quant_method") in ("fp8", "mxfp4")


def dequantised(folder: Path, config: dict[str, Any], files: dict[str, Path]) -> Path:
    """Made once on each machine. `files` gives the file that holds each tensor."""
    stamps = sorted((str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in set(files.values()))
    key = hashlib.sha256(repr(("dequantised", config, stamps)).encode()).hexdigest()
    copy = cache_root().with_name("models") / key[:32]
    if copy.exists():
        return copy
    try:
        copy.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(copy.with_suffix(".lock"), timeout=LOCK_SECONDS):
            if not copy.exists():
                shutil.rmtree(scratch := copy.with_suffix(".partial"), ignore_errors=True)
                _write(folder, config, files, scratch)
                scratch.rename(copy)
    except (OSError, ValueError) as error:
        raise RunError(f"Could not dequantise {folder} into {copy.parent}: {error}") from error
    return copy


def _write(folder: Path, config: dict[str, Any], files: dict[str, Path], copy: Path) -> None:
    """One file's tensors are in memory at a time."""
    from safetensors.torch import save_file

    copy.mkdir()
    block = config["quantization_config"].get("weight_block_size")
    weight_map: dict[str, str] = {}
    for path in set(files.values()):
        names = [name for name in files if files[name] == path and not name.endswith(_SCALES)]
        tensors = {name.removesuffix("_blocks"): _plain(name, files, block) for name in names}
        save_file(tensors, copy / path.name, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(tensors, path.name)
    (copy / _INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    plain_config = {name: value for name, value in config.items() if name != "quantization_config"}
    (copy / "config.json").write_text(json.dumps(plain_config, indent=2))
    for path in folder.absolute().iterdir():
        if path.suffix != ".safetensors" and not (copy / path.name).exists():
            (copy / path.name).symlink_to(path)


def _plain(name: str, files: dict[str, Path], block: list[int] | None) -> "Tensor":
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def read(name: str) -> "Tensor":
        with safe_open(files[name], "pt") as file:
            return file.get_tensor(name)

    tensor = read(name)
    if name.endswith("_blocks"):
        return convert_moe_packed_tensors(tensor, read(f"{name.removesuffix('_blocks')}_scales"))
    is_fp8 = tensor.is_floating_point() and tensor.itemsize == 1
    if is_fp8 != (f"{name}_scale_inv" in files):
        raise ValueError(f"{name} is neither an FP8 tensor with its scales, nor a plain one")
    if not is_fp8:
        return tensor
    scales = read(f"{name}_scale_inv")
    scales = scales.float() if scales.is_floating_point() else (scales.float() - 127).exp2()
    if block:  # the last block of each side may be cut short
        rows, columns = tensor.shape[-2:]
        scales = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :rows, :columns]
    return (tensor.float() * scales).bfloat16()
