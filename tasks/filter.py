from grpo_core.common.errors import TaskSolved
from grpo_core.sampling.sampler import SamplingRound
from grpo_tasks.support.decorator import run_task
from grpo_tasks.support.run import Batch, Run


@run_task("filter", "{sampling_round.step}.{sampling_round.round}")
def filter_groups(run: Run, sampling_round: SamplingRound) -> Batch:
    """Commit the step to the run folder if enough groups survive, or say how many are missing."""
    with run.metrics.timed("filter", sampling_round.step):
        try:
            missing = run.workers.sampling.filter(sampling_round)
        except TaskSolved as how:  # which is no failure of this task
            return Batch(sampling_round.step, solved=str(how))
    return Batch(sampling_round.step, sampling_round.round + 1, missing=missing)
