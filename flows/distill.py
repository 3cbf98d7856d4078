"""The distillation flow: engines read conversations, and their likeliest tokens are stored for a student."""

from typing import Any

from grpo_core.config.loading import load_for
from grpo_flows.base import run_flow
from grpo_flows.form import ConfigForm
from grpo_flows.train import run_to_the_end


@run_flow("grpo-distill")
def distill(
    recipe: str | None = None, overrides: dict[str, Any] | None = None, config: ConfigForm | None = None
) -> str:
    """Store a teacher's top-k logprobs. Returns the run's folder, which SFT takes as a data source.

    Args:
        recipe: The path or URL of a YAML file, whose model is the teacher.
        overrides: Settings by flag name, laid over the recipe.
        config: Settings in full, for use without a recipe. The recipe and overrides are laid over it.
    """
    return run_to_the_end(load_for("distill", recipe, overrides=overrides, base=config))
