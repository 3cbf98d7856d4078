"""Settings: one nested `RunConfig` for YAML, the command line and Prefect."""

from grpo_core.config.run_config import RunConfig

__all__ = ["RunConfig"]
