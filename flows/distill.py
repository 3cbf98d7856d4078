"""The distillation flow: engines read conversations, and their likeliest tokens are stored for a student."""

from typing import Any

from grpo_core.config import RunConfig
from grpo_core.config.loading import load_for
from grpo_flows.base import run_flow
from grpo_tasks.alerts import Alerts
from grpo_tasks.flow_run import watched_flow_run
from grpo_tasks.prepare import prepare
from grpo_tasks.run import start_run
from grpo_tasks.teach import teach


@run_flow("grpo-distill")
def distill(
    recipe: str | None = None, overrides: dict[str, Any] | None = None, config: RunConfig | None = None
) -> str:
    """Store a teacher's top-k logprobs. Returns the run's folder, which SFT takes as a data source.

    Args:
        recipe: The path or URL of a YAML file, whose model is the teacher.
        overrides: Settings by flag name, laid over the recipe.
        config: Settings in full, for use without a recipe. The recipe and overrides are laid over it.
    """
    config = load_for("distill", recipe, overrides=overrides, base=config)
    alerts = Alerts(config)
    with watched_flow_run(alerts.block_id), alerts.of_the_outcome():
        setup = prepare(config)
        if not setup.is_finished:
            with start_run(setup) as run:
                for step in range(run.setup.stored_steps, run.setup.total_steps):
                    teach(run, step)
    return setup.folder.url
