"""`metrics/`: a row per step and a column per metric."""

from collections.abc import Mapping
from itertools import groupby

import pyarrow as pa
import pyarrow.parquet as pq

from grpo_core.store.storage import Storage

STEPS_PER_FILE = 100


class MetricsTable:
    """Every file has the same columns, because readers of a Parquet folder trust the first file's."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._firsts = {int(n.partition(".")[0]) for n in storage.names("metrics") if n.endswith(".parquet")}
        self._columns: set[str] = set()
        self._cached: tuple[int, dict[int, dict[str, float]]] = (-1, {})
        for first in self._firsts:
            self._columns.update(*self._rows(first).values())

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
            stored = []
            if first in self._firsts:
                stored = pq.ParquetFile(pa.BufferReader(self._storage.read(_name(first)))).read().to_pylist()
            rows = {row.pop("step"): {k: v for k, v in row.items() if v is not None} for row in stored}
            self._cached = (first, rows)
        return self._cached[1]

    def _write(self, first: int) -> None:
        schema = pa.schema({"step": pa.int32()} | dict.fromkeys(sorted(self._columns), pa.float64()))
        rows = [{"step": step, **row} for step, row in sorted(self._rows(first).items())]
        sink = pa.BufferOutputStream()
        pq.write_table(pa.Table.from_pylist(rows, schema), sink)
        self._storage.write(_name(first), sink.getvalue().to_pybytes())
        self._firsts.add(first)


def _name(first: int) -> str:
    return f"metrics/{first:06d}.parquet"
