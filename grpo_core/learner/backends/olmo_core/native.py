"""Converting a checkpoint that OLMo-core's own trainer wrote to a Hugging Face folder, a block at a time."""

import json
from pathlib import Path
from typing import Any

from olmo_core.nn.hf.config import get_hf_config
from olmo_core.nn.transformer import TransformerConfig
from safetensors.torch import save_file
from transformers import PreTrainedConfig

from grpo_core.common.errors import InputError, RunError
from grpo_core.learner.backends.olmo_core.policy import OlmoPolicy
from grpo_core.learner.shards import load_blocks
from grpo_core.models.families import FAMILIES
from grpo_core.models.source import NATIVE_SHARDS, ModelSource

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


def convert(source: ModelSource, folder: Path) -> None:
    checkpoint = Path(source.name)
    try:
        config = _hf_config(json.loads((checkpoint / "config.json").read_bytes()))
    except Exception as error:  # OLMo-core's configs reject values with many kinds of exception
        raise InputError(
            f"{checkpoint}/config.json does not describe an OLMo 2 or Olmo 3 model "
            f"({type(error).__name__}: {error})."
        ) from error
    tokenizer = source.tokenizer()
    config.update({key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")})
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    policy = OlmoPolicy(config)
    files: dict[str, str] = {}
    try:
        for number, block in enumerate(load_blocks(policy, str(checkpoint / NATIVE_SHARDS)), start=1):
            renamed = {policy.hf_name(name): tensor for name, tensor in block.items()}
            file = f"model-{number:05d}.safetensors"
            save_file(renamed, folder / file, metadata={"format": "pt"})
            files |= dict.fromkeys(renamed, file)
    except RunError as error:
        raise InputError(f"The weights in {checkpoint} cannot be read. {error}") from error
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def _hf_config(experiment: dict[str, Any]) -> PreTrainedConfig:
    model = TransformerConfig.from_dict(_plain(experiment["model"])).build(init_device="meta")
    config = get_hf_config(model)
    config.architectures = [FAMILIES[config.model_type].architecture]
    if "sliding_attention" in config.rope_parameters:  # transformers gives these layers its default
        config.rope_parameters["sliding_attention"]["rope_theta"] = model.blocks["0"].attention.rope.theta
    lengths = (experiment.get("train_module") or {}), (experiment.get("dataset") or {})
    config.max_position_embeddings = lengths[0].get("max_sequence_length") or lengths[1]["sequence_length"]

    ours, theirs = ({name: p.shape for name, p in m.named_parameters()} for m in (OlmoPolicy(config), model))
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
