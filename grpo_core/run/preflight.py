"""All that is checked at a start. Beyond `check_run`, that is what costs a request or runs a reward."""

import logging

from grpo_core.config import RunConfig
from grpo_core.rewards.trial import function_failures, judge_failures
from grpo_core.run.origin import Origin
from grpo_core.run.setup import RunSetup, check_run
from grpo_core.tracking.hub import check_token

logger = logging.getLogger("grpo")


def preflight(config: RunConfig, origin: Origin | None = None) -> tuple[RunSetup, list[str]]:
    """Also returns the trials that failed, which need not stop a run. Raises InputError."""
    for warning in config.data.warnings():
        logger.warning(warning)
    if config.tracking.push_to_hub:
        check_token()
    setup, failures = check_run(config, origin), []
    if setup.stored_steps < setup.total_steps:
        inputs, failures = setup.inputs, judge_failures(setup.inputs.scoring)
        if inputs.prompts and not setup.stored_steps:
            group_size = config.sampling.num_samples_per_prompt_rollout
            failures += function_failures(inputs.scoring, inputs.prompts[0], group_size)
    return setup, failures
