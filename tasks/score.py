from dataclasses import replace

from grpo_core.sampling.sampler import SamplingRound
from grpo_tasks.support.decorator import run_task
from grpo_tasks.support.run import Run


@run_task("score", "{sampling_round.step}.{sampling_round.round}")
def score(run: Run, sampling_round: SamplingRound) -> SamplingRound:
    """Wait for the rewards. Scoring began as each group finished."""
    with run.metrics.timed("score", sampling_round.step):
        run.workers.sampling.score(sampling_round)
    return replace(sampling_round)  # Prefect draws its graph from the identity of results
