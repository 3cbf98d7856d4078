"""What the page reads in place of a run's log: small files that are made from each step once, and kept.

A step has its totals as JSON and a row for each sample as Parquet. For searching, it has those rows again
with their decoded text. A file of the log never changes, so a live run only ever adds to its index.
"""

import itertools
import json
import os
import threading
import time
from collections.abc import Callable
from concurrent import futures
from dataclasses import asdict
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from grpo_core.analysis.scan import StepTotals, sample_starts, scan_step
from grpo_core.analysis.stored_run import Split, StoredRun
from grpo_core.analysis.view.bulk_decoding import bulk_decoder
from grpo_core.analysis.view.history import Setup, setup_of
from grpo_core.common.errors import InputError, RunError, StorageError
from grpo_core.config.naming import json_hash
from grpo_core.store.storage import Storage

Kind = Literal["samples", "text"]
SPLITS: tuple[Split, ...] = ("training", "held-out")
_THREADS = 4
_READING = threading.Semaphore(_THREADS)  # of all runs together, since each holds a whole step in memory
_FEW_STEPS, _FEW_STEPS_SECONDS = 20, 3.0  # worth a longer wait, so that a small run never shows half read
_PAUSE_SECONDS = 0.7  # of the work in the background, whose hold on the interpreter would delay a page


class _Step(NamedTuple):
    split: Split
    number: int
    size: int
    """Of its file. It tells a step that was deleted and sampled again from the first."""

    def file(self, suffix: str) -> str:
        return f"{self.split}-{self.number:06d}-{self.size}.{suffix}"


class RunIndex:
    """Any thread may call it. It knows the steps that were stored at the last `refresh`."""

    def __init__(self, run: StoredRun, folder: Path) -> None:
        self.run, self._folder, self._storage = run, folder, Storage(str(folder))
        self._steps: dict[Split, dict[int, _Step]] = {}
        self._made: set[str] = set()
        self._totals: dict[_Step, tuple[StepTotals, str]] = {}
        self._jobs: dict[tuple[Kind, _Step], futures.Future[None]] = {}
        self._pools = {kind: futures.ThreadPoolExecutor(_THREADS, kind) for kind in ("samples", "text")}
        self._lock = threading.Lock()
        self._paused_until = 0.0
        self.damaged: dict[_Step, str] = {}
        """The error of each step that cannot be read."""
        self.rows = lru_cache(maxsize=2)(self._rows)
        self.refresh()

    def refresh(self) -> None:
        steps: dict[Split, dict[int, _Step]] = {}
        for split in SPLITS:
            is_rescored_away = split == "held-out" and self.run.rescore_name
            sizes = {} if is_rescored_away else self.run.log_of(split).sizes()
            steps[split] = {number: _Step(split, number, size) for number, size in sizes.items()}
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        with self._lock:
            self._steps, self._made = steps, set(os.listdir(self._folder))

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(cancel_futures=True)

    def steps(self, split: Split) -> list[int]:
        return list(self._steps[split])

    def catch_up(self, kind: Kind, patience: float | None) -> tuple[int, int]:
        """Makes what is missing, in the background after `patience` seconds. Returns steps done, of all."""
        started, wanted = [], [step for split in SPLITS for step in self._steps[split].values()]
        for key in [key for key, job in self._jobs.copy().items() if job.done()]:
            if job := self._jobs.pop(key, None):
                job.result()  # the next call tries again
        with self._lock:
            for step in _coarse_to_fine([step for step in wanted if self._lacks(kind, step)]):
                if (kind, step) not in self._jobs:
                    self._jobs[kind, step] = self._pools[kind].submit(self._make_in_turn, kind, step)
                    started.append(self._jobs[kind, step])
        if patience is not None and len(started) <= _FEW_STEPS:
            patience = _FEW_STEPS_SECONDS
        done, unfinished = futures.wait(started, patience, futures.FIRST_EXCEPTION)
        if unfinished:
            self.make_way()
        for job in done:
            job.result()
        return sum(not self._lacks(kind, step) for step in wanted), len(wanted)

    def make_way(self) -> None:
        """For a page that someone is waiting for."""
        self._paused_until = time.monotonic() + _PAUSE_SECONDS

    def files(self, kind: Kind, split: Split) -> dict[int, str]:
        """The paths of those that have been made, by step."""
        names = {number: step.file(f"{kind}.parquet") for number, step in self._steps[split].items()}
        return {number: f"{self._folder}/{name}" for number, name in names.items() if name in self._made}

    def file(self, kind: Kind, split: Split, number: int) -> str:
        """Makes it now, if need be."""
        self._make(kind, step := self.step(split, number))
        return f"{self._folder}/{step.file(f'{kind}.parquet')}"

    def totals(self, split: Split) -> dict[int, StepTotals]:
        return {number: self._stored(split, number)[0] for number in self.files("samples", split)}

    def setups(self) -> dict[int, Setup]:
        """At the first training step, and at each whose settings or code differ from the one before."""
        names = {number: self._stored("training", number)[1] for number in self.files("samples", "training")}
        stretches = itertools.groupby(names, names.get)
        return {next(steps): json.loads((self._folder / str(name)).read_bytes()) for name, steps in stretches}

    def step(self, split: Split, number: int) -> _Step:
        if number not in self._steps[split]:
            raise InputError(f"{self.run.log_of(split).url(number)} is not stored.")
        return self._steps[split][number]

    @cached_property
    def _decoder(self) -> Callable[[pa.ListArray], list[str]]:
        return bulk_decoder(self.run)

    def _rows(self, step: _Step) -> pa.Table:
        return self.run.log_of(step.split).read(step.number)[0]

    def _stored(self, split: Split, number: int) -> tuple[StepTotals, str]:
        if (step := self._steps[split][number]) not in self._totals:
            stored = json.loads((self._folder / step.file("json")).read_bytes())
            self._totals[step] = StepTotals(**stored["totals"]), stored["setup"]
        return self._totals[step]

    def _lacks(self, kind: Kind, step: _Step) -> bool:
        return step.file(f"{kind}.parquet") not in self._made and step not in self.damaged

    def _make_in_turn(self, kind: Kind, step: _Step) -> None:
        time.sleep(max(self._paused_until - time.monotonic(), 0))
        try:
            with _READING:
                self._make(kind, step)
        except StorageError:
            raise
        except RunError as error:
            self.damaged = self.damaged | {step: str(error)}

    def _make(self, kind: Kind, step: _Step) -> None:
        if (name := step.file(f"{kind}.parquet")) in self._made:
            return
        table, sink = self._scan(step) if kind == "samples" else self._decode(step), pa.BufferOutputStream()
        # A search spends most of its time unpacking text, and LZ4 is the quickest to unpack.
        pq.write_table(table, sink, compression="lz4", use_dictionary=False, write_statistics=False)
        self._storage.write(name, sink.getvalue().to_pybytes())
        with self._lock:
            self._made.add(name)

    def _scan(self, step: _Step) -> pa.Table:
        totals, samples, footer = scan_step(self.run, step.split, step.number)
        if (
            name := f"setup-{json_hash([footer.settings, footer.reward_hashes])[:16]}.json"
        ) not in self._made:
            self._storage.write(name, json.dumps(setup_of(footer.config, footer.reward_hashes)).encode())
            self._made.add(name)
        self._storage.write(step.file("json"), json.dumps({"totals": asdict(totals), "setup": name}).encode())
        return samples

    def _decode(self, step: _Step) -> pa.Table:
        samples = pq.ParquetFile(self.file("samples", step.split, step.number)).read()
        rows, _ = self.run.log_of(step.split).read(step.number, ["group_id", "sample_idx", "response_tokens"])
        segments = [text for chunk in rows["response_tokens"].chunks for text in self._decoder(chunk)]
        bounds = itertools.pairwise([*sample_starts(rows), len(rows)])
        texts = ["\n".join(segments[start:end]) for start, end in bounds]
        return samples.append_column("text", pa.array(texts, pa.large_string()))


def _coarse_to_fine(steps: list[_Step]) -> list[_Step]:
    """Both ends, then the middle, then the quarters, so that a curve has its shape long before its detail."""
    last = max((step.number for step in steps), default=0)
    return sorted(
        steps, key=lambda s: (s.split == "training" and 0 < s.number < last, -(s.number & -s.number))
    )
