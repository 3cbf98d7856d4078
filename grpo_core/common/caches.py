"""The folder of this user's caches."""

import os
from pathlib import Path


def cache_root() -> Path:
    """Where this user's tokenised prompts are kept. Other caches lie beside it."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "grpo-flow/prompts"
