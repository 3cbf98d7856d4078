"""The evaluation flow: pass@k of any model, with no training."""

from typing import Any

from grpo_core.config.loading import load_config
from grpo_core.run.evaluation import for_evaluation
from grpo_core.store.folder import RunFolder
from grpo_flows.base import run_flow
from grpo_flows.form import ConfigForm
from grpo_flows.train import run_to_the_end


@run_flow("grpo-eval")
def evaluate_model(
    recipe: str | None = None, overrides: dict[str, Any] | None = None, config: ConfigForm | None = None
) -> dict[str, float]:
    """Sample and score the held-out prompts, store the samples, and return the metrics.

    Args:
        recipe: A shipped recipe, or the path or URL of a YAML file.
        overrides: Settings by flag name, laid over the recipe.
        config: Settings in full, for use without a recipe. The recipe and overrides are laid over it.
    """
    config = load_config(recipe, overrides=overrides, base=config, required=("model_name_or_path",))
    return RunFolder(run_to_the_end(for_evaluation(config))).evaluations.footer(0).metrics
