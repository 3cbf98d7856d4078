import logging
import os
import re

from prefect.runtime import deployment

from grpo_core.analysis.traces import check_traces
from grpo_core.common.errors import InputError
from grpo_core.config import RunConfig
from grpo_core.config.naming import run_name
from grpo_core.run.preflight import preflight
from grpo_core.run.setup import RunSetup
from grpo_core.store.record import Origin
from grpo_tasks.support.decorator import run_task

logger = logging.getLogger("grpo")


@run_task("prepare", "")
def prepare(config: RunConfig, origin: Origin | None = None) -> RunSetup:
    """Check the model, data and rewards, and find where the run stands. Nothing is written yet."""
    check_outputs_last(config, under_worker=bool(deployment.id))
    check_traces(config)
    setup = preflight(config, origin)
    if setup.is_finished:
        logger.info("%s has already finished its %d steps.", run_name(config), setup.stored_steps)
    return setup


def check_outputs_last(config: RunConfig, under_worker: bool) -> None:
    """Refuses a place to write to that would be gone when the run ends."""
    places = {"output_dir": config.run.output_dir, "rollouts_save_path": config.tracking.rollouts_save_path}
    for name, url in places.items():
        # The last link of an fsspec chain, as in simplecache::file://runs, is where the files go.
        path = re.sub(r"^(file|local):(//)?", "", (url or "/").rpartition("::")[2])
        if path.startswith("memory://"):
            reason = "is in the memory of one process, and goes with it"
        elif under_worker and "://" not in path and not os.path.isabs(os.path.expanduser(path)):
            reason = "is relative, and a worker deletes its working folder after each run"
        else:
            continue
        raise InputError(f"{name} {url!r} {reason}. Give an absolute path or the URL of a store.")
