import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from prefect.exceptions import Pause, TerminationSignal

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
    except Exception:
        if _has_steps_of_ours(setup):
            report(setup)
        raise
    except (KeyboardInterrupt, TerminationSignal, Pause) as interruption:
        # The checkpoint is saved and the lease released, so a kill from here on costs only the report.
        if _has_steps_of_ours(setup):
            way_out = " Another Ctrl-C leaves it out." * isinstance(interruption, KeyboardInterrupt)
            logger.info("Writing the report.%s", way_out)
            report.fn(setup)  # not as a task, which a suspended flow could not start
        raise
    if conclusion := setup.objective.conclusion():
        logger.info(conclusion)
    report(setup)


def _has_steps_of_ours(setup: RunSetup) -> bool:
    """Not if another driver holds the run."""
    with suppress(StorageError):
        holder = last_holder(setup.folder.storage)
        return bool(holder and holder.is_this_process and setup.folder.rollouts.steps())
    return False


@run_task("report", "")
def report(setup: RunSetup) -> None:
    """Write report.html. All else is stored by now, so a failure here does not fail the run."""
    try:
        write_report(setup.folder.url)
    except Exception as error:
        logger.warning("The report could not be written (%s). `grpo report` tries again.", error)
