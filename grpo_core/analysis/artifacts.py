"""A live run at a glance, in the forms that Prefect's artifacts take: a percentage, an image and Markdown."""

import base64
import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

import leather
import pyarrow.parquet as pq
from tokenizers import Tokenizer

from grpo_core.analysis.curves import Curve
from grpo_core.config.objectives import ObjectiveSpec
from grpo_core.store.folder import RunFolder
from grpo_core.store.metrics import MetricsTable

CURVE_POINTS = 200
GROUPS, SAMPLES, CHARACTERS = 2, 4, 1500


@dataclass(frozen=True)
class Artifact:
    key: str
    type: str
    data: str | float
    description: str


class RunArtifacts:
    """Reads each step's metrics once, so a refresh costs the same however long the run."""

    def __init__(self, folder: RunFolder, total_steps: int, objective: ObjectiveSpec) -> None:
        self._folder, self._total_steps, self._objective = folder, total_steps, objective
        self._training: dict[int, float] = {}
        self._held_out: dict[int, float] = {}
        self._latest: dict[str, float] = {}
        self._samples = ""

    def current(self) -> list[Artifact]:
        self._read_new_steps()
        done, total, label = len(self._training), self._total_steps, self._objective.curve.label
        found = []
        if total:
            found.append(Artifact("progress", "progress", 100 * done / total, f"{done:,} of {total:,} steps"))
        if len((training := Curve.of(self._training)).steps):
            chart = _chart(training, Curve.of(self._held_out), label)
            found.append(Artifact(label, "image", chart, f"Mean {label}, by step"))
        if done:
            found.append(
                Artifact("metrics", "markdown", _table(self._latest), f"The metrics of step {done - 1}")
            )
            self._samples = self._samples or self._folder.storage.scan(
                self._folder.rollouts.name(done - 1), self._groups
            )
            found.append(Artifact("samples", "markdown", self._samples, f"Groups of step {done - 1}"))
        return [*found, Artifact("files", "markdown", self._files(), "Checkpoints, the model and the report")]

    def _read_new_steps(self) -> None:
        table, curve = MetricsTable(self._folder.storage), self._objective.curve
        for step in itertools.count(len(self._training)):
            row = table.row(step)
            if curve.held_out in row:
                self._held_out[step] = row[curve.held_out]
            if curve.training not in row:
                return
            self._training[step], self._latest, self._samples = row[curve.training], row, ""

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


def _chart(training: Curve, held_out: Curve, name: str) -> str:
    """An SVG, as a data URL."""
    chart, (steps, values) = leather.Chart(), training.points(CURVE_POINTS)
    chart.add_line(list(zip(steps, values, strict=True)), name=f"training {name}")
    if len(held_out.steps):
        chart.add_dots(list(zip(held_out.steps, held_out.values, strict=True)), name="held out")
    heights = [0, *values, *held_out.values]  # with 0, so that a flat curve has a scale too
    chart.add_y_scale(min(heights), max(heights))
    chart.add_x_scale(0, max([4, steps[-1], *held_out.steps]))
    return f"data:image/svg+xml;base64,{base64.b64encode(chart.to_svg(None, 720, 320).encode()).decode()}"
