from grpo_tasks.support.decorator import run_task
from grpo_tasks.support.run import Run, Weights


@run_task("checkpoint", "{weights.version}")
def checkpoint(run: Run, weights: Weights, wait: bool = False) -> None:
    """Save the model and optimiser, which bounds how many stored steps a resume has to catch up on."""
    with run.metrics.timed("checkpoint"):
        run.checkpoint(weights.version, wait=wait or run.is_final(weights))
