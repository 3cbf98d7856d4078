"""Exporting a LoRA run's checkpoint, which holds only the adapters: as they are, or merged into the base."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

from grpo_core.common.errors import InputError
from grpo_core.learner.backends.catalogue import backend_for, uses_olmo_core
from grpo_core.learner.backends.interface import Policy
from grpo_core.learner.conversion import hf_parameters, open_weights
from grpo_core.learner.export import copy_tokenizer
from grpo_core.learner.lora import LoraStack, adapter_path, is_adapter, merged
from grpo_core.learner.pretrained import ensure_converted, for_training, resolve_model
from grpo_core.learner.shards import load_shards
from grpo_core.models.peft_adapter import BASE_QUANTIZATION
from grpo_core.models.source import ModelSource
from grpo_core.models.tensor_names import plain_name
from grpo_core.store.folder import RunFolder

_FOUR_BIT_NOTE = (
    "This adapter was trained on its base in 4 bits, as described here. On a base in full precision it gives "
    "another model. grpo-flow makes the same 4-bit base again when it is given this folder."
)


def export_adapter(run: RunFolder, version: int, folder: str) -> None:
    """A folder that PEFT loads. adapter_config.json comes last: a folder that has one is whole."""
    options, base = run.stored_config().optimizer, _base_for_peft(run)
    if not options.use_peft:
        raise InputError(f"{run.url} has no adapter: it was trained without --use_peft.")
    policy = stored_policy(run)
    if any(isinstance(adapter, LoraStack) for adapter in policy.adapters):
        raise InputError("Adapters on experts cannot be exported for PEFT. Export the merged model instead.")
    adapters = _adapters(run, version, policy)
    # Whole paths, since another tower may have layers of the same names.
    targets: list[str] = sorted({name.rpartition(".")[0] for name in adapters})
    if uses_olmo_core(_stored_hf_config(run), run.stored_config().learners):  # PEFT gets its text model alone
        adapters = {plain_name(name): tensor for name, tensor in adapters.items()}
        targets = [*options.lora_target_modules]
    tensors = {f"base_model.model.{name}.weight": tensor for name, tensor in adapters.items()}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        # An OLMo-core checkpoint is of use to PEFT only once converted.
        "base_model_name_or_path": str(base.folder()) if Path(base.name).is_dir() else base.name,
        "revision": base.revision,
        "r": options.lora_r,
        "lora_alpha": options.lora_alpha,
        "target_modules": targets,
    }
    run.storage.remove(f"{folder}/adapter_config.json")
    run.storage.write(f"{folder}/adapter_model.safetensors", save(tensors, metadata={"format": "pt"}))
    copy_tokenizer(run.storage, folder)
    generation = {"eos_token_id": run.require_record().stop_token_ids}
    run.storage.write(f"{folder}/generation_config.json", json.dumps(generation).encode())
    if run.stored_config().model.load_in_4bit:
        needed = {"note": _FOUR_BIT_NOTE, "quantization_config": _stored_hf_config(run).quantization_config}
        run.storage.write(f"{folder}/{BASE_QUANTIZATION}", json.dumps(needed, indent=2).encode())
    run.storage.write(f"{folder}/adapter_config.json", json.dumps(config, indent=2).encode())


def merged_weights(run: RunFolder, version: int, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """One tensor at a time. The base is checked at once, before an export can replace anything."""
    base, policy, scale = starting_model(run), stored_policy(run), run.stored_config().optimizer.lora_scale
    if base.fingerprint() != run.require_record().model_fingerprint:
        raise InputError(
            f"{base.name} is not the model that {run.url} began with, so cannot take its adapter."
        )
    adapters, stored = _adapters(run, version, policy), open_weights(policy, base)

    def read(name: str) -> Tensor:
        tensor = stored.read(name)
        if (a := adapters.get(f"{adapter_path(name)}.lora_A")) is not None:
            tensor = merged(tensor, a, adapters[f"{adapter_path(name)}.lora_B"], scale)
        return tensor.to(dtype)

    return ((name, read(name)) for name in hf_parameters(policy) if not is_adapter(name))


def starting_model(run: RunFolder) -> ModelSource:
    config = run.stored_config()
    return for_training(resolve_model(config.model), config.optimizer)


def _base_for_peft(run: RunFolder) -> ModelSource:
    """Its files need not be on this machine."""
    model, recorded = run.stored_config().model, run.require_record().model
    name, revision = model.model_name_or_path, model.model_revision
    if recorded and recorded.base:
        name, revision = recorded.base.name, recorded.base.revision
    return ensure_converted(ModelSource(name, revision, model.trust_remote_code, dequantise=True))


def stored_policy(run: RunFolder) -> Policy:
    """On the meta device, with the parameters that the run's checkpoints are named by."""
    config = run.stored_config()
    policy = backend_for(_stored_hf_config(run), config.learners).build()
    if config.optimizer.use_peft:
        policy.add_lora(config.optimizer)
    return policy


def _stored_hf_config(run: RunFolder) -> PreTrainedConfig:
    return AutoConfig.for_model(**json.loads(run.storage.read("tokenizer/config.json")))


def _adapters(run: RunFolder, version: int, policy: Policy) -> dict[str, Tensor]:
    tensors = {name: torch.empty(parameter.shape) for name, parameter in policy.trained().items()}
    load_shards({"model": tensors}, run.checkpoints.url(version), alone=True)
    return {policy.hf_name(name): tensor for name, tensor in tensors.items()}
