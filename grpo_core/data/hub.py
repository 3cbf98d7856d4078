"""Data sets that the `datasets` library loads. Its private names, and its cache's layout, stay in here."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from grpo_core.common.errors import InputError
from grpo_core.common.retries import with_hub_retries


def current_commit(label: str, path: str, **options: str | None) -> str:
    with _loading(label, path):
        return with_hub_retries(lambda: _builder(path, **options)).hash


def load_split(label: str, split: str, path: str, **options: str | None) -> Any:
    """From the Hub or a folder, as a memory-mapped `Dataset`."""
    import datasets  # Takes seconds, which runs on plain files should not pay.

    def prepared() -> Any:
        builder = _builder(path, **options)
        builder.download_and_prepare()
        return builder

    with _loading(label, path):
        if not any(Path(path, name).exists() for name in ("dataset_dict.json", "state.json")):
            return with_hub_retries(prepared).as_dataset(split)
        saved = datasets.load_from_disk(path, keep_in_memory=False)
        if isinstance(saved, datasets.Dataset):
            return saved
        if split not in saved:
            raise ValueError(f"its splits are {', '.join(saved)}")
        return saved[split]


@contextmanager
def _loading(label: str, path: str) -> Iterator[None]:
    try:
        yield
    # The library reports a wrong name, split or file, and a Hub that is down, in many unrelated classes.
    except Exception as error:
        what = "cannot be loaded" if os.path.isdir(path) else "is not a local path, nor loadable from the Hub"
        hint = f" Name a subset as {path}:SUBSET." if "Config name is missing" in str(error) else ""
        raise InputError(f"{label} {what}.{hint} {error} {error.__cause__ or ''}".strip()) from error


def _builder(path: str, name: str | None = None, revision: str | None = None) -> Any:
    import datasets
    from datasets.packaged_modules.cache.cache import Cache
    from huggingface_hub.constants import HF_HUB_CACHE

    # Otherwise every load is reported to a counter that is not the Hub that the user chose.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    builder = datasets.load_dataset_builder(path, name, revision=revision)
    # Without the Hub, the library takes the copy that it made last, of whatever revision.
    if revision and isinstance(builder, Cache):
        refs = Path(HF_HUB_CACHE, f"datasets--{path.replace('/', '--')}", "refs")
        commit = (refs / revision).read_text() if (refs / revision).is_file() else revision
        copy = Path(builder.cache_dir).parent / commit
        if not copy.is_dir():
            raise ValueError(f"The Hub is out of reach, and revision {revision} is not in the cache.")
        names = {"dataset_name": builder.dataset_name, "config_name": builder.config.name}
        builder = Cache(repo_id=path, version=copy.parent.name, hash=commit, **names)
    return builder
