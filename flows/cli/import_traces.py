"""`grpo import`: make a run from open-instruct's traces."""

import logging
from collections.abc import Sequence

from grpo_core.analysis.importing import import_traces

logger = logging.getLogger("grpo")

_INFERRED = (
    "num_unique_prompts_rollout",
    "num_samples_per_prompt_rollout",
    "response_length",
    "verification_reward",
    "advantage_normalization_type",
    "temperature",
    "learning_rate",
    "loss_fn",
    "beta",
)


def command(traces: str, flags: Sequence[str]) -> None:
    folder = import_traces(traces, flags)
    settings = folder.stored_config().flat()
    logger.info("Traces hold no settings. A flag corrects any that is wrong, such as these:")
    logger.info("\n".join(f"  --{name} {settings[name]}" for name in _INFERRED))
    logger.info("%d steps are in:", len(folder.rollouts.steps()))
    print(folder.url)
