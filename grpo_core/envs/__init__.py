"""Tools and environments. `__all__` lists what a user's own may import; docs/tools.md is the guide."""

from grpo_core.envs.interface import ServiceError, StepResult, ToolCall, ToolError

__all__ = ["ServiceError", "StepResult", "ToolCall", "ToolError"]
