"""Which back end trains a model."""

from transformers import PreTrainedConfig

from grpo_core.learner.backends.interface import TrainBackend
from grpo_core.learner.backends.olmo_core.backend import OlmoCoreBackend


def backend_for(hf: PreTrainedConfig) -> TrainBackend:
    return OlmoCoreBackend(hf)
