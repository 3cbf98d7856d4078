"""Writes open-instruct's trace JSONL: for `grpo export`, and after each step with `save_traces`."""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic_core import to_json

from grpo_core.analysis.stored_run import StoredRun, spans, tool_tokens
from grpo_core.common.errors import InputError, StorageError
from grpo_core.common.rollouts import Completion, Status
from grpo_core.config import RunConfig
from grpo_core.config.naming import run_name
from grpo_core.store.folder import RunFolder
from grpo_core.store.schema import to_groups
from grpo_core.store.storage import PATIENCE_SECONDS, Storage

SHARD_SAMPLES = 10_000
NO_TOOLS: dict[str, Any] = {
    "num_calls": 0,
    "timeouts": 0,
    "tool_errors": "",
    "tool_outputs": "",
    "tool_runtimes": 0.0,
    "tool_calleds": False,
    "tool_call_stats": [],
    "rollout_state": {},
}
"""The `request_info` of a response of one turn."""


@dataclass
class _Progress:
    """Saved beside the traces after each step. Whatever a shard holds past its size here is a crash's."""

    origin: str
    """Tells this run from an earlier one of the same name."""
    next_step: int = 0
    samples: int = 0
    sizes: dict[str, int] = field(default_factory=dict)


def save_traces(config: RunConfig, folder: RunFolder, step: int) -> None:
    """If `save_traces` is on, bring the traces up to this committed step. It may be called again."""
    if config.tracking.save_traces:
        run = StoredRun(run_name(config), folder, folder.rollouts, list(range(step + 1)))
        write_traces(run, config.tracking.rollouts_save_path, config.cluster.storage_timeout)


def check_traces(config: RunConfig) -> None:
    """Raises InputError at a start for what would stop `save_traces`."""
    if not (config.tracking.save_traces and (url := config.tracking.rollouts_save_path)):
        return
    folder = RunFolder.of(config)
    try:
        _read_progress(
            Storage(url), StoredRun(run_name(config), folder, folder.rollouts, folder.rollouts.steps())
        )
    except Exception as error:  # each file system has errors of its own
        raise InputError(f"--rollouts_save_path: {error}") from error


def write_traces(run: StoredRun, url: str | None, patience: float = PATIENCE_SECONDS) -> tuple[str, int]:
    """Adds the steps that the folder at `url` lacks. Returns its URL, and how many samples it then holds."""
    storage, name = Storage(url or run.folder.storage.url_of("traces"), patience), _name(run)
    progress = _read_progress(storage, run)

    def save_progress() -> None:
        storage.write(f".{name}_progress.json", json.dumps(asdict(progress)).encode())

    if not progress.next_step:
        save_progress()
        storage.write(f"{name}_metadata.jsonl", json.dumps(_metadata(run)).encode() + b"\n")
    for step in run.steps:
        if step < progress.next_step:
            continue
        if step > progress.next_step:
            raise InputError(f"{run.log.url(progress.next_step)} is missing, but later steps exist.")
        lines = [to_json(line, ensure_ascii=True) + b"\n" for line in _lines(step, run.log.read(step)[0])]
        if lines:
            shard, data = f"{name}_rollouts_{progress.samples // SHARD_SAMPLES:06d}.jsonl", b"".join(lines)
            size = progress.sizes.get(shard, 0)
            _write_at(storage, shard, size, data)
            progress.sizes[shard] = size + len(data)
        progress.next_step, progress.samples = step + 1, progress.samples + len(lines)
        save_progress()
    return storage.url, progress.samples


def _name(run: StoredRun) -> str:
    return f"{run.name}_{run.rescore_name}" if run.rescore_name else run.name


def _read_progress(storage: Storage, run: StoredRun) -> _Progress:
    name, present = _name(run), set(storage.names(""))
    origin = run.folder.identity(run.log) if 0 in run.steps else ""
    if f".{name}_progress.json" in present:
        progress = _Progress(**json.loads(storage.read(f".{name}_progress.json")))
        if progress.origin == origin:
            is_intact = all(n in present and storage.size(n) >= size for n, size in progress.sizes.items())
            return progress if is_intact else _Progress(origin)
    if any(file.startswith(f"{name}_rollouts_") for file in present):
        raise InputError(f"{storage.url} holds other traces named {name}. Move them, or use another folder.")
    return _Progress(origin)


def _write_at(storage: Storage, name: str, offset: int, data: bytes) -> None:
    """Makes `data` the end of the file. An object store can only do that by writing it all again."""
    if storage.is_local and offset:
        try:
            with Path(storage.url_of(name)).open("r+b") as file:
                file.seek(offset)
                file.write(data)
                file.truncate()
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise StorageError(f"Could not write {storage.url_of(name)}: {error}.") from error
    else:
        storage.write(name, (storage.read(name)[:offset] if offset else b"") + data)


def _metadata(run: StoredRun) -> dict[str, object]:
    record = run.folder.require_record()
    return {
        "run_name": _name(run),
        "git_commit": record.git_commit or "unknown",
        "model_name": run.config.model.model_name_or_path or "unknown",
        "timestamp": record.start_time or "unknown",
    }


def _lines(step: int, table: pa.Table) -> Iterator[dict[str, Any]]:
    """Their batch holds only the trained samples, and both indices count within it. A segment is a line."""
    sample_idx = 0
    for prompt_idx, filtered in enumerate(one for one in to_groups(table) if one.survives):
        group = filtered.group
        samples = zip(group.completions, group.scores, filtered.advantages_G, filtered.statuses, strict=True)
        for completion, score, advantage, status in samples:
            if status != Status.TRAINED:
                continue
            for segment in completion.segments:
                logprobs_T = segment.logprobs_T
                yield {
                    "step": step,
                    "sample_idx": sample_idx,
                    "prompt_idx": prompt_idx,
                    "prompt_tokens": segment.follows(group.prompt).tolist(),
                    "response_tokens": segment.tokens_T.tolist(),
                    "reward": score.reward,
                    "advantage": float(advantage),
                    "finish_reason": segment.finish_reason,
                    "dataset": group.prompt.datasets,
                    "ground_truth": group.prompt.ground_truths,
                    "request_info": _request_info(segment),
                    "logprobs": None if np.isnan(logprobs_T).all() else logprobs_T.tolist(),
                }
                sample_idx += 1


def _request_info(completion: Completion) -> dict[str, Any]:
    """Their traces do not say which tokens a tool wrote, so ours add that."""
    info = NO_TOOLS | json.loads(completion.tool_info or "{}")
    tool_T = tool_tokens(completion.sampled_T, completion.logprobs_T)
    return info | {"tool_spans": spans(tool_T)} if tool_T.any() or info["num_calls"] else info
