"""Turns the name of a source into its rows: a file, a data set of the `datasets` library, or a built-in."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grpo_core.common.errors import InputError
from grpo_core.common.files import open_bytes
from grpo_core.config.mixer import HUB_ID, Source
from grpo_core.config.naming import json_hash
from grpo_core.data.builtin import BUILT_IN
from grpo_core.data.hub import current_commit, load_split
from grpo_core.data.readers import read_rows
from grpo_core.data.rows import Row

logger = logging.getLogger("grpo")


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
        if name not in BUILT_IN:
            raise InputError(f"There is no {name}. The built-in sources are {', '.join(BUILT_IN)}.")
        if source.split_name not in ("train", "test"):
            raise InputError(f"{name} has the splits train and test, not {source.split_name}.")
        records = BUILT_IN[name](source.split_name)
        return Table(label, json_hash(records), lambda: _numbered(records, label), len(records))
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
            label = f"{source.name} ({source.split_name})"
            commits[source.name] = current_commit(label, **hub_id.groupdict())
    return commits


def at_commits(mixer_list: list[str], commits: Mapping[str, str]) -> list[str]:
    def pinned(word: str) -> str:
        if word not in commits or not (hub_id := HUB_ID.fullmatch(word)):
            return word
        return f"{hub_id['path']}@{commits[word]}" + (f":{hub_id['name']}" if hub_id["name"] else "")

    return [pinned(word) for word in mixer_list]


def _library_table(label: str, split: str, path: str, **options: str | None) -> Table:
    dataset = load_split(label, split, path, **options)

    def rows() -> Iterator[Row]:
        batches = dataset.with_format(None).iter(batch_size=256)
        records = (dict(zip(b, row, strict=True)) for b in batches for row in zip(*b.values(), strict=True))
        return _numbered(records, label)

    return Table(label, _digest(file["filename"] for file in dataset.cache_files), rows, len(dataset))


def _numbered(records: Iterable[dict[str, Any]], label: str) -> Iterator[Row]:
    return (Row(values, label, f"row {number}") for number, values in enumerate(records, start=1))


def _digest(urls: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for url in urls:
        with open_bytes(url) as stream:
            hashlib.file_digest(stream, lambda: digest)
    return digest.hexdigest()
