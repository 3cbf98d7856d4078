"""The run that `grpo doctor` trains: the user's layout and storage, with a tiny model and data of its own."""

import math
import string
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grpo_core.config import RunConfig
from grpo_core.config.hardware import EngineConfig, LearnerConfig
from grpo_core.models.shape import ModelShape
from grpo_core.planning.splits import Split
from grpo_core.store.folder import RunFolder

_END, _UNKNOWN = "</s>", "<unk>"
_WORDS = [_END, _UNKNOWN, *string.ascii_letters, *" +?.\n", *string.digits]
_HEAD_WIDTH = 64
# One group fills most of a row, so a step of several groups gives every rank some rows.
_GROUP_SIZE, _RESPONSE_LENGTH, _ROW_LENGTH = 8, 56, 512

_KEPT_SECTIONS = ("learners", "engines", "cluster")
_KEPT_SETTINGS = ("output_dir", "model_dtype", "use_peft")
# Unless the user gives others. A run's own limits would have a fault take hours to show.
_SHORT_WAITS = {"task_timeout": 300, "resource_timeout": 60, "storage_timeout": 10}


def write_tiny_model(folder: Path, config: RunConfig) -> None:
    """A random Qwen3 with enough heads for the layout. Its weights are the same in either precision."""
    import torch
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

    key_heads = math.lcm(2, config.learners.ranks_per_row, config.engines.width)
    width = 2 * key_heads * _HEAD_WIDTH
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "head_dim": _HEAD_WIDTH}
    sizes |= {"num_attention_heads": 2 * key_heads, "num_key_value_heads": key_heads, "num_hidden_layers": 2}
    model = Qwen3ForCausalLM(
        Qwen3Config(vocab_size=len(_WORDS), max_position_embeddings=_ROW_LENGTH, eos_token_id=0, **sizes)
    )
    random = torch.Generator().manual_seed(0)
    for matrix in (parameter for parameter in model.parameters() if parameter.ndim == 2):
        # The usual small weights make every token about as likely, whatever has gone wrong.
        torch.nn.init.normal_(matrix, std=matrix.shape[1] ** -0.5, generator=random)
    model.to(torch.bfloat16).save_pretrained(folder)

    letters = Tokenizer(
        models.BPE({word: index for index, word in enumerate(_WORDS)}, [], unk_token=_UNKNOWN)
    )
    letters.decoder = decoders.Fuse()
    template = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters, eos_token=_END, unk_token=_UNKNOWN)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)


def exported_weights(folder: RunFolder) -> NDArray[np.float64]:
    """Those in `model/`, end to end."""
    from safetensors.torch import load

    tensors = load(folder.storage.read("model/model.safetensors"))
    return np.concatenate([tensors[name].double().flatten().numpy() for name in sorted(tensors)])


def with_short_waits(config: RunConfig) -> RunConfig:
    return config.with_settings(_SHORT_WAITS | config.cluster.model_dump(exclude_defaults=True))


def as_planned(split: Split, shape: ModelShape | None) -> RunConfig:
    """With settings that make the tiny model take the real one's back end, and its way of saving memory."""
    if not (shape and split.plan):
        return split.config
    way, rows = split.plan.way, split.plan.rows
    choices = {
        "offload_optimizer": way.offloads_optimizer,
        "vllm_enable_sleep_mode": way.takes_turns,
        "gradient_checkpointing": rows.share_kept < 1,
        "offload_activations": rows.offloads_inputs,
    }
    return split.config.with_settings(
        choices | ({} if shape.in_olmo_core else {"learner_backend": "transformers"})
    )


def rehearsal_config(config: RunConfig, model: Path, run_name: str) -> RunConfig:
    """GRPO stands in for itself, and SFT for the objectives that have no engines."""
    kept = {
        name: value
        for name, value in config.chosen().items()
        if name in _KEPT_SETTINGS or config.section_of(name) in _KEPT_SECTIONS
    }
    own = {
        "run_name": run_name,
        "model_name_or_path": str(model),
        "pack_length": _ROW_LENGTH,
        "per_device_train_batch_size": 1,
        "max_train_steps": 10,
        # So large that an engine which misses one update is plainly wrong.
        "learning_rate": 1e-2 if config.optimizer.use_peft else 2e-3,
    }
    objective = _grpo_settings(config) if config.objective.samples else _sft_settings(config)
    return RunConfig().with_settings(kept | own | objective)


def one_rank_config(rehearsal: RunConfig) -> RunConfig:
    """The same training with nothing split, compiled or rounded."""
    plain = rehearsal.model_copy(update={"learners": LearnerConfig(), "engines": EngineConfig()})
    return plain.with_settings({"device": "cpu", "model_dtype": "float32"})


def _grpo_settings(config: RunConfig) -> dict[str, Any]:
    engines = config.engines.count
    return {
        "dataset_mixer_list": ["builtin:addition", "1.0"],
        "remap_verifier": ["gsm8k=max_length"],  # a random model's responses differ only in length
        "num_reward_workers": 1,
        "num_unique_prompts_rollout": 2 * engines * math.ceil(config.learners.world_size / engines),
        "num_samples_per_prompt_rollout": _GROUP_SIZE,
        "response_length": _RESPONSE_LENGTH,
        "async_steps": 0,
        "advantage_normalization_type": "standard",
        "filter_zero_std_samples": False,
    }


def _sft_settings(config: RunConfig) -> dict[str, Any]:
    return {
        "objective": "sft",
        "dataset_mixer_list": ["builtin:addition_answers", "1.0"],
        "examples_per_step": 32 * config.learners.world_size,
        "num_train_epochs": 10,
    }
