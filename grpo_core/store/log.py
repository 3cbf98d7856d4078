"""The log of a run: one Parquet file per step, created once and never changed."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from grpo_core.common.errors import RunError
from grpo_core.common.redaction import in_strings, redact, without_secrets
from grpo_core.config import RunConfig
from grpo_core.store.migrations import read_settings
from grpo_core.store.storage import Storage

_FOOTER_KEY = b"grpo_flow"
_FILE = re.compile(r"(\d+)\.parquet")
# Arrow cannot read over 2 GiB of a list of text at once, and a step's test cases can be more than that.
ROW_GROUP_BYTES = 2**27
_TAIL_BYTES = 2**16
_DAMAGE = (OSError, ValueError, KeyError)  # Arrow raises the first for a footer or page that is garbled
# By default Parquet would keep a dictionary of logprobs, which hardly repeat, and of token ids, which would
# hide a group's repeated prompt from zstd. Splitting integers by byte saves more, but older tools fail on it.
_ENCODINGS: dict[str, Any] = {
    "use_dictionary": ["step", "status", "finish_reason", "policy_versions.list.element"],
    "use_byte_stream_split": ["logprobs.list.element"],
}


class Tie(NamedTuple):
    """The last group of a prompt in which all rewards were equal."""

    position: int
    epoch: int
    streak: int
    """Its groups in a row that tied. 0 says that one has differed since."""
    reward: float
    full_score: float


@dataclass(frozen=True)
class Footer:
    """What a step's file holds besides its samples."""

    settings: dict[str, Any]
    """The `RunConfig` in force, nested."""
    metrics: dict[str, float]
    cursor: int = 0
    """Where the order of prompts stands after this step."""
    retired: list[int] = field(default_factory=list)
    """Positions in the mixture that this step took out of later epochs."""
    reward_hashes: dict[str, str] = field(default_factory=dict)
    """Of the code of the user's reward functions that scored this step."""
    memories: dict[str, str] = field(default_factory=dict)
    """By `prompt_id`: each `Score.memory` that this step changed."""
    mixture: str = ""
    """Stands for the prompts and the seed that `cursor` and `retired` refer to. A branch may change them."""
    mixture_size: int = 0
    deferred: list[int] = field(default_factory=list)
    """Turns before `cursor` whose groups were still running. A later step takes them."""
    skipped: list[int] = field(default_factory=list)
    """Turns before `cursor` that `skip_tied_prompts` passed over, and that no earlier step lists."""
    ties: list[Tie] = field(default_factory=list)
    """Under that setting, those that this step changed."""

    @property
    def config(self) -> RunConfig:
        return read_settings(self.settings)

    def sampled_for(self, step: int) -> int:
        """The step that `policy_versions` are to be compared with. A replay numbers its copies otherwise."""
        if "model_step_mean" not in self.metrics:
            return step
        return round(self.metrics["model_step_mean"] + self.metrics["num_steps_off_policy"])


class StepLog:
    """`rollouts/`, keyed by step, or `eval/`, keyed by policy version."""

    def __init__(self, storage: Storage, folder: str) -> None:
        self._storage, self._folder = storage, folder

    def __contains__(self, step: int) -> bool:
        return self._storage.exists(self.name(step))

    def steps(self) -> list[int]:
        names = self._storage.names(self._folder)
        return sorted(int(match[1]) for name in names if (match := _FILE.fullmatch(name)))

    def sizes(self) -> dict[int, int]:
        """The bytes of each step's file, in order of step."""
        files = self._storage.sizes(self._folder).items()
        found = ((_FILE.fullmatch(name.removeprefix(f"{self._folder}/")), size) for name, size in files)
        return dict(sorted((int(match[1]), size) for match, size in found if match))

    def url(self, step: int) -> str:
        return self._storage.url_of(self.name(step))

    def commit(self, step: int, table: pa.Table, footer: Footer) -> None:
        sink = pa.BufferOutputStream()
        facts = asdict(footer)
        facts |= in_strings({name: facts[name] for name in ("settings", "reward_hashes")})
        table = _redacted(table).replace_schema_metadata({_FOOTER_KEY: json.dumps(facts)})
        rows = max(len(table) * ROW_GROUP_BYTES // max(table.nbytes, ROW_GROUP_BYTES), 1)
        pq.write_table(table, sink, rows, compression="zstd", write_page_checksum=True, **_ENCODINGS)
        try:
            self._storage.create(self.name(step), sink.getvalue().to_pybytes())
        except FileExistsError:
            raise RunError(
                f"Another driver has already written {self.url(step)}, so this one "
                "stops. Let the other finish, or choose a different --run_name."
            ) from None

    def read(self, step: int, columns: list[str] | None = None) -> tuple[pa.Table, Footer]:
        data = self._storage.read(self.name(step))
        try:
            file = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
            parts = [file.read_row_group(index, columns) for index in range(file.num_row_groups)]
            return pa.concat_tables(parts or [file.read(columns)]), _footer_of(file)
        except _DAMAGE as error:
            raise self._damaged(step, error) from error

    def footer(self, step: int) -> Footer:
        tail = self._storage.scan(self.name(step), _tail_of)
        try:
            return _footer_of(pq.ParquetFile(pa.BufferReader(tail)))
        except _DAMAGE as error:
            raise self._damaged(step, error) from error

    def footers(self) -> list[Footer]:
        """Of every step from 0 on. A gap is an error, since the steps after it could not be replayed."""
        steps = self.steps()
        if missing := sorted(set(range(len(steps))) - set(steps)):
            raise RunError(f"{self.url(missing[0])} is missing, but later steps exist.")
        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(self.footer, steps))

    def name(self, step: int) -> str:
        return f"{self._folder}/{step:06d}.parquet"

    def _damaged(self, step: int, error: Exception) -> RunError:
        return RunError(f"{self.url(step)} is damaged: {error}")


def _redacted(table: pa.Table) -> pa.Table:
    """These columns hold what rewards, tools and their services said."""
    for name, clean in (("error", redact), ("tool_info", _redacted_json)):
        if (index := table.schema.get_field_index(name)) >= 0:
            texts = [text and clean(text) for text in table[name].to_pylist()]
            table = table.set_column(index, table.field(index), pa.array(texts, pa.string()))
    return table


def _redacted_json(text: str) -> str:
    """It is data, which exports and rescoring read. Nearly all hold no secret, and need not be parsed."""
    if without_secrets(text) == text:
        return text
    return json.dumps(in_strings(json.loads(text), without_secrets), ensure_ascii=False)


def _tail_of(file: IO[bytes]) -> bytes:
    """Enough to hold the footer. A Parquet file ends with that, its length in four bytes, and PAR1."""
    size = file.seek(0, os.SEEK_END)

    def last(count: int) -> bytes:
        file.seek(max(size - count, 0))
        return file.read()

    tail = last(_TAIL_BYTES)
    needed = int.from_bytes(tail[-8:-4], "little") + 8
    return last(needed) if len(tail) < needed <= size else tail


def _footer_of(file: pq.ParquetFile) -> Footer:
    facts = json.loads((file.metadata.metadata or {})[_FOOTER_KEY])
    return Footer(**facts | {"ties": [Tie(*tie) for tie in facts.get("ties", ())]})
