"""Which back end trains a model."""

from transformers import PreTrainedConfig

from grpo_core.common.errors import InputError
from grpo_core.config.hardware import LearnerConfig
from grpo_core.learner.backends.interface import TrainBackend
from grpo_core.models.families import olmo_core_lacks


def uses_olmo_core(hf: PreTrainedConfig, learners: LearnerConfig) -> bool:
    lacking = olmo_core_lacks(hf)
    if lacking and learners.learner_backend == "olmo_core":
        raise InputError(f"--learner_backend olmo_core lacks {lacking}. Leave the setting at auto.")
    return not lacking and learners.learner_backend != "transformers"


def backend_for(hf: PreTrainedConfig, learners: LearnerConfig) -> TrainBackend:
    """Each takes seconds to import."""
    if uses_olmo_core(hf, learners):
        from grpo_core.learner.backends.olmo_core.backend import OlmoCoreBackend

        return OlmoCoreBackend(hf)
    from grpo_core.learner.backends.transformers.backend import TransformersBackend

    return TransformersBackend(hf)
