"""The copy of a user's code that a run keeps, in `code/<hash>/` of its folder.

The stored settings point to the copy. So every node can read it, and a stored step is always trained with the
code that was in force when it was stored.
"""

import hashlib
import re
from dataclasses import replace
from pathlib import Path

import fsspec

from grpo_core.common.source_importer import SourceImporter
from grpo_core.common.user_code import CodeReference, PickledCode, SourceCode, UserCode, find_code
from grpo_core.store.storage import Storage

_COPY = re.compile(r"(?P<run>.+)/(?P<folder>code/[0-9a-f]{16})/(?P<target>[^/]+)")


def write_copy(code: UserCode, storage: Storage) -> None:
    for name, content in code.files.items():
        storage.write(f"{_folder(code)}/{name}", content)


def reference_to_copy(code: UserCode, run_url: str) -> str:
    place = f"{run_url}/{_folder(code)}/" if code.files else ""
    return f"{place}{code.target}:{code.attribute}"


def read_copy(reference: CodeReference, run_url: str | None) -> UserCode | None:
    """Runs none of it. None if the reference is not to a copy."""
    if not (copy := _COPY.fullmatch(reference.target)):
        return None
    moved = run_url and Storage(run_url).exists(copy["folder"])  # A run that was moved has its copy with it.
    place = f"{run_url if moved else copy['run']}/{copy['folder']}"
    if reference.is_pickle:
        return find_code(replace(reference, target=f"{place}/{copy['target']}"))
    fs, root = fsspec.url_to_fs(place)
    paths = [path for path in fs.find(root) if path.endswith(".py")]
    files = {path.removeprefix(f"{root}/"): fs.cat_file(path) for path in paths}
    return SourceCode(SourceImporter(Path(root), files), copy["target"], reference.attribute)


def _folder(code: UserCode) -> str:
    """Unlike `code.sha256` it covers the files' names, so that one folder never holds two sets of files."""
    if isinstance(code, PickledCode):
        return f"code/{code.sha256}"
    return f"code/{hashlib.sha256(repr(sorted(code.files.items())).encode()).hexdigest()[:16]}"
