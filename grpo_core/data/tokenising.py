"""Renders and tokenises the chosen rows of one source into a cache folder, a batch at a time."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pydantic_core import to_json

from grpo_core.common.errors import InputError
from grpo_core.config.data import DataConfig
from grpo_core.config.mixer import Source
from grpo_core.data.cache import whole_file
from grpo_core.data.columns import Example
from grpo_core.data.mixture import task_key
from grpo_core.data.notes import MAX_NAMED_ROWS
from grpo_core.data.prompt_set import ORDER_FILE, ROWS_FILE, SCHEMA, SUMMARY_FILE, Summary
from grpo_core.data.rendering import Rendered, Renderer, with_row_kwargs
from grpo_core.data.rows import Row
from grpo_core.data.sources import Table
from grpo_core.envs.rows import Setup
from grpo_core.envs.toolbox import Toolbox

_BATCH_CHARS = 2**20
# No text has tokens this long on average, so a longer one is dropped without the gigabytes to tokenise it.
_MAX_CHARS_PER_TOKEN = 128
_FINGERPRINTED = ("tokens", "datasets", "ground_truths", "columns")
_DROPPED = {"empty_prompt": -1, "too_long": -2, "empty_ground_truth": -3}


class _Rendered(NamedTuple):
    row_index: int
    place: str
    example: Example | None
    """None if its prompt is blank."""
    text: str = ""
    """Empty if an agent or an environment writes the whole prompt."""
    setup: Setup | None = None


@dataclass(frozen=True)
class SourceWriter:
    config: DataConfig
    map_row: Callable[..., Example | None]
    renderer: Renderer
    toolbox: Toolbox
    limit: int
    """The most tokens in a prompt."""

    def write(self, source: Source, table: Table, folder: Path) -> None:
        """Writes what `CachedSource` reads."""
        chosen = table.rows_to_tokenise(source)  # in mixture order, and with repeats
        # For each row, its index in the cache, or the code of why it is not there.
        stored_at = np.zeros(chosen.max(initial=-1) + 1, dtype=np.int32)
        digest, summary, num_stored = hashlib.sha256(), Summary(), 0

        with whole_file(folder / ROWS_FILE) as file, pa.ipc.new_file(file, SCHEMA) as writer:
            for batch in _batches(self._render(table.rows_at(chosen), summary)):
                texts = [item.text[: (self.limit + 1) * _MAX_CHARS_PER_TOKEN] for item in batch]
                records = []
                for item, (tokens, _) in zip(batch, self.renderer.encoder.encode(texts), strict=True):
                    summary.num_rows += 1
                    if reason := self._why_dropped(item, tokens, summary):
                        stored_at[item.row_index] = _DROPPED[reason]
                        continue
                    stored_at[item.row_index], num_stored = num_stored, num_stored + 1
                    records.append(record := self._record(item, tokens, summary))
                    digest.update(to_json([record[name] for name in _FINGERPRINTED]))
                writer.write_batch(pa.RecordBatch.from_pylist(records, SCHEMA))

        statuses = stored_at[chosen]
        order = statuses[statuses >= 0].astype("<i4", copy=False)
        with whole_file(folder / ORDER_FILE) as file:
            np.save(file, order)
        digest.update(order.data)
        summary.fingerprint = digest.hexdigest()
        with whole_file(folder / SUMMARY_FILE) as file:
            file.write(json.dumps(asdict(summary), sort_keys=True).encode())

    def _render(self, rows: Iterable[tuple[int, Row]], summary: Summary) -> Iterator[_Rendered]:
        notes = Counter[str]()
        for index, row in rows:
            try:
                setup, unknown = self.toolbox.choose(row.get("tools"), row.get("env_config"))
                needs_prompt = not (self.toolbox.has_agent or self.toolbox.observes_first(setup))
                if not (example := self.map_row(row, needs_prompt=needs_prompt)):
                    yield _Rendered(index, row.place, None)
                    continue
                rendered = self._prompt(row, example, setup)
            except ValueError as error:
                raise InputError(f"{row.where}: {error}") from error
            notes.update(example.notes | rendered.notes)
            _add(summary.unknown_tools, unknown)
            yield _Rendered(index, row.place, example, rendered.text, setup)
        summary.notes = dict(notes)

    def _prompt(self, row: Row, example: Example, setup: Setup | None) -> Rendered:
        config = with_row_kwargs(self.config, row)
        if self.toolbox.has_agent or all(turn["role"] == "system" for turn in example.messages):
            return Rendered("", set())
        rendered = self.renderer.prompt(example.messages, config, self.toolbox.schemas(setup))
        if rendered.notes & {"templated", "prefill"} and self.toolbox.observes_first(setup):
            raise ValueError("its prompt is templated or prefilled, so what reset() returns cannot join it")
        return rendered

    def _why_dropped(self, item: _Rendered, tokens: list[int], summary: Summary) -> str | None:
        if not item.example or (item.text and not tokens):
            reason = "empty_prompt"
        elif item.example.lacks_answer:
            reason = "empty_ground_truth"
        elif len(tokens) > self.limit or len(item.text) > (self.limit + 1) * _MAX_CHARS_PER_TOKEN:
            reason = "too_long"
            summary.shortest_too_long = min(len(tokens), summary.shortest_too_long or len(tokens))
        else:
            return None
        summary.dropped[reason] = summary.dropped.get(reason, 0) + 1
        if summary.dropped[reason] <= MAX_NAMED_ROWS:
            summary.dropped_places.setdefault(reason, []).append(item.place)
        return reason

    def _record(self, item: _Rendered, tokens: list[int], summary: Summary) -> dict[str, object]:
        example, setup = item.example, item.setup
        assert example
        summary.longest = max(summary.longest, len(tokens))
        _add(summary.datasets, example.datasets or [""])
        _add(summary.tools, setup.tools if setup else ())
        summary.needs_reward |= not (example.datasets or self.toolbox.may_reward(setup))
        task = json.dumps([example.answers, setup and setup.tools], sort_keys=True).encode()
        return {
            "prompt_id": example.prompt_id,
            "tokens": tokens,
            "datasets": example.datasets,
            "ground_truths": example.ground_truths,
            "columns": example.columns,
            "setup": setup and setup.to_json(),
            "place": item.place,
            "key": task_key(to_json(tokens or example.prompt_id) + task),
        }


def _add(names: list[str], more: Iterable[str]) -> None:
    names += [name for name in more if name not in names]


def _batches(items: Iterable[_Rendered]) -> Iterator[list[_Rendered]]:
    """Cut by size and not by count, so that long rows take no more memory than short ones."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        if item.example:
            size += len(item.text) + len(item.example.columns) + sum(map(len, item.example.ground_truths))
        if size >= _BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
