"""Where runs stand, from a few small files of each. No rollout is opened."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal

from grpo_core.analysis.gaps import TELLING_METRICS, gaps_in
from grpo_core.common.errors import GrpoError, InputError
from grpo_core.config.objectives import EVAL, ObjectiveSpec
from grpo_core.store.folder import RunFolder
from grpo_core.store.lease import Holder, last_holder
from grpo_core.store.metrics import HELD_OUT_SIGNS, Row, best_version, read_metrics_files, rows_in
from grpo_core.store.storage import Storage
from grpo_core.tracking.time_left import seconds_left
from grpo_core.tracking.warnings import RunWarning, is_watched, warnings_of

State = Literal["running", "stopped", "failed", "finished"]


@dataclass(frozen=True)
class RunStatus:
    name: str
    url: str
    state: State
    reason: str | None = None
    """Why it stopped, failed or finished early."""
    objective: str | None = None
    step: int = 0
    """How many steps are done."""
    total_steps: int = 0
    scores: dict[str, float] = field(default_factory=dict)
    """The latest `reward` or `loss`, the same on the `held_out` rows, and their `pass_at_1`."""
    seconds_left: float | None = None
    size_bytes: int = 0
    started: str | None = None
    best_step: int | None = None
    """The number of steps after which the held-out score was best."""
    checkpoints: list[int] = field(default_factory=list)
    warnings: list[RunWarning] = field(default_factory=list)
    """Those that hold as of the last step."""
    gaps: list[str] = field(default_factory=list)
    """A sentence for each table that has lost files."""


def run_status(url: str) -> RunStatus:
    folder = RunFolder(url)
    holder = last_holder(folder.storage)  # first, since a driver lets go only after all its other writes
    record, checkpoints = folder.require_record(), folder.checkpoints.versions()
    config, objective = record.config, record.config.objective
    labels = _score_labels(objective)
    shown = {*TELLING_METRICS, *labels.values(), *HELD_OUT_SIGNS}
    metrics = read_metrics_files(folder.storage, lambda name: name in shown or is_watched(name))
    rows, sizes = rows_in(metrics.values()), folder.storage.sizes("")
    trained = [row for row in rows if "time/total" in row]
    step = max([trained[-1]["step"] + 1 if trained else 0, record.model_steps or 0, *checkpoints])
    total = record.origin.total_steps(config) if record.origin else config.sizes.steps

    if objective is EVAL:
        total, is_done = 0, folder.evaluations.name(0) in sizes
    elif record.imported:
        step = total = len(folder.rollouts.steps())
        is_done = not record.is_importing
    elif objective.trains:
        is_done = (record.model_steps == total or bool(record.solved)) and "model/config.json" in sizes
    else:
        is_done = folder.rollouts.name(total - 1) in sizes
    state, reason = _state(holder, is_done)
    left = seconds_left([row["time/total"] for row in trained], total - step)
    return RunStatus(
        name=folder.url.rpartition("/")[2],
        url=folder.url,
        state=state,
        reason=record.solved or reason,
        objective=objective.name,
        step=total if is_done and not record.solved else step,
        total_steps=total,
        scores=_latest(rows, labels),
        seconds_left=left if state == "running" else None,
        size_bytes=sum(sizes.values()),
        started=None if record.start_time is None else str(record.start_time),
        best_step=best_version(rows),
        checkpoints=checkpoints,
        warnings=warnings_of(rows, config, is_replay=bool(record.origin and record.origin.replay)),
        gaps=list(gaps_in(folder, [record.model_steps or 0, *checkpoints], metrics, sizes).values()),
    )


def list_runs(url: str) -> list[RunStatus]:
    """Those directly inside the folder, newest first, or the folder itself if it is a run."""
    storage = Storage(url)
    if storage.exists("run.json"):
        return [run_status(url)]
    if not storage.exists(""):
        raise InputError(f"{storage.url} does not exist. Give the folder that holds the runs.")
    with ThreadPoolExecutor(16) as pool:
        found = list(pool.map(lambda name: _listed(storage, name), storage.folders()))
    return sorted(filter(None, found), key=lambda status: status.started or "", reverse=True)


def _listed(parent: Storage, name: str) -> RunStatus | None:
    """One run that cannot be read does not hide the others."""
    try:
        return run_status(parent.url_of(name)) if parent.exists(f"{name}/run.json") else None
    except (GrpoError, OSError, ValueError) as error:
        return RunStatus(name, parent.url_of(name), "failed", f"It cannot be read: {error}")


def _state(holder: Holder | None, is_done: bool) -> tuple[State, str | None]:
    if holder and holder.is_live:
        return "running", None
    if is_done:
        return "finished", None
    if holder and not holder.released:
        seen = datetime.fromtimestamp(holder.renewed, UTC)
        who = f"Process {holder.pid} on {holder.host}"
        return "failed", f"{who} was killed or lost. Its last sign of life was at {seen:%Y-%m-%d %H:%M} UTC."
    return "failed" if holder and holder.failed else "stopped", holder.reason if holder else None


def _score_labels(objective: ObjectiveSpec) -> dict[str, str]:
    curve = objective.curve
    return {curve.label: curve.training, "held_out": curve.held_out, "pass_at_1": "eval/pass_at_1"}


def _latest(rows: Sequence[Row], labels: dict[str, str]) -> dict[str, float]:
    """A value that is not finite is left out, since JSON has no way to write it."""
    last = {label: row[name] for row in rows for label, name in labels.items() if name in row}
    return {label: last[label] for label in labels if math.isfinite(last.get(label, math.nan))}
