"""GRPO for language models. What `__all__` lists is the supported Python surface."""

from grpo_core.config import RunConfig
from grpo_core.errors import GrpoError, InputError, RunError

__all__ = ["GrpoError", "InputError", "RunConfig", "RunError"]
