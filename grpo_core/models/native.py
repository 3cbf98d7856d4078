"""A native OLMo-core checkpoint as a Hugging Face folder, which is what engines and exports need.

It is converted once on each machine, a block at a time, into the user's cache.
"""

import hashlib
import json
import shutil
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from grpo_core.common.errors import InputError, RunError
from grpo_core.common.files import cache_root
from grpo_core.models.families import FAMILIES

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

SHARDS = "model_and_optim"
LOCK_SECONDS = 2 * 3600

# Options that change what a model computes but not its parameters, and the values that OLMo 2 and 3 have.
_PLAIN = {
    "embed_scale": (None, 1),
    "clip_qkv": (None,),
    "softmax_scale": (None,),
    "no_global_rope": (None, False),
    "partial_rotary_factor": (None, 1),
    "attention_residual_alpha": (None, 1),
    "feed_forward_residual_alpha": (None, 1),
    "activation": (None, "silu"),
}
_PLAIN_NAMES = {"rope": ("default",), **dict.fromkeys(("layer_norm", "qk_norm"), ("rms", "fused_rms"))}


def is_native(folder: Path) -> bool:
    return (folder / SHARDS).is_dir()


def converted(checkpoint: Path, tokenizer_of: Callable[[str], "PreTrainedTokenizerBase"]) -> Path:
    """Ranks on one machine wait for the first. `tokenizer_of` takes a folder or a Hub id."""
    try:
        described = (checkpoint / "config.json").read_bytes()
        stamps = sorted(
            (f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in (checkpoint / SHARDS).iterdir()
        )
    except OSError as error:
        raise InputError(f"The OLMo-core checkpoint {checkpoint} cannot be read: {error}") from error
    own_tokenizer = [file.read_bytes() for file in sorted(checkpoint.glob("tokenizer/*.j*"))]
    key = hashlib.sha256(repr((str(checkpoint), described, stamps, own_tokenizer)).encode()).hexdigest()
    folder = cache_root().with_name("models") / key[:32]
    if folder.exists():
        return folder
    scratch = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock"), timeout=LOCK_SECONDS):
            if not folder.exists():
                shutil.rmtree(scratch, ignore_errors=True)
                _convert(checkpoint, described, tokenizer_of, scratch)
                scratch.rename(folder)
    except Timeout as error:
        raise RunError(f"Waited {LOCK_SECONDS} s for another process to convert {checkpoint}.") from error
    except OSError as error:
        raise RunError(f"Could not convert {checkpoint} into {folder.parent}: {error}") from error
    return folder


def _convert(checkpoint: Path, described: bytes, tokenizer_of: Callable, folder: Path) -> None:
    try:
        experiment = json.loads(described)
        config = _hf_config(experiment)
    except Exception as error:  # OLMo-core's configs reject values with many kinds of exception
        raise InputError(
            f"{checkpoint}/config.json does not describe an OLMo 2 or Olmo 3 model "
            f"({type(error).__name__}: {error})."
        ) from error
    named = ((experiment.get("dataset") or {}).get("tokenizer") or {}).get("identifier")
    if (checkpoint / "tokenizer").is_dir():
        named = str(checkpoint / "tokenizer")
    if not named:
        raise InputError(f"{checkpoint}/config.json names no tokenizer. Save one in {checkpoint}/tokenizer.")
    tokenizer = tokenizer_of(named)
    config.update({key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")})
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    _write_weights(checkpoint, config, folder)


def _hf_config(experiment: dict[str, Any]) -> "PreTrainedConfig":
    from olmo_core.nn.hf.config import get_hf_config
    from olmo_core.nn.transformer import TransformerConfig

    from grpo_core.learner.policy import Policy

    model = TransformerConfig.from_dict(_plain(experiment["model"])).build(init_device="meta")
    config = get_hf_config(model)
    config.architectures = [FAMILIES[config.model_type].architecture]
    if "sliding_attention" in config.rope_parameters:  # transformers gives these layers its default
        config.rope_parameters["sliding_attention"]["rope_theta"] = model.blocks["0"].attention.rope.theta
    lengths = (experiment.get("train_module") or {}), (experiment.get("dataset") or {})
    config.max_position_embeddings = lengths[0].get("max_sequence_length") or lengths[1]["sequence_length"]

    ours, theirs = ({name: p.shape for name, p in m.named_parameters()} for m in (Policy(config), model))
    if differing := ours.items() ^ theirs.items():
        raise ValueError(f"it differs in {min(name for name, _ in differing)}")
    return config


def _plain(value: Any, parent: str = "") -> Any:
    """The model's config, less the kernels that it was trained with, which need not be installed here."""
    if not isinstance(value, dict):
        return value
    for key, item in value.items():
        allowed = _PLAIN_NAMES.get(parent) if key == "name" else _PLAIN.get(key)
        if allowed and item not in allowed:
            raise ValueError(f"{parent or 'model'}.{key} is {item!r}")
        if key == "_CLASS_" and not str(item).startswith("olmo_core."):  # OLMo-core would import it
            raise ValueError(f"it needs the class {item}")
    kept = {key: _plain(item, key) for key, item in value.items() if key not in ("backend", "use_flash")}
    return kept | {"name": "rms"} if kept.get("name") == "fused_rms" else kept


def _write_weights(checkpoint: Path, config: "PreTrainedConfig", folder: Path) -> None:
    import torch
    from safetensors.torch import save_file

    from grpo_core.learner.conversion import hf_name
    from grpo_core.learner.policy import Policy
    from grpo_core.learner.shards import load_shards

    policy = Policy(config)
    files: dict[str, str] = {}
    blocks = groupby(policy.named_parameters(), key=lambda item: item[0].split(".")[:2])
    for number, (_, block) in enumerate(blocks, start=1):
        tensors = {name: torch.empty(parameter.shape) for name, parameter in block}
        try:
            load_shards({"model": tensors}, str(checkpoint / SHARDS), alone=True)
        except RunError as error:
            raise InputError(f"The weights in {checkpoint} cannot be read. {error}") from error
        renamed = {hf_name(name, policy): tensor for name, tensor in tensors.items()}
        save_file(renamed, folder / (file := f"model-{number:05d}.safetensors"), metadata={"format": "pt"})
        files |= dict.fromkeys(renamed, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
