"""Reading and writing checkpoint shards at any fsspec URL, with errors that say what happened."""

from typing import Any

import torch.distributed.checkpoint as dcp

from grpo_core.errors import RunError


def save_shards(state: dict[str, Any], url: str) -> None:
    """A failure on one rank is raised on all, as an OSError, so that the task can be tried again."""
    try:
        dcp.save(state, checkpoint_id=url)
    except dcp.CheckpointException as error:
        raise OSError(f"Could not write {url}: {_first_cause(error)}") from error


def load_shards(state: dict[str, Any], url: str, alone: bool = False) -> None:
    """Fills the tensors of `state` in place. `alone` is for use without a process group."""
    try:
        dcp.load(state, checkpoint_id=url, no_dist=alone)
    except dcp.CheckpointException as error:
        raise RunError(
            f"Could not read {url} ({type(_first_cause(error)).__name__}). If it is damaged, delete it: "
            "the run then catches up from the checkpoint before."
        ) from error


def _first_cause(error: dcp.CheckpointException) -> BaseException:
    return next(iter(error.failures.values()))[0]
