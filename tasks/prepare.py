import logging

from prefect.runtime import deployment

from grpo_core.analysis.traces import check_traces
from grpo_core.config import RunConfig
from grpo_core.config.naming import run_name
from grpo_core.run.preflight import check_outputs_last, preflight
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
