"""Files under one fsspec URL, written so that each is whole or absent."""

import os
import shutil
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, TypeVar
from urllib.parse import urlsplit

import fsspec
from fsspec.implementations.local import LocalFileSystem

from grpo_core.common.errors import InputError, LeaseError
from grpo_core.common.redaction import without_credentials
from grpo_core.store.retrying import with_retries

T = TypeVar("T")

PATIENCE_SECONDS = 10.0
"""For a command that someone is waiting on. A run has `storage_timeout`."""
_FRESH_SECONDS = 1.0
_S3 = ("s3", "s3a")
_OBJECT_STORES = (*_S3, "gs", "gcs")


class Storage:
    """Names are relative to the URL. It pickles as its arguments, so any node can be handed one.

    A passing failure is tried again for `patience` seconds, and any other raises StorageError.
    Once a file named `fence` exists, every change raises LeaseError.
    """

    def __init__(self, url: str, patience: float = PATIENCE_SECONDS, fence: str | None = None) -> None:
        try:
            if "://" in url and without_credentials(url) != url:
                raise InputError(
                    f"The URL of {url} holds a password or a key, which would be saved with the run. "
                    "Give it in the environment or in fsspec's configuration."
                )
            self._fs, self._root = fsspec.url_to_fs(url)
        except (ImportError, ValueError) as error:
            raise InputError(f"Cannot open {url}: {error}") from error
        self.is_local = isinstance(self._fs, LocalFileSystem)
        self._is_bucket, self._is_s3 = (urlsplit(url).scheme in kind for kind in (_OBJECT_STORES, _S3))
        self.url: str = self._root if self.is_local else url.rstrip("/")
        self._patience, self._fence = patience, fence

    def __reduce__(self) -> tuple[type, tuple[str, float, str | None]]:
        return type(self), (self.url, self._patience, self._fence)

    def url_of(self, name: str) -> str:
        return f"{self.url}/{name}"

    def exists(self, name: str) -> bool:
        try:
            self._read(name, self._fs.info)  # fsspec's own `exists` takes any failure for a no
        except FileNotFoundError:
            return False
        return True

    def names(self, folder: str) -> list[str]:
        try:
            paths = self._read(folder, lambda path: self._fs.ls(path, detail=False))
        except FileNotFoundError:
            return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)

    def folders(self) -> list[str]:
        """The names of those at the top."""
        entries = self._read("", lambda path: self._fs.ls(path, detail=True))
        paths = [entry["name"] for entry in entries if entry["type"] == "directory"]
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)

    def files(self, folder: str) -> list[str]:
        """The names of all but hidden files, at any depth."""
        names = (path.removeprefix(self._path("")) for path in self._read(folder, self._fs.find))
        return [name for name in names if "/." not in name]

    def sizes(self, folder: str) -> dict[str, int]:
        """The bytes of every file, at any depth, by its name."""
        found = self._read(folder, lambda path: self._fs.find(path, detail=True))
        return {path.removeprefix(self._path("")): about["size"] for path, about in found.items()}

    def size(self, name: str) -> int:
        return self._read(name, self._fs.size)

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        return self._read(name, lambda path: self._fs.cat_file(path, start=start, end=end))

    def scan(self, name: str, digest: Callable[[IO[bytes]], T]) -> T:
        """What `digest` makes of the open file. After a passing failure it starts over."""

        def attempt(path: str) -> T:
            with self._fs.open(path, "rb") as file:
                return digest(file)

        return self._read(name, attempt)

    def write(self, name: str, data: bytes) -> None:
        """Replaces any file of that name."""

        def attempt(path: str) -> None:
            if self.is_local:
                self._put_whole(path, lambda hidden: hidden.write_bytes(data), os.replace)
            elif self._fence and self._is_s3:
                self._put_unless_changed(name, data)
            else:
                self._fs.pipe_file(path, data)

        self._change(name, attempt)

    def create(self, name: str, data: bytes) -> None:
        """Of any number of writers, one succeeds and the others get FileExistsError."""

        def attempt(path: str) -> None:
            try:
                if self.is_local:
                    self._put_whole(path, lambda hidden: hidden.write_bytes(data), os.link)
                elif self._is_bucket:  # an open file leaves its parts behind if it fails, and they are billed
                    self._fs.pipe_file(path, data, mode="create")
                else:
                    with self._fs.open(path, "xb") as file:
                        file.write(data)
            except OSError as error:
                # Stores word a lost race in different ways, and a retried request can lose to its first try.
                if not self.exists(name):
                    raise
                if self.read(name) != data:
                    raise FileExistsError(self.url_of(name)) from error

        self._change(name, attempt)

    def upload(self, source: Path, name: str, move: bool = False) -> None:
        """For files too large to hold in memory. With `move`, `source` is on a local folder's own disk."""

        def attempt(path: str) -> None:
            if not self.is_local:
                self._fs.put_file(str(source), path)
            elif move:  # not a link, which BeeGFS and AFS refuse between folders
                _flush(source)
                self.check_fence()
                source.replace(path)
            else:
                self._put_whole(path, lambda hidden: shutil.copyfile(source, hidden), os.replace)

        self._change(name, attempt)
        if move and self.is_local:
            self._read(name, lambda path: _flush(Path(path).parent))
        elif move:
            source.unlink()

    def copy(self, other: "Storage", name: str) -> None:
        """From the file of that name in `other`."""
        if other.is_local:
            self.upload(Path(other.url_of(name)), name)
            return
        with TemporaryDirectory(prefix="grpo-copy-") as scratch:
            other._read(name, lambda path: other._fs.get_file(path, f"{scratch}/file"))
            self.upload(Path(scratch, "file"), name)

    def remove(self, name: str) -> None:
        """A file or a folder, if it is there."""

        def attempt(path: str) -> None:
            if not self.exists(name):
                return
            if self._is_bucket:
                # `rm` takes the path for a pattern, and passes over keys that the store will not delete.
                for file in self._fs.find(path):
                    self.check_fence()
                    self._fs.rm_file(file)
            else:
                self.check_fence()
                self._fs.rm(path, recursive=True)

        self._change(name, attempt, needs_folder=False)

    def check_fence(self) -> None:
        """Asks again after a late answer, since this process may have been frozen while it waited."""
        for _ in range(2):
            asked = time.time()  # a monotonic clock stands still while a machine is suspended
            if self._fence and self.exists(self._fence):
                raise LeaseError(f"Another driver has taken over {self.url}, so this one stops.")
            if time.time() - asked < _FRESH_SECONDS:
                return

    def revoke_unfinished_writes(self) -> None:
        """A fenced writer that froze after its last check then finds nothing to put in place."""
        if self.is_local:
            for path in list(Path(self.url).rglob(".*.fenced")):
                if path.is_dir():
                    shutil.rmtree(path, ignore_errors=True)
                else:
                    path.unlink(missing_ok=True)

    def _read(self, name: str, action: Callable[[str], T]) -> T:
        def attempt() -> T:
            self._fs.invalidate_cache()  # other processes write here too
            return action(self._path(name))

        return with_retries(attempt, f"read {self.url_of(name)}", self._patience)

    def _change(self, name: str, action: Callable[[str], object], needs_folder: bool = True) -> None:
        def attempt() -> None:
            self.check_fence()
            if needs_folder and not self._is_bucket:  # there, s3fs would try to create the bucket
                self._fs.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)
            try:
                action(self._path(name))
            except FileNotFoundError:
                self.check_fence()
                raise

        with_retries(attempt, f"write {self.url_of(name)}", self._patience)

    def _path(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}"

    def _put_unless_changed(self, name: str, data: bytes) -> None:
        """So that a writer that freezes after its last check cannot replace what its successor stores."""
        try:
            condition = {"IfMatch": self._read(name, self._fs.info)["ETag"]}
        except FileNotFoundError:
            condition = {"IfNoneMatch": "*"}
        self.check_fence()
        with suppress(Exception):
            self._fs.pipe_file(self._path(name), data, **condition)
            return
        # With no successor, the store refuses such conditions, or a retried request lost to its first try.
        self.check_fence()
        self._fs.pipe_file(self._path(name), data)

    def _put_whole(self, path: str, fill: Callable[[Path], object], put: Callable[[Path, str], None]) -> None:
        """Through a file beside `path`, named so that readers of Parquet folders pass over it."""
        hidden = Path(path).with_name(f".{uuid.uuid4().hex}.{'fenced' if self._fence else 'partial'}")
        try:
            fill(hidden)
            _flush(hidden)
            self.check_fence()
            put(hidden, path)
            _flush(hidden.parent)
        finally:
            hidden.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    """So that what we have called stored is still there after a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
