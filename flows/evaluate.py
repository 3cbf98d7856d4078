"""The evaluation flow: pass@k of any model, with no training."""

from typing import Any

from grpo_core.config import RunConfig
from grpo_core.config.loading import load_config
from grpo_core.run.evaluation import for_evaluation
from grpo_flows.base import run_flow
from grpo_tasks.evaluate import evaluate
from grpo_tasks.flow_run import watched_flow_run
from grpo_tasks.prepare import prepare
from grpo_tasks.run import Weights, start_run


@run_flow("grpo-eval")
def evaluate_model(
    recipe: str | None = None, overrides: dict[str, Any] | None = None, config: RunConfig | None = None
) -> dict[str, float]:
    """Sample and score the held-out prompts, store the samples, and return the metrics.

    Args:
        recipe: A shipped recipe, or the path or URL of a YAML file.
        overrides: Settings by flag name, laid over the recipe.
        config: Settings in full, for use without a recipe. The recipe and overrides are laid over it.
    """
    with watched_flow_run(None):
        config = load_config(recipe, overrides=overrides, base=config, required=("model_name_or_path",))
        with start_run(prepare(for_evaluation(config))) as run:
            return evaluate(run, Weights(0))
