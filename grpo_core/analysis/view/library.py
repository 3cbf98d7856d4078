"""The runs of one folder, each with its index in the user's cache."""

import hashlib
import os
import shutil
import threading
from contextlib import suppress
from importlib import resources
from pathlib import Path

from grpo_core.analysis.stored_run import Split, StoredRun, open_run
from grpo_core.analysis.view.index import RunIndex
from grpo_core.common.caches import cache_folder
from grpo_core.common.errors import InputError
from grpo_core.config.naming import json_hash
from grpo_core.store.storage import Storage

CACHE_BYTES = 20 * 2**30
_OPEN_RUNS = 24  # each may hold a tokenizer and two steps
_MAKERS = ("scan.py", "view/index.py", "view/bulk_decoding.py", "view/history.py")


class Library:
    def __init__(self, url: str) -> None:
        self._storage = Storage(url)
        self.url = self._storage.url
        self._cache = cache_folder("view")
        self._indexes: dict[str, RunIndex] = {}
        self._last_opened: dict[str, str] = {}  # by a run's name, the key of its index
        self._lock = threading.Lock()
        # This is in each index's key, so that no release reads what another one made of a step.
        sources = (resources.files("grpo_core.analysis") / name for name in _MAKERS)
        self._code = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()

    def open(self, name: str) -> tuple[StoredRun, RunIndex]:
        """As it is now. `name` is RUN, or RUN/rescored/NAME."""
        folder, _, rescored = name.partition("/rescored/")
        run = open_run(self._url_of(folder), rescored or None)
        has_text = run.folder.storage.exists("tokenizer/tokenizer.json")
        key = json_hash([run.folder.url, rescored, run.record.start_time, has_text, self._code])[:32]
        with self._lock:
            if index := self._indexes.pop(key, None):
                index.refresh()
            else:
                index = RunIndex(run, self._cache / key)
                os.utime(self._cache / key)
            self._indexes[key], self._last_opened[name] = index, key
            if len(self._indexes) > _OPEN_RUNS:
                self._indexes.pop(next(iter(self._indexes))).close()
        return run, index

    def index_with(self, name: str, split: Split, step: int | None) -> RunIndex:
        """A stored step never changes, so reading one that is known needs no new look at the run."""
        index = self._indexes.get(self._last_opened.get(name, ""))
        return index if index and step in index.steps(split) else self.open(name)[1]

    def close(self) -> None:
        """Also deletes the indexes that were opened longest ago, as far as the cache is over its limit."""
        for index in self._indexes.values():
            index.close()
        with suppress(OSError):  # another view may be doing the same
            used = 0
            for folder in sorted(self._cache.iterdir(), key=lambda folder: -folder.stat().st_mtime):
                used += _bytes_in(folder)
                if used > CACHE_BYTES and folder.name not in self._indexes:
                    shutil.rmtree(folder)

    def _url_of(self, name: str) -> str:
        """Never outside the folder."""
        if self._storage.exists("run.json"):
            if name == self.url.rpartition("/")[2]:
                return self.url
        elif name in self._storage.names(""):
            return self._storage.url_of(name)
        raise InputError(f"{self.url} has no run named {name}.")


def _bytes_in(folder: Path) -> int:
    return sum(entry.stat().st_size for entry in os.scandir(folder))
