import logging
import time

import numpy as np

from grpo_core.run.lessons import commit_examples, examples_of_step
from grpo_core.store.examples import example_samples, teacher_columns, with_columns
from grpo_tasks.base import run_task
from grpo_tasks.run import Run

logger = logging.getLogger("grpo")


@run_task("teach", "{step}")
def teach(run: Run, step: int) -> None:
    """Commit a step's conversations, with the teacher's likeliest tokens at each of their targets."""
    started, total = time.monotonic(), run.setup.total_steps
    table = examples_of_step(run.config, run.setup.inputs.examples, step)
    tops = run.team.sampling.top_tokens(step, example_samples(table))
    commit_examples(run.setup.folder.rollouts, step, with_columns(table, teacher_columns(tops)), run.config)

    covered = float(np.concatenate([np.exp(logprobs_TK).sum(axis=1) for _, logprobs_TK in tops]).mean())
    seconds = time.monotonic() - started
    run.journal.record(step, {"teacher/top_k_mass": covered, "time/total": seconds})
    status = f"the top {run.config.supervised.distill_top_k} hold {covered:.1%} of the probability"
    line = f"Step {step} ({step + 1}/{total}): {status} ({seconds:.1f} s)"
    logger.info("%s", line, extra={"progress": (step + 1, total, status)})
