"""Files under one fsspec URL, written so that each is whole or absent."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit

import fsspec
from fsspec.implementations.local import LocalFileSystem

from grpo_core.errors import InputError


class Storage:
    """Names are relative to the URL. It pickles as the URL, so any node can be handed one."""

    def __init__(self, url: str) -> None:
        try:
            if urlsplit(url).password:
                raise InputError(
                    "--output_dir holds a password, which would be saved with the run. "
                    "Give it in the environment or in fsspec's configuration."
                )
            self._fs, self._root = fsspec.url_to_fs(url)
        except (ImportError, ValueError) as error:
            raise InputError(f"Cannot open {url}: {error}") from error
        self.is_local = isinstance(self._fs, LocalFileSystem)
        self.url: str = self._root if self.is_local else url.rstrip("/")

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self.url,)

    def url_of(self, name: str) -> str:
        return f"{self.url}/{name}"

    def exists(self, name: str) -> bool:
        self._fs.invalidate_cache()  # other processes write here too
        return self._fs.exists(self._path(name))

    def names(self, folder: str) -> list[str]:
        self._fs.invalidate_cache()
        try:
            paths = self._fs.ls(self._path(folder), detail=False)
        except FileNotFoundError:
            return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)

    def size(self, name: str) -> int:
        return self._fs.size(self._path(name))

    def open(self, name: str) -> IO[bytes]:
        self._fs.invalidate_cache()
        return self._fs.open(self._path(name), "rb")

    def read(self, name: str) -> bytes:
        return self._fs.cat_file(self._path(name))

    def write(self, name: str, data: bytes) -> None:
        """Replaces any file of that name."""
        if self.is_local:
            with self._hidden_file(name, data) as hidden:
                hidden.replace(self._path(name))
        else:
            self._fs.pipe_file(self._prepared(name), data)

    def create(self, name: str, data: bytes) -> None:
        """Of any number of writers, one succeeds and the others get FileExistsError."""
        try:
            if self.is_local:
                with self._hidden_file(name, data) as hidden:
                    os.link(hidden, self._path(name))
            else:
                with self._fs.open(self._prepared(name), "xb") as file:
                    file.write(data)
        except OSError as error:
            # Stores word a lost race in different ways, and a retried request can lose to its first try.
            if not self.exists(name):
                raise
            if self.read(name) != data:
                raise FileExistsError(self.url_of(name)) from error

    def upload(self, source: Path, name: str) -> None:
        """For files too large to hold in memory."""
        if self.is_local:
            with self._hidden_file(name, b"") as hidden:
                shutil.copyfile(source, hidden)
                hidden.replace(self._path(name))
        else:
            self._fs.put_file(str(source), self._prepared(name))

    def remove(self, name: str) -> None:
        """A file or a folder, if it is there."""
        if self.exists(name):
            self._fs.rm(self._path(name), recursive=True)

    def _path(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}"

    def _prepared(self, name: str) -> str:
        path = self._path(name)
        self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        return path

    @contextmanager
    def _hidden_file(self, name: str, data: bytes) -> Iterator[Path]:
        """Beside its destination, and named so that readers of Parquet folders pass over it."""
        hidden = Path(self._prepared(name)).with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with hidden.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            yield hidden
        finally:
            hidden.unlink(missing_ok=True)
