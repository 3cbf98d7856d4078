from grpo_core.sampling.sampler import SamplingRound
from grpo_tasks.support.decorator import run_task
from grpo_tasks.support.run import Batch, Run


@run_task("filter", "{draw.step}.{draw.round}")
def filter_groups(run: Run, draw: SamplingRound) -> Batch:
    """Commit the step to the run folder if enough groups survive, or say how many are missing."""
    with run.metrics.timed("filter", draw.step):
        return Batch(draw.step, draw.round + 1, missing=run.workers.sampling.filter(draw))
