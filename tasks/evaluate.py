import logging

from grpo_tasks.base import run_task
from grpo_tasks.run import Run, Weights

logger = logging.getLogger("grpo")


@run_task("evaluate", "{weights.version}")
def evaluate(run: Run, weights: Weights) -> dict[str, float]:
    """Sample and score the held-out prompts under the weights that the engines hold."""
    if not weights.version:
        logger.info("Evaluating on %d held-out prompts.", len(run.setup.inputs.eval_prompts))
    with run.journal.timed("evaluate"):
        metrics = run.team.sampling.evaluate(weights.version)
    run.journal.record(weights.version, metrics)
    shown = {"pass@1": "eval/pass_at_1", "reward": "eval/scores"}
    summary = ", ".join(f"{label} {metrics[name]:.3f}" for label, name in shown.items() if name in metrics)
    logger.info("Held out, after %d steps: %s", weights.version, summary or "nothing could be scored")
    return metrics
