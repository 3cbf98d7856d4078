import logging

from grpo_core.analysis.report import write_report
from grpo_core.run.setup import RunSetup
from grpo_tasks.support.decorator import run_task

logger = logging.getLogger("grpo")


@run_task("report", "")
def report(setup: RunSetup) -> None:
    """Write report.html. The model is safe by now, so a failure here does not fail the run."""
    if conclusion := setup.objective.conclusion():
        logger.info(conclusion)
    try:
        write_report(setup.folder.url)
    except Exception as error:
        logger.warning("The report could not be written (%s). `grpo report` tries again.", error)
