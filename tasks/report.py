import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from grpo_core.analysis.report import write_report
from grpo_core.common.errors import StorageError
from grpo_core.run.setup import RunSetup
from grpo_core.store.lease import last_holder
from grpo_tasks.support.decorator import run_task

logger = logging.getLogger("grpo")


@contextmanager
def ending_with_report(setup: RunSetup) -> Iterator[None]:
    """Whether the block finishes, stops or fails. By then the lease says which, and so can the report."""
    if not setup.objective.trains:
        yield
        return
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        with suppress(StorageError):
            holder = last_holder(setup.folder.storage)
            was_ours = holder and holder.is_this_process  # and not another driver's run
            if was_ours and setup.folder.rollouts.steps():
                if isinstance(error, KeyboardInterrupt):
                    logger.info("Writing the report. Another Ctrl-C leaves it out.")
                report(setup)
        raise
    if conclusion := setup.objective.conclusion():
        logger.info(conclusion)
    report(setup)


@run_task("report", "")
def report(setup: RunSetup) -> None:
    """Write report.html. All else is stored by now, so a failure here does not fail the run."""
    try:
        write_report(setup.folder.url)
    except Exception as error:
        logger.warning("The report could not be written (%s). `grpo report` tries again.", error)
