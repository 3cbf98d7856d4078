"""Reading and writing checkpoint shards, with errors that say what happened."""

import errno
import io
import os
import pickle
import re
import shutil
from collections.abc import Iterator
from itertools import groupby
from pathlib import PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.planner import LoadItemType
from torch.futures import Future

from grpo_core.common.errors import RunError
from grpo_core.store.retrying import lasting_failure
from grpo_core.store.storage import PATIENCE_SECONDS, Storage

_NEARLY_FULL_BYTES = 2**24
# All that torch and OLMo-core put in a `.metadata`, but for dtypes and paths. None runs code when built.
_METADATA_NAMES = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {"Metadata", "MetadataIndex", "StorageMeta", "TensorProperties"}
    | {"BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata", "_MEM_FORMAT_ENCODING"},
    "olmo_core.distributed.checkpoint.filesystem": {"_StorageInfo"},
}


def save_shards(state: dict[str, Any], folder: str) -> None:
    """Each rank may name a folder of its own. A failure on one rank is raised on all."""
    try:
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, sync_files=False))
    except dcp.CheckpointException as error:
        cause = _first_cause(error)
        if os.path.isdir(folder) and shutil.disk_usage(folder).free < _NEARLY_FULL_BYTES:
            cause = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))  # torch reports only a short write
        raise lasting_failure(cause, f"write a checkpoint in {os.path.dirname(folder)}") from error


def load_shards(
    state: dict[str, Any], url: str, alone: bool = False, patience: float = PATIENCE_SECONDS
) -> None:
    """Fills the tensors of `state` in place. `alone` is for use without a process group.

    `patience` is that of `Storage`, for each read. A failure on one rank is raised on all.
    """
    reader = _Reader(Storage(url, patience))
    try:
        dcp.load(state, storage_reader=reader, no_dist=alone)
    except dcp.CheckpointException as error:
        cause = reader.metadata_failure or _first_cause(error)
        raise RunError(f"Could not load {url}: {type(cause).__name__}: {cause}") from error


def load_blocks(model: torch.nn.Module, url: str) -> Iterator[dict[str, torch.Tensor]]:
    """The model's parameters in float32, a block at a time, with no process group."""
    for _, block in groupby(model.named_parameters(), key=lambda item: _block_of(item[0])):
        tensors = {name: torch.empty(parameter.shape) for name, parameter in block}
        load_shards({"model": tensors}, url, alone=True)
        yield tensors


def _block_of(name: str) -> str:
    match = re.match(r".*?\.\d+\.", name)
    return match[0] if match else name


class _MetadataUnpickler(pickle.Unpickler):
    """A checkpoint may be anyone's, and a plain unpickler calls whatever it is told to."""

    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name == "PosixPath":
            return PurePosixPath
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or name in _METADATA_NAMES.get(module, ()):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f".metadata names {module}.{name}, which is no part of a checkpoint")


class _Reader(dcp.FileSystemReader):
    """Fetches exactly each item's bytes, with retries. At a URL, torch's own reads 50 MB past every seek."""

    def __init__(self, storage: Storage) -> None:
        super().__init__(storage.url)
        self._storage = storage
        self.metadata_failure: Exception | None = None
        """Torch 2.11 says only that there is no metadata."""

    def read_metadata(self) -> dcp.Metadata:
        # With torch's own signature, a failure would be followed by a search for metadata by rank.
        try:
            return _MetadataUnpickler(io.BytesIO(self._storage.read(".metadata"))).load()
        except Exception as error:
            self.metadata_failure = error
            raise

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        for item in plan.items:
            place = self.storage_data[item.storage_index]
            if "/" in place.relative_path:
                raise ValueError(f"the shard {place.relative_path} lies outside the checkpoint")
            stored = io.BytesIO(
                self._storage.read(place.relative_path, place.offset, place.offset + place.length)
            )
            value = torch.load(stored, map_location="cpu", weights_only=True)
            if item.type == LoadItemType.BYTE_IO:
                # The planner unpickles with no checks, so it gets only bytes that we wrote.
                torch.save(value, checked := io.BytesIO())
                planner.load_bytes(item, io.BytesIO(checked.getvalue()))
                continue
            # With another number of ranks, ours is only a part of the shard that was saved.
            part = tuple(slice(at, at + n) for at, n in zip(item.storage_offsets, item.lengths, strict=True))
            target = planner.resolve_tensor(item).detach()
            target.copy_(value[part])
            planner.commit_tensor(item, target)
        done = Future[None]()
        done.set_result(None)
        return done


def _first_cause(error: dcp.CheckpointException) -> BaseException:
    return next(iter(error.failures.values()))[0]
