import logging

from grpo_tasks.support.decorator import run_task
from grpo_tasks.support.run import Run, Weights

logger = logging.getLogger("grpo")


@run_task("evaluate", "{weights.version}")
def evaluate(run: Run, weights: Weights) -> dict[str, float]:
    """Sample and score the held-out prompts on the engines; in SFT and DPO, take the held-out loss."""
    inputs = run.setup.inputs
    if not weights.version:
        logger.info("Evaluating on %d held-out prompts.", len(inputs.eval_prompts or inputs.eval_examples))
    with run.metrics.timed("evaluate"):
        metrics = run.objective.evaluate(weights.version, run.workers)
    run.metrics.record(weights.version, metrics)
    shown = {
        "pass@1": "eval/pass_at_1",
        "reward": "eval/scores",
        "loss": "eval/loss",
        "accuracy": "eval/accuracy",
    }
    summary = ", ".join(f"{label} {metrics[name]:.3f}" for label, name in shown.items() if name in metrics)
    when = f", after {weights.version} steps" if run.objective.trains else ""
    if not summary:
        logger.warning("Held out%s: nothing could be scored", when)
    elif "eval/pass_at_1_low" in metrics:
        lost, low, high = (metrics[f"eval/{n}"] for n in ("error_rate", "pass_at_1_low", "pass_at_1_high"))
        logger.warning(
            f"Held out{when}: {100 * lost:.3g}% of the samples could not be scored, so pass@1 is between "
            f"{low:.3f} and {high:.3f}. Of the rest: {summary}"
        )
    else:
        logger.info("Held out%s: %s", when, summary)
    return metrics
