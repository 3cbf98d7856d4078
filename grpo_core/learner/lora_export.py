"""Exporting a LoRA run's checkpoint, which holds only the adapters: as they are, or merged into the base."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor
from transformers import AutoConfig

from grpo_core.common.errors import InputError
from grpo_core.learner.backends.catalogue import backend_for
from grpo_core.learner.backends.interface import Policy
from grpo_core.learner.conversion import hf_parameters
from grpo_core.learner.export import copy_tokenizer
from grpo_core.learner.lora import is_adapter, merged
from grpo_core.learner.pretrained import ensure_converted
from grpo_core.learner.shards import load_shards
from grpo_core.models.source import ModelSource
from grpo_core.models.stored_weights import StoredWeights
from grpo_core.models.tensor_names import plain_name
from grpo_core.store.folder import RunFolder


def export_adapter(run: RunFolder, version: int, folder: str) -> None:
    """A folder that PEFT loads. adapter_config.json comes last: a folder that has one is whole."""
    options, base = run.stored_config().optimizer, starting_model(run)
    if not options.use_peft:
        raise InputError(f"{run.url} has no adapter: it was trained without --use_peft.")
    adapters = _adapters(run, version, _policy(run))
    tensors = {f"base_model.model.{plain_name(name)}.weight": tensor for name, tensor in adapters.items()}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        # An OLMo-core checkpoint is of use to PEFT only once converted.
        "base_model_name_or_path": str(base.folder()) if Path(base.name).is_dir() else base.name,
        "revision": base.revision,
        "r": options.lora_r,
        "lora_alpha": options.lora_alpha,
        "target_modules": options.lora_target_modules,
    }
    run.storage.remove(f"{folder}/adapter_config.json")
    run.storage.write(f"{folder}/adapter_model.safetensors", save(tensors, metadata={"format": "pt"}))
    copy_tokenizer(run.storage, folder)
    generation = {"eos_token_id": run.require_record().stop_token_ids}
    run.storage.write(f"{folder}/generation_config.json", json.dumps(generation).encode())
    run.storage.write(f"{folder}/adapter_config.json", json.dumps(config, indent=2).encode())


def merged_weights(run: RunFolder, version: int, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """One tensor at a time. The base is checked at once, before an export can replace anything."""
    base, policy, scale = starting_model(run), _policy(run), run.stored_config().optimizer.lora_scale
    if base.fingerprint() != run.require_record().model_fingerprint:
        raise InputError(
            f"{base.name} is not the model that {run.url} began with, so cannot take its adapter."
        )
    adapters, stored = _adapters(run, version, policy), StoredWeights(base)

    def read(name: str) -> Tensor:
        tensor = stored.read(name)
        if (a := adapters.get(f"{name.removesuffix('.weight')}.lora_A")) is not None:
            tensor = merged(tensor, a, adapters[f"{name.removesuffix('.weight')}.lora_B"], scale)
        return tensor.to(dtype)

    return ((name, read(name)) for name in hf_parameters(policy) if not is_adapter(name))


def starting_model(run: RunFolder) -> ModelSource:
    model = run.stored_config().model
    source = ModelSource(model.model_name_or_path, model.model_revision, model.trust_remote_code)
    return ensure_converted(source)


def _policy(run: RunFolder) -> Policy:
    config = AutoConfig.for_model(**json.loads(run.storage.read("tokenizer/config.json")))
    policy = backend_for(config).build()
    policy.add_lora(run.stored_config().optimizer)
    return policy


def _adapters(run: RunFolder, version: int, policy: Policy) -> dict[str, Tensor]:
    tensors = {name: torch.empty(parameter.shape) for name, parameter in policy.trained().items()}
    load_shards({"model": tensors}, run.checkpoints.url(version), alone=True)
    return {policy.hf_name(name): tensor for name, tensor in tensors.items()}
