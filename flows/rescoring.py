"""The re-scoring flow. `grpo rescore` does the same work with no Prefect."""

from typing import Any

from prefect import flow

from grpo_flows.logs import logs_to_prefect
from grpo_tasks.rescore import rescore, show_changes


@flow(name="grpo-rescore", persist_result=False)
def rescore_run(run: str, overrides: dict[str, Any] | None = None, name: str | None = None) -> str:
    """Score a run's rollouts again, beside the originals. Returns the name of the result.

    Args:
        run: The path or URL of the run.
        overrides: Settings of the rewards and filters, by flag name: `{"remap_verifier": ["gsm8k=math"]}`.
        name: The result goes in the run's `rescored/NAME`. Unset: a hash of the rewards.
    """
    with logs_to_prefect():
        name = rescore(run, overrides or {}, name)
        show_changes(run, name)
    return name
