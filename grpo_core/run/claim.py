"""Taking a checked run for this driver: its lease, its record, and what it inherits from another."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version

from grpo_core.common.redaction import in_strings
from grpo_core.config.objectives import EVAL
from grpo_core.models.source import ModelSource
from grpo_core.run.evaluation import require_no_result
from grpo_core.run.setup import RunSetup, check_run
from grpo_core.store.code import write_copy
from grpo_core.store.folder import MODEL_CONFIGS, RunFolder
from grpo_core.store.given import copy_given
from grpo_core.store.lease import Lease, hold_lease
from grpo_core.store.migrations import FORMAT_VERSION
from grpo_core.store.origin import inherit
from grpo_core.store.record import ModelRecord, RunRecord

_PACKAGES = ("grpo-flow", "torch", "transformers", "ai2-olmo-core", "vllm", "ray", "prefect", "pyarrow")


@contextmanager
def claim_run(setup: RunSetup) -> Iterator[tuple[RunSetup, Lease]]:
    """Takes the lease and records the run. The folder that it yields is writable while the lease lasts."""
    limits = setup.config.cluster
    with hold_lease(setup.folder.url, limits.heartbeat_timeout, limits.storage_timeout) as lease:
        if len(setup.folder.rollouts.steps()) != setup.stored_steps:  # the driver before was not quite done
            setup = check_run(setup.config.with_settings(dict.fromkeys(setup.unset)), setup.origin)
        setup = replace(setup, folder=RunFolder(lease.storage))
        record_run(setup)
        if setup.origin and not setup.stored_steps:
            inherit(setup.origin, setup.folder)
            setup.folder.update_record(has_inherited=True)
            setup = replace(setup, stored_steps=setup.origin.kept_steps)
        yield setup, lease


def record_run(setup: RunSetup) -> None:
    """Write run.json, and all that it takes to read the samples and export the model."""
    folder, inputs = setup.folder, setup.inputs
    if setup.config.objective is EVAL:  # another evaluation may have taken the name meanwhile
        require_no_result(folder)
    earlier = folder.read_record() if setup.stored_steps else None
    record = earlier or RunRecord(
        start_time=datetime.now(UTC).isoformat("T", "seconds"), git_commit=_git_commit()
    )
    settings = setup.config.flat()
    record = record.updated(
        format_version=FORMAT_VERSION,
        settings=setup.config.model_dump(mode="json"),
        unset=setup.unset,
        had_credentials=[name for name, value in in_strings(settings).items() if value != settings[name]],
        model=_model_record(inputs.source),
        model_fingerprint=inputs.source.fingerprint(),
        stop_token_ids=inputs.stop_token_ids,
        data_fingerprint=inputs.data_fingerprint,
        data_commits=setup.data_commits,
        rows_fingerprint=(inputs.examples or inputs.prompts).fingerprint,
        eval_fingerprint=inputs.eval_fingerprint,
        source_sizes={
            "train": (inputs.examples or inputs.prompts).source_sizes(),
            "eval": (inputs.eval_examples or inputs.eval_prompts).source_sizes(),
        },
        reward_hashes=inputs.scoring.hashes,
        tool_hashes=inputs.episodes.hashes,
        versions=_versions(),
        origin=setup.origin,
        solved=None,
    )
    folder.write_record(record)
    folder.remember_permissions()
    copy_given(setup.given, folder.storage)
    for code in inputs.custom_code.values():
        write_copy(code, folder.storage)
    if not setup.stored_steps:
        # An earlier start that never stored a step may have evaluated another model or other prompts.
        for name in ("eval", "metrics", "tokenizer"):
            folder.storage.remove(name)
    for name, content in inputs.tokenizer_files.items():
        folder.storage.write(f"tokenizer/{name}", content)
    for name in MODEL_CONFIGS:
        folder.storage.write(
            f"tokenizer/{name}", json.dumps(inputs.source.read_json(name, weights=True), indent=2).encode()
        )


def _model_record(source: ModelSource) -> ModelRecord:
    base = _model_record(source.base) if source.base and source.keeps_adapter else None
    return ModelRecord(name=source.name, revision=source.revision, base=base)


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
