"""The files that a run has lost, without which its totals are wrong."""

import re
from collections.abc import Collection, Iterable, Mapping

import pyarrow as pa

from grpo_core.store.folder import RunFolder
from grpo_core.store.metrics import STEPS_PER_FILE, metrics_name

TELLING_METRICS = ("time/total", "eval/stop_rate")
"""A step has the first once it is trained, and the second once it is evaluated."""
_NAMED_FILES = 5
_STEPS_AHEAD = 10  # more than a run ever stores before it has recorded their metrics


def gaps_in(
    folder: RunFolder, saved: Iterable[int], metrics: Mapping[str, pa.Table | None], names: Collection[str]
) -> dict[str, str]:
    """A sentence for each table that has a gap, by the table's name.

    A lost last step leaves no hole among the others, so the `metrics` files and the `saved` policy versions
    say how far the run got. Read them before listing the `names`, since a live run writes them afterwards.
    """
    timed, evaluated = (_steps_with(metric, metrics.values()) for metric in TELLING_METRICS)
    trained = max([0, *saved, *(step + 1 for step in timed)])
    matches = (re.fullmatch(r"rollouts/(\d+)\.parquet", name) for name in names)
    last_stored = max((int(match[1]) for match in matches if match), default=0)
    recorded = range(0, max(trained, last_stored - _STEPS_AHEAD), STEPS_PER_FILE)
    expected = {
        "rollouts": map(folder.rollouts.name, range(max(trained, last_stored))),
        "eval": map(folder.evaluations.name, evaluated),
        "metrics": map(metrics_name, recorded),
    }
    gaps = {table: sentence([one for one in files if one not in names]) for table, files in expected.items()}
    damaged = sentence([name for name, table in metrics.items() if table is None], "damaged")
    gaps["metrics"] = f"{gaps['metrics']} {damaged}".strip()
    return {table: gap for table, gap in gaps.items() if gap}


def sentence(names: list[str], fault: str = "missing") -> str:
    if not names:
        return ""
    more = f" and {len(names) - _NAMED_FILES} more" if len(names) > _NAMED_FILES else ""
    verb, pronoun = ("is", "it") if len(names) == 1 else ("are", "them")
    return f"{', '.join(names[:_NAMED_FILES])}{more} {verb} {fault}, so every figure leaves {pronoun} out."


def _steps_with(metric: str, tables: Iterable[pa.Table | None]) -> list[int]:
    pairs = [(one["step"], one[metric]) for one in tables if one is not None and metric in one.column_names]
    return [
        step
        for steps, values in pairs
        for step, value in zip(steps.to_pylist(), values.to_pylist(), strict=True)
        if value is not None
    ]
