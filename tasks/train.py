from grpo_tasks.base import run_task
from grpo_tasks.run import Batch, Run, Weights


@run_task("train", "{batch.step}")
def train_on(run: Run, batch: Batch) -> Weights:
    """Update the policy from the step's file."""
    with run.journal.timed("training"):
        run.team.sampling.give_way()
        run.journal.note(run.team.learners.train(batch.step))
    return Weights(batch.step + 1)
