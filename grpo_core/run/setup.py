"""Opening a run's folder: a new run is recorded, and an old one is checked against its record."""

import json
import logging
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from grpo_core.config import RunConfig
from grpo_core.errors import InputError
from grpo_core.generation.engine import check_vllm_installed
from grpo_core.run.inputs import Inputs, check_inputs
from grpo_core.store.folder import LOG_FILE, MODEL_CONFIGS, RunFolder
from grpo_core.store.lease import Lease, hold_lease
from grpo_core.tracking.trackers import check_tracking

logger = logging.getLogger("grpo")

# Changing one of these would change the order of prompts, or what the stored steps do to the model.
_FIXED = ("seed", "load_ref_policy", "ref_policy_update_freq")
_PACKAGES = ("grpo-flow", "torch", "transformers", "ai2-olmo-core", "vllm", "ray", "prefect", "pyarrow")


@dataclass(frozen=True)
class RunSetup:
    config: RunConfig
    """With its name, paths and model revision pinned."""
    inputs: Inputs
    folder: RunFolder
    stored_steps: int
    is_finished: bool = False

    @property
    def total_steps(self) -> int:
        return self.config.num_training_steps

    @property
    def trains(self) -> bool:
        return bool(self.config.data.dataset_mixer_list)

    @property
    def generates(self) -> bool:
        return True

    def mark_finished(self) -> None:
        record = self.folder.read_record() or {}
        self.folder.write_record(record | {"model_steps": self.total_steps})


def check_run(config: RunConfig) -> RunSetup:
    """Raises InputError if the run cannot start or resume with these settings. Writes nothing."""
    check_tracking(config)
    if config.engines.engine == "vllm":
        check_vllm_installed()
    config = config.with_leaves({"run_name": config.name})  # before anything that it hashes is pinned
    folder = RunFolder.of(config)
    record = folder.read_record()
    stored_steps = len(folder.rollouts.steps())
    if record is None:
        check_is_run_or_unused(folder)
    elif bool(record["settings"]["data"]["dataset_mixer_list"]) != bool(config.data.dataset_mixer_list):
        raise InputError(
            f"{folder.url} cannot hold both training and `grpo eval`. Choose another --run_name."
        )
    elif not stored_steps:
        _check_untrained(folder)
    elif not config.model.model_revision:
        # The branch may have moved on since the run began.
        config = config.with_leaves({"model_revision": record["model"]["revision"]})
    inputs = check_inputs(config)
    config = _pinned(config, inputs, folder)
    if record is None or not stored_steps:
        return RunSetup(config, inputs, folder, 0)

    changes = _allowed_changes(config, inputs, folder, record, stored_steps)
    if record.get("model_steps") == config.num_training_steps and folder.storage.exists("model/config.json"):
        # The record must go on describing the model that is there. Only a push is still to be done.
        tracking = config.tracking.model_dump()
        if ignored := [change for name, change in changes.items() if name not in tracking]:
            heading = (
                "The run has finished, so these changes do nothing. For a new run, choose another --run_name."
            )
            logger.warning("\n  ".join([heading, *ignored]))
        config = folder.stored_config().with_leaves(tracking)
        return RunSetup(config, inputs, folder, stored_steps, is_finished=True)

    if changes:
        logger.warning("\n  ".join([f"Changed from step {stored_steps} on:", *changes.values()]))
    if (checkpointed := max(folder.checkpoints.versions(), default=0)) > stored_steps:
        raise InputError(
            f"{folder.url} has a checkpoint of {checkpointed} steps, but only {stored_steps} are stored."
        )
    return RunSetup(config, inputs, folder, stored_steps)


@contextmanager
def claim_run(setup: RunSetup) -> Iterator[tuple[RunSetup, Lease]]:
    """Takes the lease and records the run. The folder that it yields is writable while the lease lasts."""
    limits = setup.config.cluster
    with hold_lease(setup.folder.url, limits.heartbeat_timeout, limits.storage_timeout) as lease:
        if len(setup.folder.rollouts.steps()) != setup.stored_steps:  # the driver before was not quite done
            setup = check_run(setup.config)
        setup = replace(setup, folder=RunFolder(lease.storage))
        record_run(setup)
        yield setup, lease


def record_run(setup: RunSetup) -> None:
    """Write run.json, and all that it takes to read the samples and export the model."""
    folder, inputs = setup.folder, setup.inputs
    earlier = folder.read_record() if setup.stored_steps else None
    record = earlier or {
        "start_time": datetime.now(UTC).isoformat("T", "seconds"),
        "git_commit": _git_commit(),
    }
    record |= {
        "settings": setup.config.model_dump(mode="json"),
        "model": {"name": inputs.source.name, "revision": inputs.source.revision},
        "model_fingerprint": inputs.source.fingerprint(),
        "stop_token_ids": inputs.stop_token_ids,
        "data_fingerprint": inputs.prompts.fingerprint,
        "eval_fingerprint": inputs.eval_prompts.fingerprint,
        "reward_hashes": inputs.scoring.hashes,
        "versions": _versions(),
    }
    folder.write_record(record)
    if not setup.stored_steps:
        # An earlier start that never stored a step may have evaluated another model or other prompts.
        for name in ("eval", "metrics", "tokenizer"):
            folder.storage.remove(name)
    for name, content in inputs.tokenizer_files.items():
        folder.storage.write(f"tokenizer/{name}", content)
    for name in MODEL_CONFIGS:
        folder.storage.write(
            f"tokenizer/{name}", json.dumps(inputs.source.read_json(name), indent=2).encode()
        )


def check_is_run_or_unused(folder: RunFolder) -> None:
    """A log and a lease are what a start that failed early leaves behind."""
    left = (LOG_FILE, "leases")
    names = [name for name in folder.storage.names("") if name not in left and not name.startswith(".")]
    if names and "run.json" not in names:
        raise InputError(
            f"{folder.url} is not a run, and already holds {names[0]}. Choose another --run_name."
        )


def _check_untrained(folder: RunFolder) -> None:
    if found := {"checkpoints", "exports", "model"} & set(folder.storage.names("")):
        raise InputError(
            f"{folder.url} has {min(found)}/ but no rollouts, so it cannot be resumed, and starting again "
            "would overwrite it. Restore rollouts/, or choose another --run_name."
        )


def _pinned(config: RunConfig, inputs: Inputs, folder: RunFolder) -> RunConfig:
    """A copy that means the same from any directory and on any day."""
    return config.with_leaves(
        {
            **config.data.with_absolute_paths().model_dump(),
            "reward_functions": config.rewards.with_absolute_paths().reward_functions,
            "output_dir": folder.url.rpartition("/")[0] or "/",
            "model_name_or_path": inputs.source.name,
            "model_revision": inputs.source.revision,
        }
    )


def _allowed_changes(
    config: RunConfig, inputs: Inputs, folder: RunFolder, record: dict[str, Any], steps: int
) -> dict[str, str]:
    """What differs from the record, in words, by setting. Raises if a resume cannot take it."""
    before, now = folder.stored_config().leaves(), config.leaves()
    changes = {n: f"{n}: {json.dumps(before[n])} -> {json.dumps(now[n])}" for n in now if now[n] != before[n]}
    if record["reward_hashes"] != inputs.scoring.hashes:
        changes["reward_hashes"] = "the code of the reward functions"
    if record["eval_fingerprint"] != inputs.eval_prompts.fingerprint:
        changes["eval_fingerprint"] = "the held-out prompts"
    refused = [changes[name] for name in _FIXED if name in changes]
    if record["model_fingerprint"] != inputs.source.fingerprint():
        refused.append(f"the starting model: {inputs.source.name} is not the one that the run began with")
    if record["data_fingerprint"] != inputs.prompts.fingerprint:
        refused.append("the training prompts (their files, mixture, template or length limit)")
    if config.num_training_steps < steps:
        refused.append(f"total_episodes now gives only {config.num_training_steps} steps")
    if refused:
        heading = f"{folder.url} has {steps} stored steps, which these changes would invalidate:"
        raise InputError("\n  ".join([heading, *refused]) + "\nUndo them, or choose another --run_name.")
    return changes


def _git_commit() -> str | None:
    """Of the working directory, which is where a researcher keeps recipes and rewards."""
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "rev-parse", "HEAD"]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
    return None


def _versions() -> dict[str, str]:
    found = {}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found
