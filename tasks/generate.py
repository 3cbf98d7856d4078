from grpo_core.generation.sampler import Draw
from grpo_tasks.base import run_task
from grpo_tasks.run import Batch, Run


@run_task("generate", "{batch.step}.{batch.rounds}")
def generate(run: Run, batch: Batch) -> Draw:
    """Wait for the engines to finish the groups that the step is missing."""
    draw = Draw(batch.step, batch.rounds)
    with run.journal.timed("generate", draw.step):
        run.team.sampling.generate(draw)
    return draw
