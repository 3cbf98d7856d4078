"""Where tokenised sources are kept, and under which key."""

import filecmp
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

from grpo_core.common.errors import RunError
from grpo_core.common.files import cache_root
from grpo_core.config.naming import json_hash
from grpo_core.data.encoding import Tokenizer
from grpo_core.data.notes import waives_new_rules

T = TypeVar("T")

UNREADABLE = (OSError, ValueError, EOFError)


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
    folder = cache_root() / json_hash([key, code, waives_new_rules()])[:32]
    with suppress(*UNREADABLE):
        return read(folder)
    write(folder)
    return read(folder)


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
            f"The prompt cache {cache_root()} cannot be written: {error}. Set XDG_CACHE_HOME to move it."
        ) from error
    finally:
        with suppress(OSError):
            draft.unlink()
