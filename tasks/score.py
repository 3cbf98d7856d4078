from dataclasses import replace

from grpo_core.generation.sampler import Draw
from grpo_tasks.base import run_task
from grpo_tasks.run import Run


@run_task("score", "{draw.step}.{draw.round}")
def score(run: Run, draw: Draw) -> Draw:
    """Wait for the rewards. Scoring began as each group finished."""
    with run.journal.timed("score", draw.step):
        run.team.sampling.score(draw)
    return replace(draw)  # Prefect draws its graph from the identity of results
