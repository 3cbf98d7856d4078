"""`grpo export`: a checkpoint as a Hugging Face model, or rollouts as JSONL, with no GPU, Ray or Prefect."""

import logging
import os
from itertools import chain
from pathlib import Path
from typing import Literal

from grpo_core.analysis.outputs import check_output
from grpo_core.analysis.stored_run import open_run
from grpo_core.analysis.traces import write_traces
from grpo_core.analysis.training_rows import write_training_rows
from grpo_core.common.errors import InputError
from grpo_core.store.folder import RunFolder, export_name
from grpo_core.store.metrics import HELD_OUT_SIGNS, best_version, read_rows
from grpo_flows.cli.terminal import quiet_terminal

logger = logging.getLogger("grpo")

Step = int | Literal["best"] | None

_FLAGS_OF = {
    "model": ("step", "model_dtype", "overwrite"),
    "adapter": ("step", "overwrite"),
    "traces": ("output", "rescored"),
    "sft": ("output", "rescored", "min_reward", "overwrite"),
    "dpo": ("output", "rescored", "min_reward", "overwrite"),
}


def check_flags(format: str, **flags: object) -> None:
    for name, value in flags.items():
        if value is not None and name not in _FLAGS_OF[format]:
            raise InputError(f"--{name} does not go with --format {format}. See `grpo export --help`.")


def export_rollouts(
    url: str,
    format: Literal["traces", "sft", "dpo"],
    output: str | None,
    rescored: str | None,
    min_reward: float | None,
    overwrite: bool,
) -> str:
    check_output(output or "")
    run = open_run(url, rescored)
    run.folder.require_sampled("export")
    if not run.steps:
        raise InputError(f"{run.folder.url} has no rollouts to export.")
    if format == "traces":
        written, count = write_traces(run, output)
    else:
        written, count = write_training_rows(run, format, output, min_reward, overwrite)
    logger.info(f"Wrote {count:,} row(s) to:")
    return written


def choose_checkpoint(folder: RunFolder, step: Step) -> int:
    """With no `step`, the newest that is sound."""
    versions = folder.checkpoints.versions()
    found = f"Its checkpoints: {', '.join(map(str, versions))}." if versions else "It has none."
    if step == "best":
        if (version := folder.checkpoints.best()) is None:
            raise InputError(f"{folder.url} has no checkpoint with a held-out score. {found}")
        if (overall := best_version(read_rows(folder.storage, HELD_OUT_SIGNS))) != version:
            logger.warning("The held-out score was better after %s steps, which have no checkpoint.", overall)
        logger.info("The best checkpoint is that of %d steps.", version)
    else:
        version = folder.checkpoints.latest() if step is None else step
    if version not in versions:
        raise InputError(f"{folder.url} has no such checkpoint. {found}")
    return version


def export_checkpoint(url: str, step: Step, dtype: str, is_adapter: bool, overwrite: bool) -> str:
    folder = RunFolder(url)
    record = folder.require_record()
    version = choose_checkpoint(folder, step)
    if step is not None and (damage := folder.checkpoints.damage(version)):
        raise InputError(f"Checkpoint {version} is damaged: {damage}.")
    name = export_name(version) + ("-adapter" if is_adapter else "")
    last_file = "adapter_config.json" if is_adapter else "config.json"
    if not overwrite and folder.storage.exists(f"{name}/{last_file}"):
        raise InputError(f"{folder.storage.url_of(name)} already holds an export. --overwrite replaces it.")
    if is_adapter and folder.stored_config().model.load_in_4bit:
        logger.warning("This adapter belongs on the 4-bit base. The merged model needs no other.")
    with quiet_terminal(Path(os.devnull)):
        import torch

        from grpo_core.learner.conversion import checkpoint_weights, open_weights
        from grpo_core.learner.export import export_model
        from grpo_core.learner.lora_export import (
            export_adapter,
            merged_weights,
            starting_model,
            stored_policy,
        )

        if is_adapter:
            export_adapter(folder, version, name)
            return folder.storage.url_of(name)
        policy = stored_policy(folder)
        if policy.adapters:
            trained = merged_weights(folder, version, getattr(torch, dtype))
        else:
            trained = checkpoint_weights(policy, folder.checkpoints.url(version), getattr(torch, dtype))
        rest = (
            open_weights(policy, starting_model(folder)).untrained() if policy.has_untrained_tensors else ()
        )
        weights = chain(policy.as_in_files(trained), rest)
        export_model(weights, dtype, record.stop_token_ids, folder.storage, name)
    return folder.storage.url_of(name)
