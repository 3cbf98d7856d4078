import logging
import os

from prefect.runtime import deployment

from grpo_core.config import RunConfig
from grpo_core.errors import InputError
from grpo_core.run.setup import RunSetup, check_run, record_run
from grpo_core.tracking.trackers import check_tracking
from grpo_tasks.base import run_task

logger = logging.getLogger("grpo")


@run_task("prepare", "")
def prepare(config: RunConfig) -> RunSetup:
    """Check the model, data and rewards, and find where the run stands. No GPU is taken yet."""
    output_dir = config.run.output_dir
    if deployment.id and "://" not in output_dir and not os.path.isabs(os.path.expanduser(output_dir)):
        raise InputError(
            f"output_dir {output_dir!r} is relative, and a worker deletes its working folder after each run. "
            "Give an absolute path or a URL."
        )
    for warning in config.data.warnings():
        logger.warning(warning)
    check_tracking(config)
    setup = check_run(config)
    record_run(setup)
    if setup.is_finished:
        logger.info("%s has already finished its %d steps.", config.name, setup.stored_steps)
    elif setup.stored_steps:
        behind = setup.stored_steps - setup.checkpointed_steps
        logger.info(
            "Resuming after step %d, with %d stored steps to catch up on.", setup.checkpointed_steps, behind
        )
    return setup
