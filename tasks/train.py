from grpo_tasks.support.decorator import run_task
from grpo_tasks.support.run import Batch, Run, Weights


@run_task("train", "{batch.step}")
def train_on(run: Run, batch: Batch) -> Weights:
    """Update the policy from the step's file."""
    with run.metrics.timed("training"):
        run.workers.sampling.give_way()
        run.metrics.note(run.workers.learners.train(batch.step))
    return Weights(batch.step + 1)
