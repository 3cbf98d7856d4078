from grpo_core.sampling.sampler import SamplingRound
from grpo_tasks.support.decorator import run_task
from grpo_tasks.support.run import Batch, Run


@run_task("generate", "{batch.step}.{batch.rounds}")
def generate(run: Run, batch: Batch) -> SamplingRound:
    """Wait for the engines to finish the groups that the step is missing."""
    sampling_round = SamplingRound(batch.step, batch.rounds)
    with run.metrics.timed("generate", sampling_round.step):
        run.workers.sampling.generate(sampling_round)
    return sampling_round
