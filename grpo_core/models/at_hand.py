"""What this machine's files say of a model, with no download."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from grpo_core.config.run_config import ModelConfig, RunConfig
from grpo_core.models.families import check_supported
from grpo_core.models.four_bit import check_loaded_in_four_bits, check_quantization, is_four_bit
from grpo_core.models.peft_adapter import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    BASE_QUANTIZATION,
    PeftAdapter,
    check_adapter_config,
)
from grpo_core.models.source import ModelSource


@dataclass(frozen=True)
class ModelAtHand:
    name: str
    """Of the base, if the model is an adapter."""
    config: dict[str, Any]
    """Empty if that is not on this machine."""
    adapter: PeftAdapter | None

    @property
    def quantization(self) -> dict[str, Any]:
        return self.config.get("quantization_config") or {}


def model_at_hand(model: ModelConfig) -> ModelAtHand:
    """Raises InputError for files that are here, and that no run could open."""
    name, adapter = model.model_name_or_path, None
    source = _source_at_hand(name, model.model_revision)
    if source and (described := source.adapter_config()):
        check_adapter_config(name, described)
        adapter = PeftAdapter(name, described, source.own_folder() / ADAPTER_WEIGHTS)
        base = _source_at_hand(name := described["base_model_name_or_path"], described.get("revision"))
        source = replace(source, base=base) if base else None
    if not source:
        return ModelAtHand(name, {}, adapter)
    source.check_has_config()
    return ModelAtHand(name, source.read_json("config.json"), adapter)


def as_the_model_demands(config: RunConfig) -> RunConfig:
    """An adapter goes on training with its own settings. Raises InputError where a start would."""
    model, options = config.model, config.optimizer
    found = model_at_hand(model)
    if (adapter := found.adapter) or model.load_in_4bit:
        check_quantization(found.name, found.quantization)
    if not config.objective.trains:
        return config
    if found.config:
        check_supported(found.name, found.config)
    if is_four_bit(found.quantization) or (adapter and adapter.path.with_name(BASE_QUANTIZATION).exists()):
        check_loaded_in_four_bits(
            model.model_name_or_path, model.load_in_4bit, bool(adapter), options.use_peft
        )
    if adapter and options.use_peft:
        return config.with_settings(adapter.settings(options, has_weights=adapter.path.exists()))
    return config


def _source_at_hand(name: str, revision: str | None) -> ModelSource | None:
    """A local folder, or one in the Hub's cache. An OLMo-core checkpoint counts once it is converted."""
    if name and (folder := Path(name).expanduser()).is_dir():
        source = ModelSource(str(folder.resolve()))
        converted = source.converted_folder()
        return None if converted and not converted.exists() else source
    from huggingface_hub import try_to_load_from_cache

    for file in ("config.json", ADAPTER_CONFIG):
        with suppress(OSError, ValueError, TypeError):  # the name or the revision may be none of the Hub's
            if isinstance(path := try_to_load_from_cache(name, file, revision=revision), str):
                return ModelSource(str(Path(path).parent))
    return None
