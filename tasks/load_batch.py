from grpo_tasks.support.decorator import run_task
from grpo_tasks.support.run import Batch, Run


@run_task("load_batch", "{step}")
def load_batch(run: Run, step: int) -> Batch:
    """Commit a step that needs no sampling: it comes from the data, or from the run that is replayed."""
    run.metrics.note(run.objective.load_batch(step, run.workers), step)
    return Batch(step)
