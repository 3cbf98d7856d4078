"""Whether a model can be trained, and how, found out in the driver before any GPU is taken."""

import logging
from dataclasses import replace

from grpo_core.common.errors import InputError
from grpo_core.config import RunConfig
from grpo_core.learner.backends.catalogue import backend_for, uses_olmo_core
from grpo_core.learner.conversion import check_loads, check_round_trip
from grpo_core.models.shape import ModelShape, shape_of
from grpo_core.models.source import ModelSource
from grpo_core.planning.layouts import check_layout

logger = logging.getLogger("grpo")


def admit(config: RunConfig, source: ModelSource, has_engines: bool) -> ModelShape:
    """Raises InputError, or says what the model has to do without."""
    hf = source.hf_config()
    would_share = config.learners.share_prompts and config.objective.takes("learners", "share_prompts")
    if not uses_olmo_core(hf, config.learners):
        return _admit_to_transformers(config, source, has_engines, would_share)
    check_layout(config, shape := shape_of(hf), with_engines=has_engines)
    check_round_trip(source)
    if shape.is_recurrent and would_share:
        logger.info("%s has recurrent layers, so share_prompts is off.", source.name)
    return shape


def _admit_to_transformers(
    config: RunConfig, source: ModelSource, has_engines: bool, would_share: bool
) -> ModelShape:
    from grpo_core.learner.backends.transformers.backend import verdict_on
    from grpo_core.learner.backends.transformers.policy import TransformersPolicy

    hf = source.hf_config()
    verdict = verdict_on(hf)
    if (abilities := verdict.abilities) is None:
        raise InputError(f"The model {source.name} ({hf.model_type}) cannot be trained: {verdict.reason}.")
    check_layout(config, shape := shape_of(hf), with_engines=has_engines)
    policy = backend_for(hf, config.learners).build()
    assert isinstance(policy, TransformersPolicy)
    check_loads(policy, source)
    policy.check_trainable(source)
    if config.optimizer.use_peft:
        policy.add_lora(config.optimizer)
    if not abilities.packs:
        logger.info("%s trains one sample at a time, since in a packed row %s.", source.name, verdict.reason)
    elif not abilities.shares_prompts and would_share:
        logger.info("share_prompts is off for %s, since with it %s.", source.name, verdict.reason)
    if shape.is_mixture and not policy.mixtures:
        logger.info("%s runs its experts in its own way, so they get no metrics or adapters.", source.name)
    if shape.is_mixture and not (shape.routing and abilities.replays_routing):
        logger.info("The router of %s cannot be told what to choose, so routing_replay is off.", source.name)
        return replace(shape, routing=None)
    return shape
