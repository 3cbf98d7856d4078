"""A model's files with other tensors in them, made once on each machine and kept in its cache."""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock
from safetensors import SafetensorError, safe_open

from grpo_core.common.caches import cache_folder
from grpo_core.common.errors import RunError

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger("grpo")

LOCK_SECONDS = 2 * 3600
INDEX = "model.safetensors.index.json"

Convert = Callable[[str], dict[str, "Tensor"]]
"""From the name of a stored tensor, to those that a copy holds in its place."""


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    config: dict[str, Any]
    places: dict[str, Path]
    """The file that holds each tensor."""

    @property
    def quantization(self) -> dict[str, Any]:
        return self.config.get("quantization_config") or {}

    @property
    def plain_config(self) -> dict[str, Any]:
        return {name: value for name, value in self.config.items() if name != "quantization_config"}

    def read(self, name: str) -> "Tensor":
        with safe_open(self.places[name], "pt") as file:
            return file.get_tensor(name)

    def shapes(self) -> dict[str, list[int]]:
        shapes: dict[str, list[int]] = {}
        for path in sorted(set(self.places.values())):
            with safe_open(path, "pt") as file:
                shapes |= {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        return shapes

    def copy(self, verb: str, config: dict[str, Any], convert: Convert, depends_on: object = None) -> Path:
        """`depends_on` stands for all else that decides what `convert` gives."""
        stamps = [stamp(path) for path in sorted(set(self.places.values()))]
        key = hashlib.sha256(repr((verb, self.config, config, stamps, depends_on)).encode()).hexdigest()
        copy = cache_folder("models") / key[:32]
        if copy.exists():
            return copy
        try:
            copy.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(copy.with_suffix(".lock"), timeout=LOCK_SECONDS):
                if not copy.exists():
                    logger.info("Going to %s the model into %s, once for this machine.", verb, copy)
                    shutil.rmtree(scratch := copy.with_suffix(".partial"), ignore_errors=True)
                    self._write(config, convert, scratch)
                    scratch.rename(copy)
        except (OSError, ValueError, SafetensorError) as error:
            raise RunError(f"Could not {verb} {self.folder} into {copy.parent}: {error}") from error
        return copy

    def _write(self, config: dict[str, Any], convert: Convert, copy: Path) -> None:
        """One file's new tensors are in memory at a time."""
        from safetensors.torch import save_file

        copy.mkdir()
        weight_map: dict[str, str] = {}
        for path in sorted(set(self.places.values())):
            tensors: dict[str, Tensor] = {}
            for name, place in self.places.items():
                if place == path:
                    tensors |= convert(name)
            save_file(tensors, copy / path.name, metadata={"format": "pt"})
            weight_map |= dict.fromkeys(tensors, path.name)
        (copy / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
        (copy / "config.json").write_text(json.dumps(config, indent=2))
        for path in self.folder.absolute().iterdir():
            if path.suffix != ".safetensors" and not (copy / path.name).exists():
                (copy / path.name).symlink_to(path)


def stamp(path: Path) -> tuple[str, int, int]:
    """Changes when the file does."""
    return str(path), path.stat().st_size, path.stat().st_mtime_ns
