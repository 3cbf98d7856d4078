from grpo_core.run.lessons import commit_examples, examples_of_step
from grpo_tasks.base import run_task
from grpo_tasks.run import Batch, Run


@run_task("read", "{step}")
def read(run: Run, step: int) -> Batch:
    """Commit a step of SFT or DPO, from the tokenised data."""
    table = examples_of_step(run.config, run.setup.inputs.examples, step)
    if reference := run.references.get("train"):
        table = reference.added_to(table)
    commit_examples(run.setup.folder.rollouts, step, table, run.config)
    return Batch(step)
