"""Settings for prompts."""

from pydantic import Field

from grpo_core.config.section import Section


class DataConfig(Section):
    """Where prompts come from and how they are rendered."""

    dataset_mixer_list: list[str] = Field(default_factory=list)
    """Training sources, each followed by its amount."""
    dataset_mixer_eval_list: list[str] = Field(default_factory=list)
    """Held-out sources, each followed by its amount."""
    max_prompt_token_length: int = Field(256, ge=1)
    """Longer prompts are dropped, never cut."""
