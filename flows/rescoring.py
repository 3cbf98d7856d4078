"""The re-scoring flow. `grpo rescore` does the same work with no Prefect."""

from typing import Any

from grpo_flows.base import run_flow
from grpo_tasks.rescore import rescore, show_changes


@run_flow("grpo-rescore")
def rescore_run(run: str, overrides: dict[str, Any] | None = None, name: str | None = None) -> str:
    """Score a run's rollouts again, beside the originals. Returns the name of the result.

    Args:
        run: The path or URL of the run.
        overrides: Settings of the rewards and filters, by flag name: `{"remap_verifier": ["gsm8k=math"]}`.
        name: The result goes in the run's `rescored/NAME`. Unset: a hash of the rewards.
    """
    name = rescore(run, overrides or {}, name)
    show_changes(run, name)
    return name
