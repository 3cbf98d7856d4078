"""`checkpoints/`: a folder of shards per policy version, which counts once its manifest is written."""

import json
import logging

from grpo_core.store.storage import Storage

logger = logging.getLogger("grpo")


class Checkpoints:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def url(self, version: int) -> str:
        return self._storage.url_of(_folder(version))

    def versions(self) -> list[int]:
        return [version for version in self._folders() if self._storage.exists(_manifest(version))]

    def latest(self) -> int:
        """The newest checkpoint whose files are all there, or 0: the model that the run started from."""
        for version in reversed(self.versions()):
            if self._is_whole(version):
                return version
            logger.warning("Passing over %s, whose files do not match its manifest.", self.url(version))
        return 0

    def discard(self, version: int) -> None:
        # The manifest goes first, so that a half-deleted folder is never taken for a checkpoint.
        self._storage.remove(_manifest(version))
        self._storage.remove(_folder(version))

    def seal(self, version: int) -> None:
        """Call once every rank has written its shards."""
        manifest = {"version": version, "files": self._sizes(version)}
        self._storage.write(_manifest(version), json.dumps(manifest, indent=2).encode())

    def prune(self, newest: int, keep: int) -> None:
        """Keep `newest` and the ones just before it, `keep` in all; a negative number keeps every one."""
        if keep >= 0:
            kept = [version for version in self.versions() if version <= newest][-max(keep, 1) :]
            for version in self._folders():
                if version < newest and version not in kept:
                    self.discard(version)

    def _folders(self) -> list[int]:
        return sorted(int(name) for name in self._storage.names("checkpoints") if name.isdecimal())

    def _sizes(self, version: int) -> dict[str, int]:
        names = [name for name in self._storage.names(_folder(version)) if name != "manifest.json"]
        return {name: self._storage.size(f"{_folder(version)}/{name}") for name in names}

    def _is_whole(self, version: int) -> bool:
        try:
            expected = json.loads(self._storage.read(_manifest(version)))["files"]
        except (ValueError, KeyError):
            return False
        return expected.items() <= self._sizes(version).items()


def _folder(version: int) -> str:
    return f"checkpoints/{version:06d}"


def _manifest(version: int) -> str:
    return f"{_folder(version)}/manifest.json"
