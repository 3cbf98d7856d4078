"""The code and permissions that this user has given on this machine, kept as hashes.

A run's folder cannot vouch for itself, since whoever made it wrote all that is in it.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from grpo_core.common.caches import cache_folder
from grpo_core.config.naming import json_hash


def remember(what: Any) -> None:
    """`what` is JSON data. If it cannot be noted, the user will only be asked again."""
    with suppress(OSError):
        (path := _path_of(what)).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch()


def is_remembered(what: Any) -> bool:
    return os.path.exists(_path_of(what))


def _path_of(what: Any) -> Path:
    return cache_folder("trusted") / json_hash(what)
