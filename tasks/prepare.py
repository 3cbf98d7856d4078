import logging
import os

from prefect.logging.handlers import APILogHandler
from prefect.runtime import deployment

from grpo_core.analysis.traces import check_traces
from grpo_core.config import RunConfig
from grpo_core.config.naming import run_name
from grpo_core.run.preflight import check_outputs_last, check_start, preflight
from grpo_core.run.setup import RunSetup
from grpo_core.store.record import Origin
from grpo_tasks.support.decorator import run_task
from grpo_tasks.support.early import early_check

logger = logging.getLogger("grpo")

SERVE_FOLDER = "GRPO_SERVE_FOLDER"  # the name of a variable


@run_task("prepare", "")
def prepare(config: RunConfig, origin: Origin | None = None) -> RunSetup:
    """Check the model, data and rewards, and find where the run stands. Nothing is written yet."""
    check_outputs_last(config, under_worker=is_in_scratch_folder())
    check_traces(config)
    if early := early_check(config, origin):
        setup, page = early.setup, APILogHandler()
        for message in early.messages:  # which came before there was a page to show them on
            page.handle(message)
    else:
        setup = check_start(config, origin)
    preflight(setup)
    if setup.is_finished:
        logger.info("%s has already finished its %d steps.", run_name(config), setup.stored_steps)
    return setup


def is_in_scratch_folder() -> bool:
    """A worker gives each run one. Under `grpo serve`, the run leaves it for the folder of that command."""
    return bool(deployment.id) and SERVE_FOLDER not in os.environ
