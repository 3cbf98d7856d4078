from grpo_tasks.base import run_task
from grpo_tasks.run import Run, Weights


@run_task("checkpoint", "{weights.version}", retry_storage=True)
def checkpoint(run: Run, weights: Weights) -> None:
    """Save the model and optimiser, which bounds how many stored steps a resume has to catch up on."""
    run.journal.flush()  # a resume from this checkpoint will not come back to the step
    with run.journal.timed("checkpoint"):
        run.team.checkpoint(weights.version)
