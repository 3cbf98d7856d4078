"""Paths as they enter a run's name."""

import os
from importlib import resources

from grpo_core.data.mixer import plain_path


def portable_paths(value: str | list[str]) -> str | list[str]:
    """The same however a path is spelt, and wherever the shipped recipes are installed."""
    return [_portable(word) for word in value] if isinstance(value, list) else _portable(value)


def _portable(word: str) -> str:
    path, shipped = plain_path(word), os.path.abspath(str(resources.files("grpo_recipes"))) + os.sep
    return f"grpo_recipes:{path.removeprefix(shipped)}" if path.startswith(shipped) else path
