from grpo_tasks.base import run_task
from grpo_tasks.run import Run, Weights


@run_task("sync_weights", "{weights.version}")
def sync_weights(run: Run, weights: Weights) -> Weights:
    """Load the learner's weights into the running engines, and let them start on further prompts."""
    with run.journal.timed("weight_sync"):
        run.journal.note(run.team.weights.sync())
        run.team.sampling.advance(weights.version, run.team.weights.queued_samples)  # starts generation
    return Weights(weights.version)
