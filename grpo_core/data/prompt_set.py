"""Tokenised prompts, memory-mapped from the cache. Reading them needs only NumPy and Arrow."""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from grpo_core.common.rollouts import Prompt
from grpo_core.data.mixture import Mixture, TokenisedSource

ROWS_FILE, ORDER_FILE, SUMMARY_FILE = "rows.arrow", "order.npy", "summary.json"
SCHEMA = pa.schema(
    {
        "prompt_id": pa.string(),
        "tokens": pa.list_(pa.int32()),
        "datasets": pa.list_(pa.string()),
        "ground_truths": pa.list_(pa.string()),
        "columns": pa.string(),
        "setup": pa.string(),
        "place": pa.string(),
        "key": pa.int64(),
    }
)


@dataclass
class Summary:
    """Of one source. Its counts are of distinct rows, however often the mixture takes each."""

    fingerprint: str = ""
    """Covers tokens, verifiers, ground truths, columns and order."""
    num_rows: int = 0
    longest: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    """By reason: `too_long`, `empty_prompt` or `empty_ground_truth`."""
    dropped_places: dict[str, list[str]] = field(default_factory=dict)
    """Of the first few."""
    shortest_too_long: int | None = None
    notes: dict[str, int] = field(default_factory=dict)
    datasets: list[str] = field(default_factory=list)
    tools: list[str] = field(default_factory=list)
    unknown_tools: list[str] = field(default_factory=list)
    needs_reward: bool = False


class CachedSource(TokenisedSource[Prompt]):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.summary = summary = Summary(**json.loads((folder / SUMMARY_FILE).read_text()))
        self.fingerprint, self.longest, self.notes = summary.fingerprint, summary.longest, summary.notes
        self._order = np.load(folder / ORDER_FILE, mmap_mode="r")
        self._rows = pa.ipc.open_file(pa.memory_map(str(folder / ROWS_FILE))).read_all()

    def __getitem__(self, position: int) -> Prompt:
        index = int(self._order[position])
        return Prompt(
            prompt_id=self._rows["prompt_id"][index].as_py(),
            tokens_P=np.array(self._rows["tokens"][index].values, dtype=np.int32),
            datasets=tuple(self._rows["datasets"][index].as_py()),
            ground_truths=tuple(self._rows["ground_truths"][index].as_py()),
            columns=self._rows["columns"][index].as_py(),
            setup=self._rows["setup"][index].as_py(),
        )

    def keys(self) -> NDArray[np.int64]:
        return self._rows["key"].to_numpy()[self._order]

    def one_token_places(self) -> list[str]:
        return self._rows["place"].filter(pc.equal(pc.list_value_length(self._rows["tokens"]), 1)).to_pylist()

    def takes(self, rows: Collection[int]) -> NDArray[np.bool_]:
        """For each position, whether it has one of these rows of the cache."""
        return np.isin(self._order, list(rows))

    def ground_truths(self) -> Iterator[tuple[int, str, str, str]]:
        """Each verifier and ground truth, after its row's index in the cache and place in the source."""
        # Read and not mapped, so that a pass over all rows leaves none of them resident.
        with pa.OSFile(str(self.folder / ROWS_FILE)) as file:
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
            names = ["datasets", "ground_truths", "place"]
            rows = (row for batch in batches for row in batch.select(names).to_pylist())
            for index, row in enumerate(rows):
                for dataset, truth in zip(row["datasets"], row["ground_truths"], strict=True):
                    yield index, row["place"], dataset, truth


class PromptSet(Mixture[Prompt]):
    """A mixture of prompts."""

    def __init__(self, sources: Sequence[CachedSource] = ()) -> None:
        super().__init__(sources)
        summaries = [source.summary for source in sources]
        self.datasets = frozenset(name for one in summaries for name in one.datasets)
        """The verifiers in use, with "" if some row names none."""
        self.tools = frozenset(name for one in summaries for name in one.tools)
        """The tools and environments in use."""
        self.needs_reward = any(one.needs_reward for one in summaries)
        """Whether some row has neither a verifier nor an environment that could reward it."""
        self.cached_sources = tuple(sources)
        self.dropped = dict(sum((Counter(one.dropped) for one in summaries), Counter[str]()))
        """As `Summary.dropped`."""
