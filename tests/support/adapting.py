"""LoRA learners that open their model as a run does, and plain PEFT models to compare them with."""

import json
from dataclasses import asdict
from pathlib import Path

import torch
from transformers import AutoConfig

from grpo_core.learner.pretrained import settings_of_adapter
from grpo_core.objectives.grpo_update import train_step
from grpo_core.objectives.inputs import check_weights, open_model, tokenizer_files
from grpo_core.store.folder import MODEL_CONFIGS, RunFolder
from grpo_core.store.record import RunRecord
from support import architectures, learning, tiny
from support.policies import packed_logprobs

SAMPLES = tiny.samples((6, [2, 19, 4]), (3, [18, 5]))
SETTINGS = {"max_prompt_token_length": 6, "response_length": 19, "pack_length": 30, "learning_rate": 3e-3}
SETTINGS |= {"use_peft": True, "load_ref_policy": True, "beta": 0.5}


def save(kind, folder):
    """A variant of `tiny`, or a `model_type` with widths that 4 bits can take."""
    if kind in tiny.VARIANTS:
        return tiny.save(tiny.model(kind), folder)
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 2, "vocab_size": 64, "max_position_embeddings": 512, "head_dim": 32}
    sizes |= {"bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS, "pad_token_id": None}
    if kind == "gemma3":
        hf = architectures.config(kind)
        hf.text_config.update(sizes | {"num_hidden_layers": hf.text_config.num_hidden_layers})
    else:
        hf = AutoConfig.for_model(kind, **sizes)
    return tiny.save(architectures.model(hf, head_scale=1.5), folder)


def opened(model, **settings):
    config = learning.config(model_name_or_path=str(model), **SETTINGS | settings)
    config = config.with_settings(settings_of_adapter(config))
    source = open_model(config, trains=True)[0]
    check_weights(config, source, trains=True, has_engines=False)
    return config, source


def learner(model, run, steps=2, **settings):
    """With a run's folder, which holds all that an export reads but a checkpoint."""
    (config, source), folder = opened(model, **settings), RunFolder(str(run))
    files = tokenizer_files(source.tokenizer(), source, config.data)
    files |= {name: json.dumps(source.read_json(name, weights=True)).encode() for name in MODEL_CONFIGS}
    for name, content in files.items():
        folder.storage.write(f"tokenizer/{name}", content)
    record = {"settings": config.model_dump(mode="json"), "model_fingerprint": source.fingerprint()}
    record["model"] = asdict(source)
    folder.write_record(RunRecord.model_validate(record | {"stop_token_ids": [tiny.EOS]}))
    made = learning.learner(config, source, folder)
    for step in range(steps):
        train_step(made.state, SAMPLES, step, config)
    made.version = steps
    return made


def ours(state):
    with torch.no_grad():
        return torch.cat(packed_logprobs(state.policy, SAMPLES))


def theirs(model):
    model = architectures.load(model) if isinstance(model, str | Path) else model
    return torch.cat([tiny.logprobs(model, s.prompt_P, s.response_T, 0.7) for s in SAMPLES])


def peft_gradient(model, config, reference):
    """By the names that `learning.gradient` gives."""
    learning.plain_loss(model, SAMPLES, config, ref=reference).backward()
    return {
        name.removeprefix("base_model.model.").removesuffix(".default.weight"): parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }
