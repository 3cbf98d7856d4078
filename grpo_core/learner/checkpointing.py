"""One rank's part in choosing a checkpoint, and in writing one while training goes on."""

import hashlib
import shutil
import tempfile
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from grpo_core.common.errors import GrpoError
from grpo_core.config.hardware import ClusterConfig
from grpo_core.config.outputs import CheckpointConfig
from grpo_core.store.folder import RunFolder

T = TypeVar("T")


class Checkpointer:
    """Every method is a collective. Training waits only for the shards to reach a local disk."""

    def __init__(self, folder: RunFolder, config: CheckpointConfig, cluster: ClusterConfig) -> None:
        self._storage, self._checkpoints = folder.storage, folder.checkpoints
        self._keep, self._keep_best = config.keep_last_n_checkpoints, config.keep_best_checkpoint
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        # The upload's thread cannot share a process group with training.
        self._group = dist.new_group(backend="gloo", timeout=timedelta(seconds=cluster.task_timeout))
        self._thread = ThreadPoolExecutor(1, "upload")
        self._upload: Future[None] | None = None

    def choose(self, at_most: int) -> tuple[int, list[str]]:
        """The newest sound checkpoint or 0, and what was wrong with any that came after it."""
        faults: list[str] = []
        for version in self._on_first_rank(lambda: self._checkpoints.newest_first(at_most)):
            found = self._on_every_rank(self._checkpoints.damage, version, self._rank, self._ranks)
            if not any(found):
                return version, faults
            faults.append(next(filter(None, found)))
        return 0, faults

    def begin(self, version: int, save: Callable[[str], None]) -> None:
        """`save` writes this rank's shards to the local folder that it is given."""
        self.finish()
        staged = self._staging_folder()
        try:
            save(str(staged))
        except BaseException:
            shutil.rmtree(staged, ignore_errors=True)
            raise
        self._upload = self._thread.submit(self._publish, version, staged)

    def finish(self) -> None:
        if self._upload:
            self._upload.result()

    def raise_if_failed(self) -> None:
        if self._upload and self._upload.done():
            self.finish()

    def _publish(self, version: int, staged: Path) -> None:
        checkpoints = self._checkpoints
        try:
            self._on_first_rank(lambda: checkpoints.discard(version))
            parts = self._on_every_rank(checkpoints.take_shards, version, staged)
        finally:
            shutil.rmtree(staged, ignore_errors=True)
        files = {name: fingerprint for part in parts for name, fingerprint in part.items()}
        self._on_first_rank(lambda: checkpoints.seal(version, files))
        self._on_first_rank(lambda: checkpoints.prune(version, self._keep, self._keep_best))

    def _staging_folder(self) -> Path:
        """In a local run folder, so that no byte is copied. What a killed rank left there is cleared."""
        if self._storage.is_local:
            parent = Path(self._storage.url_of("checkpoints"))
        else:
            parent = Path(tempfile.gettempdir())
        prefix = f".grpo-{hashlib.sha256(self._storage.url.encode()).hexdigest()[:12]}-{self._rank}"
        for left in parent.glob(f"{prefix}-*"):
            shutil.rmtree(left, ignore_errors=True)
        return parent / f"{prefix}-{uuid.uuid4().hex}.fenced"

    def _on_first_rank(self, action: Callable[[], T]) -> T:
        return self._on_every_rank(lambda: action() if self._rank == 0 else None)[0]  # type: ignore[return-value]

    def _on_every_rank(self, action: Callable[..., T], *args: Any) -> list[T]:
        """Each rank's result. One rank's error is raised on all, or the others would wait for it."""
        outcomes: list[Any] = [None] * self._ranks
        try:
            outcome: Any = action(*args)
        except (GrpoError, OSError) as error:
            outcome = error
        dist.all_gather_object(outcomes, outcome, self._group)
        if failure := next((one for one in outcomes if isinstance(one, Exception)), None):
            raise failure
        return outcomes
