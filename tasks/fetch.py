from grpo_core.run.origin import copy_replayed_step
from grpo_tasks.base import run_task
from grpo_tasks.run import Batch, Run


@run_task("fetch", "{step}")
def fetch(run: Run, step: int) -> Batch:
    """Commit a step of a replay, from the samples that its source has stored."""
    assert run.setup.origin
    copy_replayed_step(run.setup.origin, run.setup.folder, run.config, step)
    return Batch(step)
