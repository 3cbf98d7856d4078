from grpo_tasks.support.decorator import run_task
from grpo_tasks.support.run import Run, Weights


@run_task("sync_weights", "{weights.version}")
def sync_weights(run: Run, weights: Weights) -> Weights:
    """Load the learner's weights into the running engines, and let them start on further prompts."""
    with run.metrics.timed("weight_sync"):
        run.metrics.note(run.workers.weights.sync())
        run.workers.sampling.advance(weights.version, run.workers.weights.queued_samples)  # starts generation
    return Weights(weights.version)
