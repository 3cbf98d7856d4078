"""The folders of this user's caches."""

import os
from pathlib import Path
from typing import Literal


def cache_folder(name: Literal["prompts", "models", "view", "prefect", "trusted"]) -> Path:
    """It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "grpo-flow" / name
