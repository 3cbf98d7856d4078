"""GRPO for language models. What `__all__` lists is the supported Python surface."""

from typing import TYPE_CHECKING, Any

from grpo_core.common.errors import GrpoError, InputError, RunError, RunStopped
from grpo_core.config import RunConfig

if TYPE_CHECKING:
    from grpo_core.analysis.reader import RunReader

__all__ = ["GrpoError", "InputError", "RunConfig", "RunError", "RunReader", "RunStopped"]


def __getattr__(name: str) -> Any:
    if name == "RunReader":  # Arrow and DuckDB are slow to import, and `grpo --help` needs neither.
        from grpo_core.analysis.reader import RunReader

        return RunReader
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
