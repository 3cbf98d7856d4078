"""Turns the name of a source into its rows: a file, a data set of the `datasets` library, or a built-in."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grpo_core.common.errors import InputError
from grpo_core.common.files import open_bytes
from grpo_core.common.retries import with_hub_retries
from grpo_core.config.mixer import HUB_ID, Source
from grpo_core.data.addition import addition_pair_rows, addition_rows
from grpo_core.data.games import running_total_rows, wordle_rows
from grpo_core.data.readers import Row, read_rows

logger = logging.getLogger("grpo")

_BUILT_IN = {
    "builtin:addition": addition_rows,
    "builtin:addition_answers": addition_pair_rows,
    "builtin:running_total": running_total_rows,
    "builtin:wordle": wordle_rows,
}


@dataclass(frozen=True)
class Table:
    """A source's whole split, which can be read more than once."""

    label: str
    """What messages call it."""
    digest: str
    """A hash of its content. Names and times of files can stay the same when that changes."""
    rows: Callable[[], Iterator[Row]]
    num_rows: int | None = None
    """None if they must be read to be counted."""

    def rows_to_tokenise(self, source: Source) -> NDArray[np.int64]:
        """Indices of those that the mixture takes. It may read them all, so only for a cache's miss."""
        num_rows = self.num_rows or sum(1 for _ in self.rows())
        if not num_rows:
            raise InputError(f"{self.label} has no rows.")
        logger.info(f"Tokenising {self.label}, which has {num_rows:,} row(s).")
        return source.choose_rows(num_rows)

    def rows_at(self, indices: NDArray[np.int64]) -> Iterator[tuple[int, Row]]:
        """Each with its index: once, and in the table's order. No row after the last is read."""
        is_wanted = np.zeros(indices.max(initial=-1) + 1, bool)
        is_wanted[indices] = True
        return ((i, row) for i, row in zip(range(len(is_wanted)), self.rows(), strict=False) if is_wanted[i])


def open_source(source: Source) -> Table:
    name, local = source.name, os.path.expanduser(source.name)
    label = f"{name} ({source.split_name})"
    if name.startswith("builtin:"):
        if name not in _BUILT_IN:
            raise InputError(f"There is no {name}. The built-in sources are {', '.join(_BUILT_IN)}.")
        if source.split_name not in ("train", "test"):
            raise InputError(f"{name} has the splits train and test, not {source.split_name}.")
        records = _BUILT_IN[name](source.split_name)
        digest = hashlib.sha256(json.dumps(records).encode()).hexdigest()
        return Table(label, digest, lambda: _numbered(records, label), len(records))
    if os.path.isdir(local):
        return _library_table(label, source.split_name, path=os.path.abspath(local))
    if "://" not in name and Path(local).is_fifo():
        raise InputError(f"{name} is a pipe, but a source is read more than once. Save it to a file.")
    if source.is_file or os.path.exists(local):
        return Table(name, _digest([name]), lambda: read_rows(name))
    if hub_id := HUB_ID.fullmatch(name):
        return _library_table(label, source.split_name, **hub_id.groupdict())
    raise InputError(f"{name}: no such file or folder. A Hub id has the form owner/name.")


def hub_commits(sources: Iterable[Source], first_read: Mapping[str, str]) -> dict[str, str]:
    """The commit of each source that is on the Hub, by its name: as `first_read` has it, or else today's."""
    commits = dict(first_read)
    for source in sources:
        is_file = source.is_file or os.path.exists(os.path.expanduser(source.name))
        if (hub_id := HUB_ID.fullmatch(source.name)) and not is_file and source.name not in commits:
            with _loading(f"{source.name} ({source.split_name})", hub_id["path"]):
                commits[source.name] = with_hub_retries(partial(_builder, **hub_id.groupdict())).hash
    return commits


def at_commits(mixer_list: list[str], commits: Mapping[str, str]) -> list[str]:
    def pinned(word: str) -> str:
        if word not in commits or not (hub_id := HUB_ID.fullmatch(word)):
            return word
        return f"{hub_id['path']}@{commits[word]}" + (f":{hub_id['name']}" if hub_id["name"] else "")

    return [pinned(word) for word in mixer_list]


@contextmanager
def _loading(label: str, path: str) -> Iterator[None]:
    try:
        yield
    # The library reports a wrong name, split or file, and a Hub that is down, in many unrelated classes.
    except Exception as error:
        what = "cannot be loaded" if os.path.isdir(path) else "is not a local path, nor loadable from the Hub"
        hint = f" Name a subset as {path}:SUBSET." if "Config name is missing" in str(error) else ""
        raise InputError(f"{label} {what}.{hint} {error} {error.__cause__ or ''}".strip()) from error


def _library_table(label: str, split: str, path: str, **options: str | None) -> Table:
    import datasets  # Takes seconds, which runs on plain files should not pay.

    with _loading(label, path):
        if os.path.exists(os.path.join(path, "dataset_dict.json")):
            saved = datasets.load_from_disk(path, keep_in_memory=False)
            if split not in saved:
                raise ValueError(f"its splits are {', '.join(saved)}")
            dataset = saved[split]
        elif os.path.exists(os.path.join(path, "state.json")):
            dataset = datasets.load_from_disk(path, keep_in_memory=False)
        else:
            dataset = with_hub_retries(partial(_prepared, path, **options)).as_dataset(split)

    def rows() -> Iterator[Row]:
        batches = dataset.with_format(None).iter(batch_size=256)
        records = (dict(zip(b, row, strict=True)) for b in batches for row in zip(*b.values(), strict=True))
        return _numbered(records, label)

    return Table(label, _digest(file["filename"] for file in dataset.cache_files), rows, len(dataset))


def _prepared(path: str, **options: str | None) -> Any:
    builder = _builder(path, **options)
    builder.download_and_prepare()
    return builder


def _builder(path: str, name: str | None = None, revision: str | None = None) -> Any:
    import datasets
    from datasets.packaged_modules.cache.cache import Cache
    from huggingface_hub.constants import HF_HUB_CACHE

    # Otherwise every load is reported to a counter that is not the Hub that the user chose.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    builder = datasets.load_dataset_builder(path, name, revision=revision)
    # Without the Hub, the library takes the copy that it made last, of whatever revision.
    if revision and isinstance(builder, Cache):
        refs = Path(HF_HUB_CACHE, f"datasets--{path.replace('/', '--')}", "refs")
        commit = (refs / revision).read_text() if (refs / revision).is_file() else revision
        copy = Path(builder.cache_dir).parent / commit
        if not copy.is_dir():
            raise ValueError(f"The Hub is out of reach, and revision {revision} is not in the cache.")
        names = {"dataset_name": builder.dataset_name, "config_name": builder.config.name}
        builder = Cache(repo_id=path, version=copy.parent.name, hash=commit, **names)
    return builder


def _numbered(records: Iterable[dict[str, Any]], label: str) -> Iterator[Row]:
    return (Row(values, label, f"row {number}") for number, values in enumerate(records, start=1))


def _digest(urls: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for url in urls:
        with open_bytes(url) as stream:
            while chunk := stream.read(2**20):
                digest.update(chunk)
    return digest.hexdigest()
