"""Reading and writing checkpoint shards, with errors that say what happened."""

import errno
import os
import shutil
from typing import Any

import torch.distributed.checkpoint as dcp

from grpo_core.errors import RunError
from grpo_core.store.retrying import is_lasting, lasting_failure, with_retries

_NEARLY_FULL_BYTES = 2**24


def save_shards(state: dict[str, Any], folder: str) -> None:
    """Each rank may name a folder of its own. A failure on one rank is raised on all."""
    try:
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, sync_files=False))
    except dcp.CheckpointException as error:
        cause = _first_cause(error)
        if os.path.isdir(folder) and shutil.disk_usage(folder).free < _NEARLY_FULL_BYTES:
            cause = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))  # torch reports only a short write
        raise lasting_failure(cause, f"write a checkpoint in {os.path.dirname(folder)}") from error


def load_shards(state: dict[str, Any], url: str, alone: bool = False, patience: float = 10.0) -> None:
    """Fills the tensors of `state` in place. `alone` is for use without a process group.

    Every rank hears of a failure on any, so they all try again, for `patience` seconds.
    """

    def attempt() -> None:
        try:
            dcp.load(state, checkpoint_id=url, no_dist=alone)
        except dcp.CheckpointException as error:
            cause = _first_cause(error)
            problem = f"{type(cause).__name__}: {cause}"
            # Torch reports a checkpoint that does not fit the model as a RuntimeError.
            if "://" not in url or isinstance(cause, RuntimeError | FileNotFoundError) or is_lasting(cause):
                raise RunError(f"Could not load {url}: {problem}") from error
            raise ConnectionError(problem) from error

    with_retries(attempt, f"load {url}", patience)


def _first_cause(error: dcp.CheckpointException) -> BaseException:
    return next(iter(error.failures.values()))[0]
