from grpo_core.generation.sampler import Draw
from grpo_tasks.base import run_task
from grpo_tasks.run import Batch, Run


@run_task("filter", "{draw.step}.{draw.round}")
def filter_groups(run: Run, draw: Draw) -> Batch:
    """Commit the step to the run folder if enough groups survive, or say how many are missing."""
    with run.journal.timed("filter", draw.step):
        return Batch(draw.step, draw.round + 1, missing=run.team.sampling.filter(draw))
