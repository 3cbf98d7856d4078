"""What a sync carries: every weight, or only LoRA's adapters."""

from grpo_core.config import RunConfig
from grpo_core.models.shape import ModelShape


def sends_only_adapters(config: RunConfig, shape: ModelShape, engine: str | None) -> bool:
    """To vLLM, for the models in which it is known to find their places. Others get merged weights."""
    has_places = config.model.load_in_4bit or (shape.in_olmo_core and not shape.is_recurrent)
    return config.objective.trains and config.optimizer.use_peft and engine == "vllm" and has_places
