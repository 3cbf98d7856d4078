"""The report: one HTML page, with its data, styles and script inside it."""

import base64
import hashlib
import html
import logging
import os
from dataclasses import asdict
from importlib import resources
from string import Template
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from grpo_core.analysis.curves import TIMES, Curve, by_dataset, curves_of, reward_by_step
from grpo_core.analysis.findings import Finding, findings_of
from grpo_core.analysis.prompt_browser import browse, embeddable
from grpo_core.analysis.scan import scan
from grpo_core.analysis.stored_run import StoredRun, gaps_of, open_runs, rescores_of, storage_of
from grpo_core.common.errors import InputError
from grpo_core.common.redaction import in_strings
from grpo_core.config import RunConfig
from grpo_core.config.reference import as_words

logger = logging.getLogger("grpo")

MAX_BYTES, MAX_RUNS = 15_000_000, 20
_PAGE_BYTES = 100_000  # set aside for the styles and the script
_MAX_DATASETS, _SETTING_CHARS = 50, 300
_SCRIPTS = ("elements.js", "charts.js", "browser.js", "report.js")


def write_report(*urls: str | os.PathLike, output: str | None = None, rescored: str | None = None) -> str:
    """Returns the page's URL. Unless `output` is given, it is report.html in the folder of a lone run."""
    runs = open_runs(urls)
    runs += rescores_of(runs, rescored) if rescored else []
    if len(runs) > MAX_RUNS:
        raise InputError(
            f"A report compares at most {MAX_RUNS} runs, not {len(runs)}. `grpo query` has no limit."
        )
    storage, name = (runs[0].folder.storage, "report.html")
    if output or len(runs) > 1:
        storage, name = storage_of(output or name, ".html")
    storage.write(name, _page([_describe(run, (MAX_BYTES - _PAGE_BYTES) // len(runs)) for run in runs]))
    return storage.url_of(name)


def _describe(run: StoredRun, budget: int) -> dict[str, Any]:
    record, evaluations = run.folder.require_record(), run.folder.evaluations
    training = scan(run.log, run.steps if run.config.objective.samples else [])
    held_out = scan(evaluations, [] if run.rescore_name else evaluations.steps())
    curves, defaults = curves_of(run, training, held_out), RunConfig().flat()
    groups = {"training": training.groups, "held-out": held_out.groups}
    origin = record.origin
    gaps = [Finding("The run folder is not whole", gap, chart="") for gap in gaps_of(run).values()]
    for gap in gaps:
        logger.warning("Warning: in %s, %s", run.folder.url, gap.text)
    settings = in_strings(run.config.flat())  # an older run may have stored a link's credentials
    most_points = min(500, budget // 5000)
    summary = {
        "name": f"{run.name} ({run.rescore_name})" if run.rescore_name else run.name,
        "model": settings["model_name_or_path"],
        "started": record.start_time,
        "imported": record.holds_traces,
        "origin": origin and origin.in_words(),
        "has_text": run.tokenizer is not None,
        "steps": len(run.steps),
        "planned_steps": origin.total_steps(run.config) if origin else run.config.sizes.steps,
        "samples": sum(pc.sum(table["samples"], min_count=0).as_py() for table in groups.values()),
        "tokens": sum(pc.sum(table["tokens"], min_count=0).as_py() for table in groups.values()),
        "k": {split: pc.max(table["samples"]).as_py() for split, table in groups.items()},
        "averaged": any(len(curve.steps) > most_points for curve in curves.values()),
        "curves": {name: curve.points(most_points) for name, curve in curves.items()},
        "ends": {
            name: _ends(curve, name.startswith("eval_")) for name, curve in curves.items() if ":" not in name
        },
        "seconds": {
            n: float(curves[f"time:{n}"].values.sum()) for n in (*TIMES, "total") if f"time:{n}" in curves
        },
        "datasets": [
            row | {"split": split}
            for split, table in groups.items()
            for row in _datasets(table, split == "held-out")
        ],
        "findings": list(map(asdict, gaps + findings_of(curves, training.reward_changes))),
        "settings": {
            name: [as_words(value)[:_SETTING_CHARS], value == defaults[name]]
            for name, value in settings.items()
        },
    }
    if not run.config.objective.samples:
        totals = [run.log.footer(step).metrics for step in run.steps]
        summary["samples"] = sum(one["batch/examples"] for one in totals)
        summary["tokens"] = sum(one["batch/tokens"] for one in totals)
    return summary | browse(run, groups, budget - len(embeddable(summary)) - 1000)


def _ends(curve: Curve, is_held_out: bool) -> list[float]:
    """An evaluation is steady enough by itself. A training step is not."""
    first, last = (curve.values[:1], curve.values[-1:]) if is_held_out else curve.ends()
    return [float(first.mean()), float(last.mean())]


def _datasets(groups: pa.Table, is_held_out: bool) -> list[dict[str, Any]]:
    rows = by_dataset(groups).slice(0, _MAX_DATASETS).to_pylist()
    for row in rows:
        rewards = reward_by_step(groups, row["dataset"])
        row["ends"] = _ends(Curve.of(rewards), is_held_out) if rewards else [None, None]
    return rows


def _page(runs: list[dict[str, Any]]) -> bytes:
    """Its policy lets the browser run our own script and styles, by their hashes, and fetch nothing."""
    assets = resources.files(__package__) / "page"
    script = "\n".join((assets / name).read_text("utf-8") for name in _SCRIPTS)
    style = (assets / "report.css").read_text("utf-8")
    script_hash, style_hash = (
        base64.b64encode(hashlib.sha256(t.encode()).digest()).decode() for t in (script, style)
    )
    page = Template((assets / "report.html").read_text("utf-8")).substitute(
        policy=f"default-src 'none'; script-src 'sha256-{script_hash}'; style-src 'sha256-{style_hash}'",
        title=html.escape(" vs ".join(run["name"] for run in runs)),
        style=style,
        data=embeddable(runs).decode(),
        script=script,
    )
    return page.encode()
