"""Tokenised conversations and pairs, memory-mapped from the cache. Reading needs only NumPy and Arrow."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from grpo_core.data.mixture import Mixture, TokenisedSource

CHOSEN_FILE = "chosen.npy"
ROWS_PER_PART = 1024
SCHEMA = pa.schema(
    {
        "prompt_id": pa.string(),
        "sample_idx": pa.int32(),
        "prompt_tokens": pa.list_(pa.int32()),
        "response_tokens": pa.list_(pa.int32()),
        "loss_mask": pa.list_(pa.bool_()),
        "finish_reason": pa.string(),
        "columns": pa.string(),
        "teacher_tokens": pa.list_(pa.list_(pa.int32())),
        "teacher_logprobs": pa.list_(pa.list_(pa.float32())),
    }
)
"""A row for each conversation, or two for each pair, under the names that they have in a step's file."""


def part_file(folder: Path, index: int) -> Path:
    return folder / f"{index:06d}.arrow"


class CachedExamples(TokenisedSource[pa.Table]):
    """One source. Each part holds so many of its distinct rows, and notes what became of each."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        distinct, taken = np.unique(np.load(folder / CHOSEN_FILE), return_inverse=True)
        parts = [read_part(part_file(folder, i)) for i in range(-(-len(distinct) // ROWS_PER_PART))]
        notes = [json.loads(part.schema.metadata[b"notes"]) for part in parts]
        statuses = np.array([status for note in notes for status in note["statuses"]], object)
        is_kept = np.isin(statuses, ["whole", "cut", "prompt_mismatch", "no_reasoning"])
        self.statuses: dict[str, int] = Counter(statuses[taken].tolist())
        """How many of the mixture's rows are `whole`, kept with a flaw, or dropped for some reason."""
        self.places: dict[str, list[str]] = {}
        """Of the rows that are not `whole`, by status."""
        for status, place in (pair for note in notes for pair in note["places"]):
            self.places.setdefault(status, []).append(place)
        self.notes = dict(sum((Counter(note["notes"]) for note in notes), Counter[str]()))
        self.longest: int = max((note["longest"] for note in notes), default=0)
        self._keys = np.array([key for note in notes for key in note["keys"]], np.int64)
        self._order = (is_kept.cumsum() - 1)[taken[is_kept[taken]]]
        self._rows = pa.concat_tables([SCHEMA.empty_table(), *parts]).replace_schema_metadata()
        self._sides = len(self._rows) // max(int(is_kept.sum()), 1)
        digest = hashlib.sha256("".join(note["digest"] for note in notes).encode())
        digest.update(self._order.astype("<i8").data)
        self.fingerprint = digest.hexdigest()
        """Covers tokens, masks, a teacher's logprobs and order."""

    def __getitem__(self, position: int) -> pa.Table:
        return self._rows.slice(self._order[position] * self._sides, self._sides)

    def keys(self) -> NDArray[np.int64]:
        return self._keys[self._order]


class ExampleSet(Mixture[pa.Table]):
    """A mixture of conversations, each a table of one row, or of pairs, each a table of two."""

    def take(self, positions: Iterable[int]) -> pa.Table:
        return pa.concat_tables(self[position] for position in positions).combine_chunks()


def read_part(path: Path) -> pa.Table:
    with pa.memory_map(str(path)) as file:  # the mapping outlives its descriptor
        return pa.ipc.open_file(file).read_all()
