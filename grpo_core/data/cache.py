"""Where tokenised sources are kept, and under which key."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grpo_core.data.prompt_set import CachedSource
from grpo_core.errors import RunError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def cache_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "grpo-flow/prompts"


def tokenizer_digest(tokenizer: "PreTrainedTokenizerBase") -> str:
    """Covers the vocabulary, the rules of splitting, the special tokens and the template, but no name."""
    # Any call resets the truncation and padding that the backend was saved with, and would write out below.
    tokenizer("", add_special_tokens=False)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else [type(tokenizer).__name__, tokenizer.get_vocab()]
    splits_special = tokenizer.split_special_tokens
    return _digest([rules, tokenizer.special_tokens_map, splits_special, tokenizer.get_chat_template()])


def entry_folder(key: Any) -> Path:
    # This package's code is in the key, so that no release reads what another one made of a row.
    code = [path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob("*.py"))]
    return cache_root() / _digest([key, code])[:32]


def cached(key: Any, write: Callable[[Path], None]) -> CachedSource:
    """The entry for `key`, made by `write` if it is missing or damaged."""
    folder = entry_folder(key)
    if entry := _open(folder):
        return entry
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        # Renamed into place when complete, so that runs side by side never see half an entry.
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".writing-") as scratch:
            draft = Path(scratch, "entry")
            draft.mkdir()
            write(draft)
            if folder.exists() and not _open(folder):
                shutil.rmtree(folder, ignore_errors=True)
            draft.rename(folder)
    except OSError as error:
        if not _open(folder):  # Otherwise another run finished the same entry first.
            raise unwritable(error) from error
    return CachedSource(folder)


def unwritable(error: OSError) -> RunError:
    return RunError(
        f"The prompt cache {cache_root()} cannot be written: {error}. Set XDG_CACHE_HOME to move it."
    )


def _open(folder: Path) -> CachedSource | None:
    try:
        return CachedSource(folder)
    except (OSError, ValueError, EOFError):
        return None


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
