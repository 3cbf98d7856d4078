"""Finding a user's own loss or advantage, and the copy of its code that the run keeps.

The copy lies in `code/<hash>/` of the run folder, and the stored settings point to it. So every node can
read it, and a stored step is always trained with the code that was in force when it was stored.
"""

import hashlib
import operator
import re
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import fsspec

from grpo_core.common.errors import InputError
from grpo_core.common.source_importer import SourceImporter
from grpo_core.common.user_code import CodeReference, describe
from grpo_core.store.storage import Storage

_COPY = re.compile(r"(?P<run>.+)/(?P<folder>code/[0-9a-f]{16})/(?P<target>[^/]+)")


@dataclass(frozen=True)
class CustomCode:
    """A function, and the files of the user's own that it was imported from."""

    target: str
    attribute: str
    sources: SourceImporter

    @property
    def files(self) -> dict[str, bytes]:
        """By name in the run folder. An installed module has none."""
        return {f"{self._folder}/{name}": content for name, content in self.sources.files.items()}

    def reference_in(self, run_url: str) -> str:
        place = f"{run_url}/{self._folder}/" if self.sources.files else ""
        return f"{place}{self.target}:{self.attribute}"

    @property
    def _folder(self) -> str:
        return f"code/{hashlib.sha256(repr(sorted(self.sources.files.items())).encode()).hexdigest()[:16]}"


def find_code(setting: str, reference: str, run_url: str | None = None) -> tuple[Callable, CustomCode]:
    """A bare file's function is `loss` for `custom_loss`, and `advantage` for `custom_advantage`."""
    where = f"--{setting} {reference}"
    default = f":{setting.removeprefix('custom_')}" if reference.endswith(".py") else ""
    parsed = CodeReference.parse(reference + default)
    if not parsed.target or not all(name.isidentifier() for name in parsed.attribute.split(".")):
        raise InputError(f"{where}: expected file.py, file.py:function or module:function")
    try:
        sources, target = _sources(parsed, run_url)
        with redirect_stdout(sys.stderr):
            function = operator.attrgetter(parsed.attribute)(sources.load(target))
    except (Exception, SystemExit) as error:
        raise InputError(f"{where} does not load: {describe(error)}") from error
    return function, CustomCode(target, parsed.attribute, sources)


@cache
def custom_function(setting: str, reference: str, run_url: str | None = None) -> Callable:
    """Imported once in a process."""
    return find_code(setting, reference, run_url)[0]


def stored_files(reference: str, run_url: str) -> dict[str, bytes] | None:
    """What a reference to a run's copy would import, without running it. None for another reference."""
    parsed = CodeReference.parse(reference)
    return dict(_sources(parsed, run_url)[0].files) if _COPY.fullmatch(parsed.target) else None


def _sources(reference: CodeReference, run_url: str | None) -> tuple[SourceImporter, str]:
    if copy := _COPY.fullmatch(reference.target):
        # A run that was moved has its copy with it.
        moved = run_url and Storage(run_url).exists(copy["folder"])
        fs, root = fsspec.url_to_fs(f"{run_url if moved else copy['run']}/{copy['folder']}")
        paths = [path for path in fs.find(root) if path.endswith(".py")]
        files = {path.removeprefix(f"{root}/"): fs.cat_file(path) for path in paths}
        return SourceImporter(Path(root), files), copy["target"]
    if "://" in reference.target:
        url, _, name = reference.target.rpartition("/")
        return SourceImporter(Path(url), {name: Storage(url).read(name)}), name
    folder, name = reference.place
    return SourceImporter(folder), name
