import logging
from functools import partial

from grpo_tasks.base import run_task
from grpo_tasks.run import Run

logger = logging.getLogger("grpo")


def cache_references(run: Run) -> None:
    """Before DPO trains: the starting model's logprobs of every pair that it will meet."""
    trained = run.config.num_training_steps * run.config.samples_per_step
    most = {"train": trained, "eval": len(run.setup.inputs.eval_examples)}
    parts = [
        (split, part) for split, cache in run.references.items() for part in cache.missing_parts(most[split])
    ]
    for done, (split, part) in enumerate(parts):
        logger.info("Reference logprobs, part %d of %d.", done + 1, len(parts))
        reference(run, split, part, is_last=done + 1 == len(parts))


@run_task("reference", "{split} {part}")
def reference(run: Run, split: str, part: int, is_last: bool) -> None:
    """Compute and store one part. After the last, the learner has no more use for the starting model."""
    run.references[split].fill(part, partial(run.team.learners.reference_logprobs, release=is_last))
