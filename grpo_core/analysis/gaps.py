"""The files that a run has lost, without which its totals would be wrong in silence."""

from collections.abc import Collection

import pyarrow as pa

from grpo_core.analysis.stored_run import StoredRun
from grpo_core.store.log import StepLog

_NAMED_FILES = 5


def gaps_of(run: StoredRun) -> dict[str, str]:
    """A sentence for each table that is not whole: `rollouts`, `eval` and `metrics`, or else `rescored`."""
    folder = run.folder
    if run.rescore_name:
        gaps = {"rescored": _missing(run.log, folder.rollouts.steps())}
    else:
        # A lost last step leaves no hole among the others, so these say how far the run got. They are read
        # before the steps are listed, since a live run writes them afterwards.
        files = run.metrics_files()
        whole = [table for table in files.values() if table is not None]
        trained = [step + 1 for step in _steps_with("time/total", whole)]
        trained += [folder.require_record().model_steps or 0, *folder.checkpoints.versions()]
        damaged = [name for name, table in files.items() if table is None]
        gaps = {
            "rollouts": _missing(run.log, range(max(*trained, *run.steps, 0))),
            "eval": _missing(folder.evaluations, _steps_with("eval/stop_rate", whole)),
            "metrics": _sentence(damaged, "damaged"),
        }
    return {table: gap for table, gap in gaps.items() if gap}


def _steps_with(metric: str, tables: list[pa.Table]) -> list[int]:
    rows = [table.filter(table[metric].is_valid()) for table in tables if metric in table.column_names]
    return [step for table in rows for step in table["step"].to_pylist()]


def _missing(log: StepLog, expected: Collection[int]) -> str:
    return _sentence([log.name(step) for step in sorted(set(expected) - set(log.steps()))], "missing")


def _sentence(names: list[str], fault: str) -> str:
    if not names:
        return ""
    more = f" and {len(names) - _NAMED_FILES} more" if len(names) > _NAMED_FILES else ""
    verb, pronoun = ("is", "it") if len(names) == 1 else ("are", "them")
    return f"{', '.join(names[:_NAMED_FILES])}{more} {verb} {fault}, so every figure leaves {pronoun} out."
