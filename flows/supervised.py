"""The SFT and DPO flows: the training loop, fed from given conversations, with no engine.

(reference) -> load_batch -> train -> checkpoint
"""

from typing import Any

from grpo_core.config.loading import load_for
from grpo_flows.base import run_flow
from grpo_flows.form import ConfigForm
from grpo_flows.train import run_to_the_end


@run_flow("grpo-sft")
def sft(
    recipe: str | None = None, overrides: dict[str, Any] | None = None, config: ConfigForm | None = None
) -> str:
    """Train on the assistant's turns of conversations, or on a teacher's logprobs. Returns the run's folder.

    Args:
        recipe: A shipped recipe, such as `quickstart_sft`, or the path or URL of a YAML file.
        overrides: Settings by flag name, laid over the recipe.
        config: Settings in full, for use without a recipe. The recipe and overrides are laid over it.
    """
    return run_to_the_end(load_for("sft", recipe, overrides=overrides, base=config))


@run_flow("grpo-dpo")
def dpo(
    recipe: str | None = None, overrides: dict[str, Any] | None = None, config: ConfigForm | None = None
) -> str:
    """Train on pairs of a chosen and a rejected answer. Returns the run's folder.

    Args:
        recipe: A shipped recipe, such as `quickstart_dpo`, or the path or URL of a YAML file.
        overrides: Settings by flag name, laid over the recipe.
        config: Settings in full, for use without a recipe. The recipe and overrides are laid over it.
    """
    return run_to_the_end(load_for("dpo", recipe, overrides=overrides, base=config))
