"""The replay flow: the training loop, fed from another run's stored steps, with no engine.

load_batch -> train -> checkpoint
"""

from typing import Any

from grpo_core.run.branching import changes_to, plan_replay
from grpo_flows.base import run_flow
from grpo_flows.train import run_to_the_end


@run_flow("grpo-replay")
def replay(
    run: str,
    overrides: dict[str, Any] | None = None,
    first_step: int | None = None,
    last_step: int | None = None,
    checkpoint: int | None = None,
    rescored: str | None = None,
) -> str:
    """Train a new run on stored rollouts. Unchanged, it reproduces the run. Returns the new run's folder.

    Args:
        run: The path or URL of the run to replay.
        overrides: Settings of the loss, optimiser, model or hardware, by flag name.
        first_step: The first step to train on. Unset: 0.
        last_step: The last step to train on. Unset: the last that is stored.
        checkpoint: Start from the run's weights after so many steps. Unset: those before `first_step`.
        rescored: Train on this result of `grpo rescore`, in place of the run's own rewards.
    """
    changes = changes_to(run, overrides=overrides)
    return run_to_the_end(*plan_replay(run, changes, first_step, last_step, checkpoint, rescored))
