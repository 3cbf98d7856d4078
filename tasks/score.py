from dataclasses import replace

from grpo_core.sampling.sampler import SamplingRound
from grpo_tasks.support.decorator import run_task
from grpo_tasks.support.run import Run


@run_task("score", "{draw.step}.{draw.round}")
def score(run: Run, draw: SamplingRound) -> SamplingRound:
    """Wait for the rewards. Scoring began as each group finished."""
    with run.metrics.timed("score", draw.step):
        run.workers.sampling.score(draw)
    return replace(draw)  # Prefect draws its graph from the identity of results
