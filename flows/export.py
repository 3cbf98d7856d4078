"""`grpo export`: turn a checkpoint into a Hugging Face model, with no GPU, Ray or Prefect."""

import argparse
import warnings
from collections.abc import Sequence

from grpo_core.errors import InputError
from grpo_core.models.source import resolve_model
from grpo_core.store.folder import RunFolder


def run(url: str, flags: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("grpo export RUN", add_help=False)
    parser.add_argument("--step", type=int)
    parser.add_argument("--model_dtype", choices=("float32", "bfloat16"), default="float32")
    options = parser.parse_args(flags)

    folder = RunFolder(url)
    config, versions = folder.stored_config(), folder.checkpoints.versions()
    version = folder.checkpoints.latest() if options.step is None else options.step
    if version not in versions:
        found = f"Its checkpoints: {', '.join(map(str, versions))}." if versions else "It has none."
        raise InputError(f"{folder.url} has no such checkpoint. {found}")

    import torch

    from grpo_core.learner.conversion import checkpoint_weights
    from grpo_core.learner.export import export_model

    source, name = resolve_model(config.model), f"exports/{version:06d}"
    weights = checkpoint_weights(source, folder.checkpoints.url(version), getattr(torch, options.model_dtype))
    stop_token_ids = source.stop_token_ids(source.tokenizer())
    with warnings.catch_warnings(action="ignore"):  # torch remarks on loading in a single process
        export_model(weights, options.model_dtype, source, stop_token_ids, folder.storage, name)
    print(folder.storage.url_of(name))
