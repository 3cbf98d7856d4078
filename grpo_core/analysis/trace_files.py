"""Finds open-instruct's trace files, checks each line, and sorts the lines by step on disk."""

import json
import pickle
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, ValidationError

from grpo_core.analysis.stored_run import spans
from grpo_core.analysis.traces import NO_TOOLS
from grpo_core.common.errors import InputError
from grpo_core.common.rollouts import Completion
from grpo_core.data.readers import read_rows
from grpo_core.data.rows import Row
from grpo_core.store.storage import Storage

_FILE = re.compile(r"(?P<run>.+)_(?P<kind>metadata|rollouts)(_(?P<shard>\d+))?\.jsonl(\.\w+)?")
_Tokens = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(min_length=1)]


@dataclass(frozen=True)
class TraceFiles:
    run_name: str
    shards: list[str]
    metadata: dict[str, Any]


class _ToolCall(BaseModel, strict=True):
    tool_name: str
    success: bool
    runtime: float


class _RolloutState(BaseModel, strict=True):
    rewards: list[FiniteFloat] | None = None
    info: dict[str, Any] | None = None


class _RequestInfo(BaseModel, strict=True):
    """The parts that are read. All of it is stored as it came."""

    num_calls: int = 0
    tool_call_stats: list[_ToolCall] | None = None
    rollout_state: _RolloutState | None = None
    turn_rewards: list[FiniteFloat] | None = None
    tool_spans: list[Annotated[list[NonNegativeInt], Field(min_length=2, max_length=2)]] | None = None


class _Line(BaseModel):
    step: NonNegativeInt
    sample_idx: NonNegativeInt
    prompt_idx: NonNegativeInt
    prompt_tokens: _Tokens
    response_tokens: _Tokens
    reward: FiniteFloat
    advantage: FiniteFloat
    finish_reason: str = Field(pattern=r"^[a-z_]+$")
    dataset: list[str] | str | None = None
    ground_truth: Any = None
    request_info: dict[str, Any] | None = None
    logprobs: list[float | None] | None = None


@dataclass(frozen=True, eq=False)
class TracedSample:
    sample_idx: int
    prompt_idx: int
    prompt: tuple[bytes, tuple[str, ...], tuple[str, ...]]
    """Its int32 tokens, data sets and ground truths."""
    completion: Completion
    reward: float
    advantage: float


def find_traces(url: str) -> TraceFiles:
    """`url` is a folder with one run's traces, or a file, which brings the others of its run."""
    storage = Storage(url)
    parent, _, name = storage.url.rpartition("/")
    wanted = _FILE.fullmatch(name)
    if not Storage(parent or "/").exists(name):
        raise InputError(f"{url}: no such file or folder.")
    if not wanted and "." in name and storage.names("") in ([], [name]):  # a file of another name
        return TraceFiles(name.partition(".")[0], [storage.url], {})
    storage = Storage(parent or "/") if wanted else storage
    files = [match for match in map(_FILE.fullmatch, storage.names("")) if match]
    files = [file for file in files if not wanted or file["run"] == wanted["run"]]
    runs = sorted({file["run"] for file in files if file["kind"] == "rollouts"})
    if not runs and "traces" in storage.names(""):  # a run's folder
        return find_traces(storage.url_of("traces"))
    if not runs:
        raise InputError(f"{url}: found no traces, which are named like NAME_rollouts_000000.jsonl.")
    if len(runs) > 1:
        names = ", ".join(runs[:20])
        raise InputError(f"{url} holds the traces of {names}. Name a file of the one to import.")
    shards, metadata = dict[int, str](), {}
    for file in files:
        if file["kind"] == "rollouts":  # of a shard and its compressed copy, the first
            shards.setdefault(int(file["shard"] or 0), storage.url_of(file[0]))
        elif file["run"] == runs[0]:
            metadata = next((row.values for row in read_rows(storage.url_of(file[0]))), {})
    return TraceFiles(runs[0], [shards[number] for number in sorted(shards)], metadata)


class SortedTraces:
    """Two threads write their traces, and a resumed run repeats steps, so lines come in any order."""

    def __init__(self, files: TraceFiles, scratch: Path) -> None:
        self._scratch = scratch
        self.repairs: Counter[str] = Counter()
        """How many samples needed each repair."""
        seen: defaultdict[int, set[int]] = defaultdict(set)
        for row in (row for shard in files.shards for row in read_rows(shard)):
            line = _checked(row)
            if line.sample_idx in seen[line.step]:
                self.repairs["repeated"] += len(seen.pop(line.step))
            with (scratch / str(line.step)).open("ab" if seen[line.step] else "wb") as file:
                pickle.dump(self._sample(line, row), file)
            seen[line.step].add(line.sample_idx)
        self.steps = sorted(seen)
        if not self.steps:
            raise InputError(f"{files.shards[0]} has no samples.")

    def samples(self, step: int) -> list[TracedSample]:
        samples = []
        with (self._scratch / str(step)).open("rb") as file:
            while file.peek(1):
                samples.append(pickle.load(file))
        return sorted(samples, key=lambda sample: sample.sample_idx)

    def _sample(self, line: _Line, row: Row) -> TracedSample:
        tokens_T, info = np.array(line.response_tokens, np.int32), dict(line.request_info or NO_TOOLS)
        logprobs_T = self._logprobs(line, row)
        mask_T = ~np.isnan(logprobs_T)
        if (tool_spans := info.pop("tool_spans", None)) is None and info.get("num_calls"):
            # They give a tool's tokens a logprob of exactly 0, which a few sampled ones may have too.
            tool_spans = [[start, end] for start, end in spans(logprobs_T == 0) if end - start >= 4]
            self.repairs["tools"] += 1
        for start, end in tool_spans or ():
            mask_T[start:end] = False
        reason: Any = line.finish_reason
        tool_info = None if info == NO_TOOLS else json.dumps(info)
        completion = Completion(tokens_T, logprobs_T, np.empty(0, np.int32), reason, mask_T, (), tool_info)
        prompt = (np.array(line.prompt_tokens, np.int32).tobytes(), *_verifiers(line, row))
        return TracedSample(line.sample_idx, line.prompt_idx, prompt, completion, line.reward, line.advantage)

    def _logprobs(self, line: _Line, row: Row) -> np.ndarray:
        length, given = len(line.response_tokens), np.array(line.logprobs or [], np.float32)
        surplus = len(given) - length
        if surplus > 0 and len(line.prompt_tokens) - surplus in (0, 1):
            self.repairs["padded"] += 1
            given = given[-length:]
        elif not len(given):
            given = np.full(length, np.nan, np.float32)
        elif len(given) != length:
            raise InputError(f"{row.where}: it has {len(given)} logprobs for {length} response tokens.")
        given[np.isinf(given)] = np.nan
        self.repairs["unknown"] += bool(np.isnan(given).any())
        return given


def _checked(row: Row) -> _Line:
    try:
        line = _Line.model_validate({name: row.get(name) for name in _Line.model_fields if row.find(name)})
        _RequestInfo.model_validate(line.request_info or {})
        return line
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{row.where}: {first['loc'][0]}: {first['msg'].lower()}.") from None


def _verifiers(line: _Line, row: Row) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Older traces give one name, and its ground truth bare."""
    datasets = [line.dataset] if isinstance(line.dataset, str) else line.dataset or []
    truths = line.ground_truth
    if not datasets:
        return (), ()
    if not isinstance(truths, list) or len(datasets) == 1 != len(truths):
        truths = [truths]
    if len(truths) != len(datasets):
        raise InputError(f"{row.where}: it has {len(truths)} ground truths for {len(datasets)} data sets.")
    texts = tuple(truth if isinstance(truth, str) else json.dumps(truth) for truth in truths)
    if re.search("[\ud800-\udfff]", "".join([*datasets, *texts])):
        raise InputError(f"{row.where}: its dataset or ground_truth is not valid Unicode.")
    return tuple(datasets), texts
