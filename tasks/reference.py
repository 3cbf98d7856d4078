import logging
from functools import partial

from grpo_tasks.support.decorator import run_task
from grpo_tasks.support.run import Run

logger = logging.getLogger("grpo")


def cache_references(run: Run) -> None:
    """Before DPO trains: the starting model's logprobs of every pair that it will meet."""
    caches = run.objective.references
    parts = [(split, part) for split, cache in caches.items() for part in cache.missing_parts()]
    for done, (split, part) in enumerate(parts):
        logger.info("Reference logprobs, part %d of %d.", done + 1, len(parts))
        reference(run, split, part, is_last=done + 1 == len(parts))


@run_task("reference", "{split} {part}")
def reference(run: Run, split: str, part: int, is_last: bool) -> None:
    """Compute and store one part. After the last, the learner has no more use for the starting model."""
    run.objective.references[split].fill(
        part, partial(run.workers.learners.reference_logprobs, release=is_last)
    )
