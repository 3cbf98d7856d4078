"""All that is checked at a start. Beyond `check_run`, that is what costs a request or runs a reward."""

import logging
import math

from grpo_core.config import RunConfig
from grpo_core.rewards.trial import function_failures, judge_failures
from grpo_core.run.origin import Origin
from grpo_core.run.setup import RunSetup, check_run
from grpo_core.tracking.hub import check_token

logger = logging.getLogger("grpo")

TRIAL_SECONDS = 10.0


def preflight(
    config: RunConfig, origin: Origin | None = None, is_dry: bool = False
) -> tuple[RunSetup, list[str]]:
    """Also returns the trials that failed, which need not stop a run. Raises InputError.

    A real start waits only briefly for a trial, and a resume's rewards have already scored real responses.
    """
    for warning in config.data.warnings():
        logger.warning(warning)
    if config.tracking.push_to_hub:
        check_token()
    setup, failures = check_run(config, origin), []
    if setup.stored_steps < setup.total_steps:
        inputs, seconds = setup.inputs, math.inf if is_dry else TRIAL_SECONDS
        failures += judge_failures(inputs.scoring, seconds)
        if inputs.prompts and (is_dry or not setup.stored_steps):
            group_size = config.sampling.num_samples_per_prompt_rollout
            failures += function_failures(inputs.scoring, inputs.prompts[0], group_size, seconds)
    return setup, failures
