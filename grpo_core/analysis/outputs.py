"""The place that `--output` names."""

import os

from grpo_core.common.errors import InputError
from grpo_core.store.storage import Storage


def check_output(url: str) -> None:
    # The last link of an fsspec chain, as in simplecache::memory://out, is where the files go.
    protocol, is_url, path = url.rpartition("::")[2].partition("://")
    if is_url and protocol == "memory":
        raise InputError(
            f"--output {url} would be gone when this command ends. Give a path, or a store's URL."
        )
    if is_url and not path:
        raise InputError(f"--output {url} names no place.")


def output_file(url: str, suffix: str) -> tuple[Storage, str]:
    """The folder of a file to write, and its name there."""
    check_output(url)
    file = Storage(url)
    parent, _, name = file.url.rpartition("/")
    if url.endswith("/") or (os.path.isdir(file.url) if file.is_local else "://" not in parent):
        raise InputError(f"--output {url} is a folder. Name a file in it.")
    storage = Storage(parent or "/")
    if storage.exists(name) and not name.lower().endswith(suffix):
        raise InputError(f"--output {url} exists, and is not a {suffix} file. Name another.")
    return storage, name
