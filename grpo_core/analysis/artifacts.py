"""A live run at a glance, in the forms that Prefect's artifacts take: a percentage, an image and Markdown."""

import base64
import itertools
import re
import shlex
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import IO
from urllib.parse import quote

import leather
import pyarrow.parquet as pq
from tokenizers import Tokenizer

from grpo_core.analysis.curves import Curve
from grpo_core.config import RunConfig
from grpo_core.config.objectives import EVAL
from grpo_core.store.folder import RunFolder
from grpo_core.store.metrics import MetricsTable
from grpo_core.tracking.time_left import duration, seconds_left
from grpo_core.tracking.warnings import LiveWarnings

CURVE_POINTS = 200
GROUPS, SAMPLES, CHARACTERS = 2, 4, 1500
LINE_CHARACTERS = 90  # Prefect does not wrap fenced text, and a laptop shows about so much of it
VIEW_URL = "http://127.0.0.1:4300/"


@dataclass(frozen=True)
class Artifact:
    key: str
    type: str
    data: str | float
    description: str


class RunArtifacts:
    """Reads each step's metrics once, so a refresh costs the same however long the run."""

    def __init__(
        self, folder: RunFolder, total_steps: int, config: RunConfig, is_replay: bool = False
    ) -> None:
        self._folder, self._total_steps, self._objective = folder, total_steps, config.objective
        self._warnings = LiveWarnings((), config, is_replay)
        self._training: dict[int, float] = {}
        self._held_out: dict[int, float] = {}
        self._step_seconds: list[float] = []
        self._latest: dict[str, float] = {}
        self._samples = self._time_left = ""

    def current(self, is_live: bool = True) -> list[Artifact]:
        found = self._of_evaluation() if self._objective is EVAL else self._of_steps(is_live)
        return [
            *found,
            Artifact("files", "markdown", self._files(), "The view, checkpoints, model and report"),
        ]

    def _of_evaluation(self) -> list[Artifact]:
        log = self._folder.evaluations
        if 0 not in log:
            return []
        samples = self._folder.storage.scan(log.name(0), self._groups)
        return [
            Artifact("metrics", "markdown", _table(log.footer(0).metrics), "The evaluation's metrics"),
            Artifact("samples", "markdown", samples, "The first prompts and their samples"),
        ]

    def _of_steps(self, is_live: bool) -> list[Artifact]:
        self._read_new_steps()
        done, total, label = len(self._training), self._total_steps, self._objective.curve.label
        progress = f"{done:,} of {total:,} steps{self._time_left * is_live}"
        found = [Artifact("progress", "progress", 100 * done / total, progress)]
        if len((training := Curve.of(self._training)).steps):
            image = chart(training, Curve.of(self._held_out), label)
            found.append(Artifact(label, "image", image, f"Mean {label}, by step"))
        if done:
            name = self._folder.rollouts.name(done - 1)
            self._samples = self._samples or self._folder.storage.scan(name, self._groups)
            warnings = [f"{warning.title}. {warning.text}" for warning in self._warnings.current()]
            found += [
                Artifact("metrics", "markdown", _table(self._latest), f"The metrics of step {done - 1}"),
                Artifact("samples", "markdown", self._samples, f"Groups of step {done - 1}"),
                Artifact(
                    "warnings",
                    "markdown",
                    "\n\n".join(_verbatim(_wrapped(text)) for text in warnings) or "None.",
                    f"{len(warnings) or 'None'} as of step {done - 1}",
                ),
            ]
        return found

    def _read_new_steps(self) -> None:
        table, curve, before = MetricsTable(self._folder.storage), self._objective.curve, len(self._training)
        for step in itertools.count(before):
            self._warnings.add(step, row := table.row(step))
            if curve.held_out in row:
                self._held_out[step] = row[curve.held_out]
            if curve.training not in row:
                break
            self._training[step], self._latest, self._samples = row[curve.training], row, ""
            if "time/total" in row:
                self._step_seconds.append(row["time/total"])
        if step > before:
            left = seconds_left(self._step_seconds, self._total_steps - step)
            end = datetime.now(UTC) + timedelta(seconds=left or 0)
            self._time_left = f", {duration(left)} left: ends {end:%a %H:%M} UTC" if left else ""

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer.from_buffer(self._folder.storage.read("tokenizer/tokenizer.json"))

    def _groups(self, file: IO[bytes]) -> str:
        columns = ["group_id", "sample_idx", "prompt_tokens", "response_tokens", "reward", "status"]
        first_rows = next(
            pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False).iter_batches(64, columns=columns)
        )
        groups = itertools.groupby(first_rows.to_pylist(), lambda row: row["group_id"])
        parts = []
        for group_id, members in itertools.islice(groups, GROUPS):
            samples = [list(rows) for _, rows in itertools.groupby(members, lambda row: row["sample_idx"])]
            prompt = samples[0][0]["prompt_tokens"]
            parts += [f"### Group {group_id}", _verbatim(self._text(prompt))]
            for index, segments in enumerate(samples[:SAMPLES]):
                first = segments[0]
                label = "No reward" if first["reward"] is None else f"Reward {first['reward']:g}"
                if not self._objective.samples:
                    label = ("Chosen", "Rejected")[index] if len(samples) == 2 else "Answer"
                parts.append(f"**{label}**, `{first['status']}`")
                for row in segments:  # an agent's segment may have a prompt of its own
                    own_prompt = [] if row["prompt_tokens"] == prompt else row["prompt_tokens"]
                    parts.append(_verbatim(self._text(own_prompt + row["response_tokens"])))
        return "\n\n".join(parts)

    def _text(self, tokens: list[int]) -> str:
        text = self._tokenizer.decode(tokens, skip_special_tokens=False)
        half = CHARACTERS // 2
        return _wrapped(text if len(text) <= CHARACTERS else f"{text[:half]} […] {text[-half:]}")

    def _files(self) -> str:
        folder, storage = self._folder, self._folder.storage
        places = {"Run folder": [folder.url]}
        places["Checkpoints"] = [folder.checkpoints.url(v) for v in folder.checkpoints.newest_first()[:10]]
        places["Model"] = [storage.url_of("model")] * storage.exists("model/config.json")
        places["Report"] = [storage.url_of("report.html")] * storage.exists("report.html")
        parent, _, run = folder.url.rpartition("/")
        view = (
            f"### Every sample\n\n[Open this run in the view]({VIEW_URL}#run={quote(run)}), while this "
            f"is running:\n\n{_verbatim(shlex.join(['grpo', 'view', parent or '/']))}"
        )
        return "\n\n".join(
            [view, *(f"### {name}\n\n{_verbatim(*urls)}" for name, urls in places.items() if urls)]
        )


def _wrapped(text: str) -> str:
    return "\n".join(
        textwrap.fill(line, LINE_CHARACTERS, break_on_hyphens=False) for line in text.split("\n")
    )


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


def chart(training: Curve, held_out: Curve, name: str) -> str:
    """An SVG, as a data URL."""
    figure, (steps, values) = leather.Chart(), training.points(CURVE_POINTS)
    figure.add_line(list(zip(steps, values, strict=True)), name=f"training {name}")
    if len(held_out.steps):
        figure.add_dots(list(zip(held_out.steps, held_out.values, strict=True)), name="held out")
    heights = [0, *values, *held_out.values]  # with 0, so that a flat curve has a scale too
    figure.add_y_scale(min(heights), max(heights))
    figure.add_x_scale(0, max([4, steps[-1], *held_out.steps]))
    svg = figure.to_svg(None, 720, 320)
    text = getattr(svg, "data", svg)  # under IPython, leather wraps it for display
    return f"data:image/svg+xml;base64,{base64.b64encode(text.encode()).decode()}"
