"""Keeping two trainers' runs comparable: each side has caches of its own, and each result names its card."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

from huggingface_hub.constants import HF_HOME

_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT", "CUDA_CACHE_PATH")


def own_caches(scratch: Path, side: str) -> tuple[dict[str, str], dict[str, Any]]:
    """The variables for a run, and the labels for its result. A side's first run in `scratch` is cold.

    Python's bytecode and downloaded models are shared, as both are there before a user's first run.
    """
    folder = scratch / "caches" / side
    labels = {"cold": not folder.exists(), "gpu": ask_gpu("name,uuid") if has_gpu() else None}
    folder.mkdir(parents=True, exist_ok=True)
    variables = {name: str(folder / name.lower()) for name in _CACHES}
    return os.environ | variables | {"XDG_CACHE_HOME": str(folder), "HF_HOME": HF_HOME}, labels


def has_gpu() -> bool:
    return shutil.which("nvidia-smi") is not None


def ask_gpu(figures: str) -> str:
    query = ["nvidia-smi", "--id=0", f"--query-gpu={figures}", "--format=csv,noheader,nounits"]
    return subprocess.run(query, check=True, capture_output=True, text=True).stdout.strip()
