"""Opening a user's file at any fsspec URL, whatever its compression or Unicode encoding."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import urlsplit

import fsspec
from fsspec.utils import infer_compression

from grpo_core.common.errors import InputError

MAX_TEXT_FILE_CHARS = 2**20


@contextmanager
def open_bytes(url: str) -> Iterator[io.BufferedReader]:
    """The file's bytes, decompressed. A failure to open or read it becomes an `InputError`."""
    try:
        with _open_raw(url) as raw:
            yield io.BufferedReader(raw, buffer_size=2**16)
    except InputError:
        raise
    except FileNotFoundError as error:
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        raise InputError(f"{url}: no such file{cause}.") from error
    except UnicodeDecodeError as error:  # A guess at a legacy encoding would garble prompts silently.
        near = error.object[max(error.start - 30, 0) : error.end + 10].decode(error.encoding, "replace")
        raise InputError(
            f'{url} is not UTF-8 text, near {near!r}. Save it as UTF-8; in Excel, choose "CSV UTF-8".'
        ) from error
    # Each file system and decompressor has its own exceptions, with no base class in common.
    except Exception as error:
        raise InputError(f"{url} cannot be read: {error}") from error


def _open_raw(url: str) -> Any:
    if "://" not in url and Path(url).is_fifo():  # Such as /dev/stdin, in which fsspec would try to seek.
        return open(url, "rb", buffering=0)
    filesystem, path = fsspec.url_to_fs(url)
    if url.startswith(("http://", "https://")):
        # One plain request, as many web servers cannot serve ranges.
        return filesystem.open(path, "rb", compression=infer_compression(urlsplit(url).path), block_size=0)
    if filesystem.isdir(path):
        raise InputError(f"{url} is a folder. Name a file in it.")
    return filesystem.open(path, "rb", compression=infer_compression(path))


def as_text(stream: io.BufferedReader) -> TextIO:
    """In UTF-8, -16 or -32. Every kind of line end reads as `\\n`."""
    return io.TextIOWrapper(stream, encoding=json.detect_encoding(stream.peek(4)))


def read_text(url: str, setting: str) -> str:
    """The whole of a small file that `setting` names, such as a template."""
    try:
        with open_bytes(url) as stream:
            text = as_text(stream).read(MAX_TEXT_FILE_CHARS + 1)
    except InputError as error:
        raise InputError(f"{setting}: {error}") from error
    if len(text) > MAX_TEXT_FILE_CHARS:
        raise InputError(f"{setting}: {url} is over the limit of {MAX_TEXT_FILE_CHARS:,} characters.")
    if not text.strip():
        raise InputError(f"{setting}: {url} is empty.")
    return text
