import logging
from typing import Any

from grpo_core.analysis.changes import changes_of
from grpo_core.cluster import rescoring
from grpo_tasks.support.decorator import run_task

logger = logging.getLogger("grpo")


@run_task("rescore", "")
def rescore(url: str, overrides: dict[str, Any], name: str | None) -> str:
    """Steps that an earlier attempt scored are kept."""
    return rescoring.rescore(url, overrides, name)


@run_task("show_changes", "")
def show_changes(url: str, name: str) -> None:
    for row in changes_of(url, name).by_dataset.to_pylist():
        logger.info(
            "%s: %d of %d rewards changed.", row["dataset"] or "No verifier", row["changed"], row["samples"]
        )
