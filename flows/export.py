"""`grpo export`: turn a checkpoint into a Hugging Face model, with no GPU, Ray or Prefect."""

import argparse
import json
import os
from collections.abc import Sequence
from pathlib import Path

from grpo_core.errors import InputError
from grpo_core.store.folder import RunFolder, export_name
from grpo_flows.terminal import quiet_terminal


def command(url: str, flags: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("grpo export RUN", add_help=False)
    parser.add_argument("--step", type=int)
    parser.add_argument("--model_dtype", choices=("float32", "bfloat16"), default="float32")
    options = parser.parse_args(flags)

    folder = RunFolder(url)
    record = folder.require_record()
    versions = folder.checkpoints.versions()
    version = folder.checkpoints.latest() if options.step is None else options.step
    if version not in versions:
        found = f"Its checkpoints: {', '.join(map(str, versions))}." if versions else "It has none."
        raise InputError(f"{folder.url} has no such checkpoint. {found}")

    name = export_name(version)
    with quiet_terminal(Path(os.devnull)):
        import torch
        from transformers import AutoConfig

        from grpo_core.learner.conversion import checkpoint_weights
        from grpo_core.learner.export import export_model

        config = AutoConfig.for_model(**json.loads(folder.storage.read("tokenizer/config.json")))
        weights = checkpoint_weights(
            config, folder.checkpoints.url(version), getattr(torch, options.model_dtype)
        )
        export_model(weights, options.model_dtype, tuple(record["stop_token_ids"]), folder.storage, name)
    print(folder.storage.url_of(name))
