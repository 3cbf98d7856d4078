"""Where tokenised sources are kept, under which key, and for how long."""

import fcntl
import filecmp
import os
import shutil
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

from grpo_core.common.caches import cache_folder
from grpo_core.common.errors import InputError, RunError
from grpo_core.config.naming import json_hash
from grpo_core.data.encoding import Tokenizer
from grpo_core.data.notes import waives_new_rules

T = TypeVar("T")

UNREADABLE = (OSError, ValueError, EOFError)
LIMIT_VARIABLE, DEFAULT_LIMIT_GIB = "GRPO_PROMPT_CACHE_GIB", 20


def tokenizer_digest(tokenizer: Tokenizer) -> str:
    """Covers the vocabulary, the rules of splitting, the special tokens and the template, but no name."""
    # Any call resets the truncation and padding that the backend was saved with, and would write out below.
    tokenizer("", add_special_tokens=False)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else [type(tokenizer).__name__, tokenizer.get_vocab()]
    splits_special = tokenizer.split_special_tokens
    return json_hash([rules, tokenizer.special_tokens_map, splits_special, tokenizer.get_chat_template()])


def cached(key: Any, read: Callable[[Path], T], write: Callable[[Path], None]) -> T:
    """The entry for `key`. If `read` finds its folder unfinished or damaged, `write` fills it first."""
    # This package's code is in the key, so that no release reads what another one made of a row.
    package = Path(__file__).parent
    files = [*sorted(package.glob("*.py")), package / "../config/mixer.py", package / "../common/files.py"]
    code = [path.read_text("utf-8") for path in files]
    folder = cache_folder("prompts") / json_hash([key, code, waives_new_rules()])[:32]
    most_bytes, lock = _limit_bytes(), None
    with suppress(
        OSError
    ):  # a cache that cannot be written can still be read, and nothing is evicted from it
        folder.mkdir(parents=True, exist_ok=True)
        lock = _locked(folder, fcntl.LOCK_SH)
        os.utime(folder)
    try:
        entry = _read_or_write(folder, read, write, most_bytes)
    except BaseException:
        if lock:
            lock.close()
        raise
    if lock:  # for as long as the run lasts, since an actor that is replaced opens the files again
        weakref.finalize(entry, lock.close)
    return entry


def _read_or_write(
    folder: Path, read: Callable[[Path], T], write: Callable[[Path], None], most_bytes: float
) -> T:
    with suppress(*UNREADABLE):
        return read(folder)
    write(folder)
    _evict(most_bytes)
    return read(folder)


def _limit_bytes() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or DEFAULT_LIMIT_GIB
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 2**30
    raise InputError(f"{LIMIT_VARIABLE} must be a number of GiB, not {text!r}.")


def _evict(most_bytes: float) -> None:
    """The entries that were used longest ago go first. One that any process is using stays."""
    entries = []
    for folder in cache_folder("prompts").iterdir():
        with suppress(OSError):  # another run may be evicting too
            entries.append(
                (folder.stat().st_mtime, sum(file.stat().st_size for file in folder.iterdir()), folder)
            )
    excess = sum(size for _, size, _ in entries) - most_bytes
    for _, size, folder in sorted(entries):
        if excess > 0:
            with suppress(OSError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(folder, ignore_errors=True)
                excess -= size


def _locked(folder: Path, mode: int) -> IO[bytes]:
    """Until the file that it returns is closed."""
    file = (folder / ".in-use").open("a+b")
    try:
        fcntl.flock(file, mode)
    except OSError:
        file.close()
        raise
    return file


@contextmanager
def whole_file(path: Path) -> Iterator[IO[bytes]]:
    """Renamed into place when complete, so that neither a crash nor a run beside this one sees half of it."""
    draft = path.with_name(f".writing-{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            yield file
        # On NFS, replacing it would kill a run on another machine that finished first and has it mapped.
        if not (path.exists() and filecmp.cmp(draft, path, shallow=False)):
            draft.replace(path)
    except OSError as error:
        raise RunError(
            f"The prompt cache {cache_folder('prompts')} cannot be written: {error}. "
            "Set XDG_CACHE_HOME to move it."
        ) from error
    finally:
        with suppress(OSError):
            draft.unlink()
