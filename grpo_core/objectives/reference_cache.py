"""`reference/`: DPO's logprobs under the starting model, computed once and stored part by part."""

import hashlib
import math
import time
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from grpo_core.common.rollouts import Sample
from grpo_core.data.example_set import ExampleSet
from grpo_core.data.order import epoch_order
from grpo_core.store.examples import example_samples, step_table, with_columns
from grpo_core.store.log import Footer, StepLog
from grpo_core.store.storage import Storage

PAIRS_PER_PART = 512

Logprobs = Callable[[Sequence[Sample]], NDArray[np.float64]]


class ReferenceCache:
    """Parts follow the first epoch's order, so a run of a few steps needs only the first few."""

    def __init__(
        self, storage: Storage, pairs: ExampleSet, model_fingerprint: str, seed: int, most_pairs: int
    ) -> None:
        key = hashlib.sha256(f"{model_fingerprint} {pairs.fingerprint} {seed}".encode()).hexdigest()[:16]
        self._log, self._pairs = StepLog(storage, f"reference/{key}"), pairs
        self._order = epoch_order(len(pairs), seed, 0)
        self._part_of = np.argsort(self._order) // PAIRS_PER_PART
        self._logprobs_N2 = np.full((len(pairs), 2), np.nan)
        self._needed_parts = math.ceil(min(len(pairs), most_pairs) / PAIRS_PER_PART)
        self._loaded: set[int] = set()

    def missing_parts(self) -> list[int]:
        return sorted(set(range(self._needed_parts)) - set(self._log.steps()))

    def fill(self, part: int, logprobs: Logprobs) -> None:
        started = time.monotonic()
        positions = self._order[part * PAIRS_PER_PART : (part + 1) * PAIRS_PER_PART]
        table = step_table(self._pairs.take(positions), 0, 0, positions, len(self._pairs))
        chosen, rejected = logprobs(example_samples(table)).reshape(-1, 2).T
        stored = pa.table({"position": positions, "chosen": chosen, "rejected": rejected})
        self._log.commit(part, stored, Footer({}, {"time/total": time.monotonic() - started}))

    def added_to(self, table: pa.Table) -> pa.Table:
        positions = table["position"].to_numpy()
        for part in set(self._part_of[positions].tolist()) - self._loaded:
            stored, _ = self._log.read(part)
            sides = [stored[side].to_numpy() for side in ("chosen", "rejected")]
            self._logprobs_N2[stored["position"].to_numpy()] = np.stack(sides, axis=1)
            self._loaded.add(part)
        values = self._logprobs_N2[positions, table["sample_idx"].to_numpy()]
        return with_columns(table, {"reference_logprob": pa.array(values)})
