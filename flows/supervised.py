"""The SFT and DPO flows: the training loop, fed from given conversations, with no engine.

(reference) -> read -> train -> checkpoint
"""

from typing import Any

from prefect import flow

from grpo_core.config import RunConfig
from grpo_core.config.loading import load_for
from grpo_flows.logs import logs_to_prefect
from grpo_flows.train import run_to_the_end


@flow(name="grpo-sft", persist_result=False)
def sft(
    recipe: str | None = None, overrides: dict[str, Any] | None = None, config: RunConfig | None = None
) -> str:
    """Train on the assistant's turns of conversations, or on a teacher's logprobs. Returns the run's folder.

    Args:
        recipe: A shipped recipe, such as `quickstart_sft`, or the path or URL of a YAML file.
        overrides: Settings by flag name, laid over the recipe.
        config: Settings in full, for use without a recipe. The recipe and overrides are laid over it.
    """
    with logs_to_prefect():
        return run_to_the_end(load_for("sft", recipe, overrides=overrides, base=config), None)


@flow(name="grpo-dpo", persist_result=False)
def dpo(
    recipe: str | None = None, overrides: dict[str, Any] | None = None, config: RunConfig | None = None
) -> str:
    """Train on pairs of a chosen and a rejected answer. Returns the run's folder.

    Args:
        recipe: A shipped recipe, such as `quickstart_dpo`, or the path or URL of a YAML file.
        overrides: Settings by flag name, laid over the recipe.
        config: Settings in full, for use without a recipe. The recipe and overrides are laid over it.
    """
    with logs_to_prefect():
        return run_to_the_end(load_for("dpo", recipe, overrides=overrides, base=config), None)
