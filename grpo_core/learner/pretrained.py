"""Opening the model that a run starts from. An OLMo-core checkpoint is first converted to Hugging Face's."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from grpo_core.common.errors import InputError, RunError
from grpo_core.config.algorithm import OptimizerConfig
from grpo_core.config.run_config import ModelConfig, RunConfig
from grpo_core.models.four_bit import check_loaded_in_four_bits, check_quantization
from grpo_core.models.peft_adapter import ADAPTER_CONFIG, check_adapter_config
from grpo_core.models.source import ModelSource

LOCK_SECONDS = 2 * 3600


def resolve_model(config: ModelConfig) -> ModelSource:
    """Pin the model, and an adapter's base, to an absolute path or a commit. No weights are fetched yet."""
    source = _pinned(config.model_name_or_path, config.model_revision, config.trust_remote_code)
    if adapter := source.adapter_config():
        source = replace(source, base=_base_of(source, adapter))
    source.check_has_config()
    if source.base or config.load_in_4bit:  # otherwise an evaluation leaves the format to the engine
        check_quantization((source.base or source).name, source.quantization())
    return replace(source, four_bit=config.load_in_4bit)


def _pinned(name: str, revision: str | None, trust_remote_code: bool) -> ModelSource:
    if (path := Path(name).expanduser()).is_dir():
        return ensure_converted(ModelSource(str(path.resolve()), None, trust_remote_code))
    source = ModelSource(name, revision, trust_remote_code)
    return replace(source, revision=source.own_folder().name)


def _base_of(source: ModelSource, adapter: dict[str, Any]) -> ModelSource:
    check_adapter_config(source.name, adapter)
    try:
        return _pinned(adapter["base_model_name_or_path"], adapter.get("revision"), source.trust_remote_code)
    except InputError as error:
        raise InputError(
            f"The base that the {ADAPTER_CONFIG} of {source.name} names cannot be opened: "
            f"{str(error).removeprefix('--model_name_or_path ')}"
        ) from error


def for_training(source: ModelSource, options: OptimizerConfig) -> ModelSource:
    """With `use_peft` an adapter goes on training, and without it the adapter is merged into its base."""
    if source.needs_four_bits():
        check_loaded_in_four_bits(source.name, source.four_bit, source.base is not None, options.use_peft)
    return replace(source, dequantise=True, keeps_adapter=source.base is not None and options.use_peft)


def settings_of_adapter(config: RunConfig) -> dict[str, Any]:
    """The LoRA settings of a run that goes on training an adapter, and nothing for any other run."""
    options = config.optimizer
    if not (config.objective.trains and options.use_peft and (source := resolve_model(config.model)).base):
        return {}
    return source.adapter().settings(options)


def ensure_converted(source: ModelSource) -> ModelSource:
    """Call it on each machine before the model is read there. Ranks on one machine wait for the first."""
    if source.base:
        ensure_converted(source.base)
    folder = source.converted_folder()
    if folder is None or folder.exists():
        return source
    from grpo_core.learner.backends.olmo_core.native import convert  # which takes seconds to import

    scratch = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock"), timeout=LOCK_SECONDS):
            if not folder.exists():
                shutil.rmtree(scratch, ignore_errors=True)
                convert(source, scratch)
                scratch.rename(folder)
    except Timeout as error:
        raise RunError(f"Waited {LOCK_SECONDS} s for another process to convert {source.name}.") from error
    except OSError as error:
        raise RunError(f"Could not convert {source.name} into {folder.parent}: {error}") from error
    return source
