"""`metrics/`: a row per step and a column per metric."""

import logging
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import groupby
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from grpo_core.store.storage import Storage

logger = logging.getLogger("grpo")

STEPS_PER_FILE = 100
HELD_OUT_SIGNS = {"eval/scores": 1, "eval/loss": -1}
"""A run has one of these. Times its sign, more is better."""

Row = Mapping[str, Any]
"""A `step`, and its metrics. Those that it lacks may be None."""


class MetricsTable:
    """Every file has the same columns, because readers of a Parquet folder trust the first file's."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._firsts = {int(n.partition(".")[0]) for n in storage.names("metrics") if n.endswith(".parquet")}
        self._cached: tuple[int, dict[int, dict[str, float]]] = (-1, {})

    @cached_property
    def _columns(self) -> set[str]:
        """Only a writer needs them, and they take a read of every file."""
        return {name for first in self._firsts for row in self._rows(first).values() for name in row}

    def row(self, step: int) -> dict[str, float]:
        return dict(self._rows(step - step % STEPS_PER_FILE).get(step, {}))

    def record(self, step: int, metrics: Mapping[str, float]) -> None:
        """Adds to the step's row."""
        self.record_all({step: metrics})

    def record_all(self, rows: Mapping[int, Mapping[str, float]]) -> None:
        if not (columns := set[str]().union(*rows.values())) <= self._columns:
            self._columns |= columns
            for first in sorted(self._firsts):
                self._write(first)
        for first, steps in groupby(sorted(rows), lambda step: step - step % STEPS_PER_FILE):
            for step in steps:
                self._rows(first).setdefault(step, {}).update(rows[step])
            self._write(first)

    def _rows(self, first: int) -> dict[int, dict[str, float]]:
        if self._cached[0] != first:
            stored = self._read(first) if first in self._firsts else []
            rows = {row.pop("step"): {k: v for k, v in row.items() if v is not None} for row in stored}
            self._cached = (first, rows)
        return self._cached[1]

    def _read(self, first: int) -> list[dict[str, Any]]:
        if (table := _read_file(self._storage, metrics_name(first))) is None:
            logger.warning("%s is damaged, so counts as empty.", self._storage.url_of(metrics_name(first)))
            return []
        return table.to_pylist()

    def _write(self, first: int) -> None:
        schema = pa.schema({"step": pa.int32()} | dict.fromkeys(sorted(self._columns), pa.float64()))
        rows = [{"step": step, **row} for step, row in sorted(self._rows(first).items())]
        sink = pa.BufferOutputStream()
        pq.write_table(pa.Table.from_pylist(rows, schema), sink, write_page_checksum=True)
        self._storage.write(metrics_name(first), sink.getvalue().to_pybytes())
        self._firsts.add(first)


def read_rows(storage: Storage, columns: Collection[str] | None = None) -> list[Row]:
    """In order of step, with only the metrics that each has. A damaged file is passed over."""
    return rows_in(read_metrics_files(storage, lambda name: columns is None or name in columns).values())


def rows_in(tables: Iterable[pa.Table | None]) -> list[Row]:
    rows = (row for table in tables if table is not None for row in table.to_pylist())
    return [{name: value for name, value in row.items() if value is not None} for row in rows]


def best_version(rows: Iterable[Row]) -> int | None:
    """The trained policy with the best held-out score, and of equals the first."""
    merits = {
        row["step"]: sign * row[name]
        for row in rows
        for name, sign in HELD_OUT_SIGNS.items()
        if row["step"] and math.isfinite(row.get(name, math.nan))
    }
    return max(merits, key=merits.__getitem__, default=None)


def read_metrics_files(
    storage: Storage, is_wanted: Callable[[str], bool] = bool
) -> dict[str, pa.Table | None]:
    """By name, with `step` and the wanted columns."""
    names = [f"metrics/{name}" for name in storage.names("metrics") if name.endswith(".parquet")]
    with ThreadPoolExecutor(16) as pool:
        return dict(
            zip(names, pool.map(lambda name: _read_file(storage, name, is_wanted), names), strict=True)
        )


def metrics_name(first: int) -> str:
    return f"metrics/{first:06d}.parquet"


def _read_file(storage: Storage, name: str, is_wanted: Callable[[str], bool] = bool) -> pa.Table | None:
    """None if it is damaged: neither training nor the samples depend on it."""
    data = storage.read(name)  # in one go, as a live run replaces it
    try:
        file = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
        table = file.read([name for name in file.schema_arrow.names if name == "step" or is_wanted(name)])
    except (pa.ArrowException, OSError, ValueError):
        return None
    return table if "step" in table.column_names else None
