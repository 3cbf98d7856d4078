"""What an entry of `reward_functions` points to, found without running any of it."""

import os
import traceback
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from grpo_core.common.redaction import redact


@dataclass(frozen=True)
class CodeReference:
    """`file.py`, `file.py:function`, `module:function` or `folder/module:function`."""

    target: str
    attribute: str

    @classmethod
    def parse(cls, reference: str) -> Self:
        target, _, attribute = (f"{reference}:reward" if reference.endswith(".py") else reference).rpartition(
            ":"
        )
        return cls(target, attribute)

    @property
    def is_file(self) -> bool:
        return self.target.endswith(".py")

    @property
    def place(self) -> tuple[Path, str]:
        """The local folder to import from, and the name of the file or module there."""
        path = Path(os.path.abspath(os.path.expanduser(self.target)))
        return path.parent, path.name

    @property
    def is_local(self) -> bool:
        """Whether the code is in that folder, and so neither installed nor at a URL."""
        if not self.target or "://" in self.target:
            return False
        folder, name = self.place
        stem = name.replace(".", "/")
        files = [name] if self.is_file else [f"{stem}.py", f"{stem}/__init__.py"]
        return any(os.path.isfile(folder / file) for file in files)

    @property
    def is_missing(self) -> bool:
        """Of an installed module only the top package is looked for, as going deeper would import it."""
        if not self.target or "://" in self.target or self.is_local:
            return False
        package = self.place[1].partition(".")[0]
        return self.is_file or not (package and find_spec(package))


def absolute_reference(reference: str) -> str:
    """A module stays a module, under its folder: as a file it would lose its package, and so its hash."""
    parsed = CodeReference.parse(reference)
    if not parsed.is_local:
        return reference
    return os.path.join(*parsed.place) + reference.removeprefix(parsed.target)


def describe(error: BaseException) -> str:
    """One line: the error, and the last place outside libraries that it passed through."""
    ours = str(Path(__file__).parents[1])
    libraries = (ours, "<", str(Path(traceback.__file__).parent))
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(libraries) and "site-packages" not in frame.filename
    ]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return redact(f"{type(error).__name__}: {error}{place}")
