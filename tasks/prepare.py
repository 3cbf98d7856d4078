import logging
import os

from prefect.runtime import deployment

from grpo_core.config import RunConfig
from grpo_core.errors import InputError
from grpo_core.run.origin import Origin
from grpo_core.run.preflight import preflight
from grpo_core.run.setup import RunSetup
from grpo_tasks.base import run_task

logger = logging.getLogger("grpo")


@run_task("prepare", "")
def prepare(config: RunConfig, origin: Origin | None = None) -> RunSetup:
    """Check the model, data and rewards, and find where the run stands. Nothing is written yet."""
    output_dir = config.run.output_dir
    if deployment.id and "://" not in output_dir and not os.path.isabs(os.path.expanduser(output_dir)):
        raise InputError(
            f"output_dir {output_dir!r} is relative, and a worker deletes its working folder after each run. "
            "Give an absolute path or a URL."
        )
    setup = preflight(config, origin)
    if setup.is_finished:
        logger.info("%s has already finished its %d steps.", config.name, setup.stored_steps)
    return setup
