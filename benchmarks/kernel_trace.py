"""Who had the GPU during a step, and for what: the learner's and the engine's kernels on one clock."""

import json
import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.parquet as pq

WRITING_SECONDS = 60
LAUNCH_GAP = 10_000  # nanoseconds. No call to Prefect, Ray or the store is this quick.
LISTED = 30  # kernels
KINDS = {"attention": "flash::|triton_tem_.*flex_at|^_decode_|^_segment_", "matrix products": "nvjet|gemm"}


class Stamp(NamedTuple):
    time: int  # nanoseconds
    is_start: bool
    role: str
    kernel: str


class Span(NamedTuple):
    start: int
    length: int
    is_handover: bool
    kernels: list[str]


class Trace:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._step_ends: list[int] = []

    def environment(self, others: dict[str, str]) -> dict[str, str]:
        paths = filter(None, [str(Path(__file__).absolute().parent / "traced"), others.get("PYTHONPATH")])
        return others | {"PYTHONPATH": os.pathsep.join(paths), "KERNEL_TRACE_FOLDER": str(self._folder)}

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._folder.mkdir()
        (self._folder / "recording").touch()
        yield
        (self._folder / "recording").unlink()
        (self._folder / "step_ends.json").write_text(json.dumps(self._step_ends))
        deadline = time.monotonic() + WRITING_SECONDS
        while any(self._folder.glob("*.part")) and time.monotonic() < deadline:
            time.sleep(0.1)

    def mark_end_of_step(self) -> None:
        self._step_ends.append(time.time_ns())

    def summary(self) -> dict[str, Any]:
        return summarise(self._folder)


def summarise(folder: Path) -> dict[str, Any]:
    """Seconds a step, which add up to the step.

    A kernel's own start and end include the turns that the other process had in between. So the time from
    each start or end to the next is given to the process that stamped both. Where the stamps are of two
    processes, the GPU changed hands: that has a fixed cost, and the rest goes to the kernels under way.
    """
    ends = json.loads((folder / "step_ends.json").read_text())
    stamps = sorted(stamp for path in folder.glob("*.parquet") for stamp in _stamps(path))
    spans = [span for span in _spans(stamps) if ends[0] <= span.start < ends[-1]]
    if not spans:
        raise SystemExit(f"No kernel was recorded in {folder}.")
    handovers = sorted(span.length for span in spans if span.is_handover)
    cost = handovers[len(handovers) // 1000] if handovers else 0  # the quickest spans hold nothing else
    spent: Counter[str] = Counter(handovers=cost * len(handovers))
    for span in spans:
        length = span.length - cost * span.is_handover
        spent.update(dict.fromkeys(span.kernels, length // len(span.kernels)))
    by_kind: Counter[str] = Counter()
    for kernel, total in spent.items():
        by_kind[_kind_of(kernel)] += total

    def each_step(totals: list[tuple[str, int]]) -> dict[str, float]:
        return {name: round(total / steps / 1e9, 3) for name, total in totals}

    steps = len(ends) - 1
    stalled = sum(span.length for span in spans if span.kernels == ["idle"] and span.length >= LAUNCH_GAP)
    return {
        "seconds": each_step(sorted(by_kind.items())),
        "slowest": each_step(spent.most_common(LISTED)),
        "handovers": len(handovers) / steps,
        "handover_ms": cost / 1e6,
        "stalled_share": stalled / (ends[-1] - ends[0]),  # all that the workflow could have left idle
    }


def _spans(stamps: list[Stamp]) -> Iterator[Span]:
    """A kernel may be started early, and then waits for the one before it. So a process's oldest counts."""
    under_way: defaultdict[str, list[str]] = defaultdict(list)
    for before, after in pairwise(stamps):
        if before.is_start:
            under_way[before.role].append(before.kernel)
        else:
            under_way[before.role].remove(before.kernel)
        oldest = {role: kernels[0] for role, kernels in under_way.items() if kernels}
        own = [kernel for role, kernel in oldest.items() if role in (before.role, after.role)]
        kernels = own or list(oldest.values()) or ["idle"]
        yield Span(before.time, after.time - before.time, before.role != after.role, kernels)


def _stamps(path: Path) -> Iterator[Stamp]:
    role = path.name.partition("-")[0]
    for event in pq.read_table(path).to_pylist():
        is_copy = event["name"].startswith(("Memcpy", "Memset"))  # copies run beside kernels
        if event["end"] > event["start"] and not is_copy:
            kernel = f"{role}: {event['name']}"
            yield Stamp(event["start"], True, role, kernel)
            yield Stamp(event["end"], False, role, kernel)


def _kind_of(kernel: str) -> str:
    role, _, name = kernel.partition(": ")
    kind = next((kind for kind, pattern in KINDS.items() if re.search(pattern, name)), "other")
    return f"{role}: {kind}" if name else kernel
