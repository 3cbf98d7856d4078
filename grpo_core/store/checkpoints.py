"""`checkpoints/`: a folder of shards per policy version, which counts once its manifest is written."""

import json
import logging
import zlib
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Self

from grpo_core.store.metrics import HELD_OUT_SIGNS, best_version, read_rows
from grpo_core.store.storage import Storage

logger = logging.getLogger("grpo")


@dataclass(frozen=True)
class Fingerprint:
    size: int
    crc32: int

    @classmethod
    def of(cls, file: IO[bytes]) -> Self:
        size = crc32 = 0
        while block := file.read(2**25):
            size, crc32 = size + len(block), zlib.crc32(block, crc32)
        return cls(size, crc32)


class Checkpoints:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def url(self, version: int) -> str:
        return self._storage.url_of(_folder(version))

    def versions(self) -> list[int]:
        return [version for version in self._folders() if self._storage.exists(_manifest(version))]

    def newest_first(self, at_most: int | None = None) -> list[int]:
        return [version for version in reversed(self.versions()) if at_most is None or version <= at_most]

    def latest(self, at_most: int | None = None) -> int:
        """The newest sound checkpoint, or 0: the model that the run started from. Reads all of its bytes."""
        for version in self.newest_first(at_most):
            if not (damage := self.damage(version)):
                return version
            logger.warning("Passing over a damaged checkpoint: %s.", damage)
        return 0

    def best(self) -> int | None:
        """Of those that were evaluated, the one with the best held-out score."""
        saved = self.versions()
        return best_version(row for row in read_rows(self._storage, HELD_OUT_SIGNS) if row["step"] in saved)

    def damage(self, version: int, part: int = 0, parts: int = 1) -> str | None:
        """What is wrong with the checkpoint, if anything. Ranks can each check a part of its files."""
        try:
            files = sorted(self._files(version).items())
        except (ValueError, KeyError, TypeError, AttributeError, FileNotFoundError):
            return f"{self._storage.url_of(_manifest(version))} cannot be read"
        for name, expected in files[part::parts]:
            try:
                if self._storage.scan(f"{_folder(version)}/{name}", Fingerprint.of) != expected:
                    return f"{self.url(version)}/{name} is not as it was written"
            except FileNotFoundError:
                return f"{self.url(version)}/{name} is missing"
        return None

    def discard(self, version: int) -> None:
        # The manifest goes first, so that a half-deleted folder is never taken for a checkpoint.
        self._storage.remove(_manifest(version))
        self._storage.remove(_folder(version))

    def take_shards(self, version: int, staged: Path) -> dict[str, Fingerprint]:
        """Moves one rank's files from its staging folder into the checkpoint."""
        files = {}
        for path in sorted(staged.iterdir()):
            with path.open("rb") as file:
                files[path.name] = Fingerprint.of(file)
            self._storage.upload(path, f"{_folder(version)}/{path.name}", move=True)
        return files

    def seal(self, version: int, files: Mapping[str, Fingerprint]) -> None:
        """Call once every rank's shards are in place."""
        manifest = {"version": version, "files": {name: asdict(files[name]) for name in sorted(files)}}
        self._storage.write(_manifest(version), json.dumps(manifest, indent=2).encode())

    def copy_from(self, other: Self, version: int) -> None:
        files = other._files(version)
        for name in files:
            self._storage.copy(other._storage, f"{_folder(version)}/{name}")
        self.seal(version, files)

    def prune(self, newest: int, keep: int, keep_best: bool = False) -> None:
        """Keep `newest` and the ones just before it, `keep` in all; a negative number keeps every one."""
        sealed, best = self.newest_first(newest), self.best() if keep_best else None
        kept = sealed if keep < 0 else sealed[: max(keep, 1)]
        for version in self._folders():
            if version < newest and version not in kept and version != best:
                self.discard(version)

    def keep_only(self, kept: Collection[int]) -> None:
        """For a run with no driver. It also removes the shards that a killed rank was still writing."""
        for version in set(self._folders()) - set(kept):
            self.discard(version)
        self._storage.revoke_unfinished_writes()

    def _folders(self) -> list[int]:
        return sorted(int(name) for name in self._storage.names("checkpoints") if name.isdecimal())

    def _files(self, version: int) -> dict[str, Fingerprint]:
        files = json.loads(self._storage.read(_manifest(version)))["files"]
        if any("/" in name for name in files):
            raise ValueError("a shard lies outside its folder")
        return {name: Fingerprint(**fields) for name, fields in files.items()}


def _folder(version: int) -> str:
    return f"checkpoints/{version:06d}"


def _manifest(version: int) -> str:
    return f"{_folder(version)}/manifest.json"
