"""All that the page shows of a run apart from its samples, as plain data."""

import shlex
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from grpo_core.analysis.curves import MAX_LINES, TIMES, Curve, curve_showing, curves_of, is_drawn
from grpo_core.analysis.findings import FEWER_TIES, MIN_STEPS, Finding, findings_of
from grpo_core.analysis.scan import StepTotals
from grpo_core.analysis.status import run_status
from grpo_core.analysis.stored_run import Split, StoredRun, gaps_of
from grpo_core.analysis.view.history import history_of, reward_changes
from grpo_core.analysis.view.index import SPLITS, RunIndex
from grpo_core.common.redaction import in_strings
from grpo_core.config.objectives import EVAL
from grpo_core.tracking.warnings import warnings_of

_END_STEPS = 10
"""At most so many steps are averaged for a first or latest value. More would hide a recent fall."""


def summary_of(run: StoredRun, index: RunIndex, patience: float | None, most_points: int) -> dict[str, Any]:
    """After `patience` seconds it makes do with the steps that have been indexed, and `read` says so."""
    status, metrics = run_status(run.folder.url), run.metrics(is_drawn)
    done, total = index.catch_up("samples", patience)
    totals, record = {split: index.totals(split) for split in SPLITS}, run.record
    curves = curves_of(run, totals, metrics)
    history = history_of(index.setups() if done == total else {}, record)
    datasets = [row for split in SPLITS for row in _datasets(split, totals[split], most_points)]

    gaps, warnings = status.gaps, status.warnings
    if run.rescore_name:
        gaps, warnings = list(gaps_of(run).values()), warnings_of(metrics.to_pylist(), run.config)
    findings = [
        *(Finding(one.title, one.text, curve_showing(run, one.metric), one.step) for one in warnings),
        *(findings_of(curves, reward_changes(history)) if done == total else []),
    ]
    if run.config.sampling.skip_tied_prompts:
        findings.append(FEWER_TIES)
    can_resume = not record.imported and run.config.objective is not EVAL
    return {
        "name": f"{run.name} ({run.rescore_name})" if run.rescore_name else run.name,
        "status": asdict(status),
        "resume": shlex.join(["grpo", "resume", run.folder.url]) if can_resume else None,
        "model": in_strings(run.config.flat()["model_name_or_path"]),
        "imported": record.holds_traces,
        "origin": record.origin and record.origin.in_words(),
        "rescores": [] if run.rescore_name else run.folder.storage.names("rescored"),
        "is_sampled": run.config.objective.samples,
        "has_text": run.folder.storage.exists("tokenizer/tokenizer.json"),
        "read": [done, total],
        "steps": len(run.steps),
        "stored": {split: index.steps(split) for split in SPLITS},
        "has_trends": len(run.steps) >= MIN_STEPS,
        "samples": sum(row["samples"] for row in datasets),
        "groups": sum(one.groups for split in SPLITS for one in totals[split].values()),
        "tokens": sum(row["tokens"] for row in datasets),
        "k": {s: max((one.group_size for one in totals[s].values()), default=None) for s in SPLITS},
        "averaged": any(len(curve.steps) > most_points for curve in curves.values()),
        "curves": {name: curve.points(most_points) for name, curve in curves.items()},
        "ends": {
            name: _ends(one, name.startswith("eval_")) for name, one in curves.items() if ":" not in name
        },
        "seconds": {
            n: float(curves[f"time:{n}"].values.sum()) for n in (*TIMES, "total") if f"time:{n}" in curves
        },
        "datasets": datasets,
        "gaps": [*gaps, *index.damaged.values()],
        "findings": list(map(asdict, findings)),
        "settings": history,
    }


def _ends(curve: Curve, is_held_out: bool) -> dict[str, Any] | None:
    """`first` is None while there is only one value. An evaluation is steady by itself, and a step is not."""
    if not (length := len(curve.values)):
        return None
    count = 1 if is_held_out else max(min(length // 5, _END_STEPS), 1)
    first = float(curve.values[:count].mean()) if length > 1 else None
    return {"first": first, "last": float(curve.values[-count:].mean()), "count": count}


def _datasets(split: Split, totals: Mapping[int, StepTotals], most_points: int) -> list[dict[str, Any]]:
    """The largest first. Each figure goes from first to last, as a mean over a run is true of no policy."""
    by_name: defaultdict[tuple[str, str], dict[int, dict[str, Any]]] = defaultdict(dict)
    for step, one in totals.items():
        for sums in one.datasets:
            by_name[sums["dataset"], sums["verifier"]][step] = sums

    def mean(by_step: dict[int, dict[str, Any]], name: str, over: str) -> Curve:
        return Curve.of({step: sums[name] / sums[over] for step, sums in by_step.items() if sums[over]})

    rows = []
    for (dataset, verifier), by_step in by_name.items():
        means = {name: mean(by_step, name, "scored") for name in ("reward", "solved")}
        means |= {name: mean(by_step, name, "samples") for name in ("tokens", "cut_off", "trained")}
        row: dict[str, Any] = {"split": split, "dataset": dataset, "verifier": verifier}
        row |= {name: sum(sums[name] for sums in by_step.values()) for name in ("samples", "tokens")}
        row["ends"] = {name: _ends(curve, split == "held-out") for name, curve in means.items()}
        rows.append((row, means["reward"]))
    rows.sort(key=lambda pair: (-pair[0]["samples"], pair[0]["dataset"], pair[0]["verifier"]))
    for row, rewards in rows[:MAX_LINES]:
        row["rewards"] = rewards.points(most_points)
    return [row for row, _ in rows]
