import logging

from grpo_core.run.setup import RunSetup
from grpo_core.store.metrics import MetricsTable
from grpo_core.tracking.hub import push_model
from grpo_tasks.support.decorator import run_task

logger = logging.getLogger("grpo")


@run_task("push_to_hub", "")
def push_to_hub(setup: RunSetup) -> str:
    """Upload the final model, with a card that shows the last step's metrics."""
    table, steps = MetricsTable(setup.folder.storage), setup.folder.require_record().model_steps or 0
    address = push_model(
        setup.config, setup.folder.storage.url_of("model"), table.row(steps - 1) | table.row(steps)
    )
    logger.info("Pushed the model to %s", address)
    return address
