"""A live run at a glance, in the forms that Prefect's artifacts take: a percentage, an image and Markdown."""

import base64
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

import numpy as np
import pyarrow.parquet as pq
from tokenizers import Tokenizer

from grpo_core.config.objectives import GRPO, ObjectiveSpec
from grpo_core.store.folder import RunFolder
from grpo_core.store.metrics import MetricsTable

CURVE_POINTS = 200
GROUPS, SAMPLES, CHARACTERS = 2, 4, 1500
_WIDTH, _HEIGHT, _LEFT, _EDGE = 720, 280, 56, 32


@dataclass(frozen=True)
class Card:
    key: str
    type: str
    data: str | float
    description: str


class Digest:
    """Reads each step's metrics once, so a refresh costs the same however long the run."""

    def __init__(self, folder: RunFolder, total_steps: int, objective: ObjectiveSpec = GRPO) -> None:
        self._folder, self._total_steps, self._objective = folder, total_steps, objective
        self._name, self._columns = (
            objective.curve.label,
            (objective.curve.training, objective.curve.held_out),
        )
        self._values: list[float] = []
        self._held_out: dict[int, float] = {}
        self._latest: dict[str, float] = {}
        self._samples: tuple[int, str] = (-1, "")

    def cards(self) -> list[Card]:
        self._catch_up()
        done = len(self._values)
        progress = f"{done:,} of {self._total_steps:,} steps"
        cards = (
            [Card("progress", "progress", 100 * done / self._total_steps, progress)]
            if self._total_steps
            else []
        )
        if done:
            if self._samples[0] != done:
                self._samples = (
                    done,
                    self._folder.storage.scan(self._folder.rollouts.name(done - 1), self._groups),
                )
            curve = _curve(self._values, self._held_out, self._name)
            cards += [
                Card(self._name, "image", curve, f"Mean {self._name}, by step"),
                Card("metrics", "markdown", _table(self._latest), f"The metrics of step {done - 1}"),
                Card("samples", "markdown", self._samples[1], f"Groups of step {done - 1}"),
            ]
        return [*cards, Card("files", "markdown", self._files(), "Checkpoints, the model and the report")]

    def _catch_up(self) -> None:
        table, (training, held_out) = MetricsTable(self._folder.storage), self._columns
        for step in itertools.count(len(self._values)):
            row = table.row(step)
            if held_out in row:
                self._held_out[step] = row[held_out]
            if training not in row:
                return
            self._values.append(row[training])
            self._latest = row

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer.from_buffer(self._folder.storage.read("tokenizer/tokenizer.json"))

    def _groups(self, file: IO[bytes]) -> str:
        columns = ["group_id", "prompt_tokens", "response_tokens", "reward", "status"]
        first_rows = next(
            pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False).iter_batches(32, columns=columns)
        )
        groups = itertools.groupby(first_rows.to_pylist(), lambda row: row["group_id"])
        parts = []
        for group_id, members in itertools.islice(groups, GROUPS):
            rows: list[dict[str, Any]] = list(members)
            parts += [f"### Group {group_id}", _verbatim(self._text(rows[0]["prompt_tokens"]))]
            for index, row in enumerate(rows[:SAMPLES]):
                label = "No reward" if row["reward"] is None else f"Reward {row['reward']:g}"
                if not self._objective.samples:
                    label = ("Chosen", "Rejected")[index] if len(rows) == 2 else "Answer"
                parts += [f"**{label}**, `{row['status']}`", _verbatim(self._text(row["response_tokens"]))]
        return "\n\n".join(parts)

    def _text(self, tokens: list[int]) -> str:
        text = self._tokenizer.decode(tokens, skip_special_tokens=False)
        return (
            text if len(text) <= CHARACTERS else f"{text[: CHARACTERS // 2]} […] {text[-CHARACTERS // 2 :]}"
        )

    def _files(self) -> str:
        folder, storage = self._folder, self._folder.storage
        places = {"Run folder": [folder.url]}
        places["Checkpoints"] = [folder.checkpoints.url(v) for v in folder.checkpoints.newest_first()[:10]]
        places["Model"] = [storage.url_of("model")] * storage.exists("model/config.json")
        places["Report"] = [storage.url_of("report.html")] * storage.exists("report.html")
        return "\n\n".join(f"### {name}\n\n{_verbatim(*urls)}" for name, urls in places.items() if urls)


def _verbatim(*lines: str) -> str:
    """Fenced by more backticks than the text has in a row, so that nothing in it is read as Markdown."""
    text = "\n".join(lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def _table(metrics: Mapping[str, float]) -> str:
    # A reward function names its own metrics.
    names = {name: re.sub(r"[`|\\<>\s]", "_", name) for name in sorted(metrics)}
    rows = (f"| `{shown}` | {metrics[name]:.4g} |" for name, shown in names.items())
    return "\n".join(["| Metric | Value |", "|---|---|", *rows])


def _curve(by_step: Sequence[float], held_out: Mapping[int, float], name: str) -> str:
    """An SVG, as a data URL. A long run is drawn as the means of equal stretches."""
    stretches = np.array_split(np.arange(len(by_step)), min(len(by_step), CURVE_POINTS))
    values = np.nan_to_num(by_step)
    line = [(steps.mean(), values[steps].mean()) for steps in stretches]
    heights = [height for _, height in [*line, *held_out.items()]]
    low, high, last = min(heights), max(heights), max(len(by_step), *held_out, 1)

    def x(step: float) -> float:
        return _LEFT + (_WIDTH - _LEFT - _EDGE) * step / last

    def y(value: float) -> float:
        return _HEIGHT - _EDGE - (_HEIGHT - 2 * _EDGE) * (value - low) / (high - low or 1)

    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    for value in sorted({low, (low + high) / 2, high}):
        parts.append(f'<path d="M{_LEFT} {y(value):.1f}H{_WIDTH - _EDGE}" stroke="#ddd"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{y(value) + 4:.1f}" text-anchor="end">{value:.3g}</text>')
    for step in sorted({0, last // 2, last}):
        parts.append(f'<text x="{x(step):.1f}" y="{_HEIGHT - 10}" text-anchor="middle">{step}</text>')
    points = " ".join(f"{x(step):.1f},{y(value):.1f}" for step, value in line)
    parts.append(f'<polyline points="{points}" fill="none" stroke="#2563eb" stroke-width="2"/>')
    parts += [f'<circle cx="{x(s):.1f}" cy="{y(v):.1f}" r="4" fill="#d97706"/>' for s, v in held_out.items()]
    legend = '<tspan fill="#d97706" dx="16">held out</tspan>' if held_out else ""
    parts.append(f'<text x="{_LEFT}" y="20"><tspan fill="#2563eb">training {name}</tspan>{legend}</text>')
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
        f'font-family="sans-serif" font-size="13">{"".join(parts)}</svg>'
    )
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
