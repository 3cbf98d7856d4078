"""The one loader of a user's own code: reward functions, tools, losses and advantages.

The driver calls `find_code`, then `load` within `loading`. The `UserCode` then holds every file it needs,
so it can be pickled and loaded on any machine.
"""

import hashlib
import inspect
import io
import operator
import os
import pickle
import re
import sys
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from grpo_core.common.errors import InputError
from grpo_core.common.redaction import redact
from grpo_core.common.source_importer import SourceImporter

PICKLE_FILE = f"{sys.implementation.cache_tag}.pickle"
"""Named for the version of Python, as another would crash on its bytecode."""
_PICKLED = "<dynamic-code>"  # cloudpickle's name for the file of a function
_PICKLE = re.compile(r".+/code/(?P<sha256>[0-9a-f]{16})/(?P<file>\w+-\d+\.pickle)")


@dataclass(frozen=True)
class CodeReference:
    """`file.py`, `file.py:function`, `module:function` or `folder/module:function`. Nothing here runs it."""

    target: str
    attribute: str

    @classmethod
    def parse(cls, reference: str, default: str = "reward") -> Self:
        """`default` is the function that a bare file stands for."""
        if reference.endswith(".py"):
            return cls(reference, default)
        target, _, attribute = reference.rpartition(":")
        return cls(target, attribute)

    @property
    def is_file(self) -> bool:
        return self.target.endswith(".py") or self.is_pickle

    @property
    def is_pickle(self) -> bool:
        """Of a function that was given from Python."""
        return bool(_PICKLE.fullmatch(self.target))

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


class UserCode(ABC):
    """A function or a class."""

    target: str
    """A file, or a module."""
    attribute: str

    @property
    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """The user's, by their path in their folder."""

    @property
    @abstractmethod
    def sha256(self) -> str:
        """Moving a file does not change it. Runs store it."""

    @abstractmethod
    def load(self) -> Any: ...

    def load_for_good(self) -> Any:
        """For a worker: the imports inside the function's body will work too."""
        return self.load()

    def with_all_sources(self) -> Self:
        """Once loaded. The hash then also covers imports inside functions, or an installed module's file."""
        return self


@dataclass(frozen=True)
class SourceCode(UserCode):
    """From a file or a module in the importer's folder, or from an installed module."""

    importer: SourceImporter
    target: str
    attribute: str
    installed_sha256: str | None = None

    @property
    def files(self) -> dict[str, bytes]:
        """Those that have been imported. An installed module has none."""
        return self.importer.files

    @property
    def sha256(self) -> str:
        contents = b"\0".join(content for _, content in sorted(self.files.items()))
        return self.installed_sha256 or hashlib.sha256(contents).hexdigest()

    def load(self) -> Any:
        module = self.importer.load(self.target)
        try:
            return operator.attrgetter(self.attribute)(module)
        except AttributeError:
            defined = inspect.getmembers(module, lambda one: inspect.isfunction(one) or inspect.isclass(one))
            own = ", ".join(name for name, one in defined if one.__module__ == module.__name__)
            raise InputError(
                f"{self.target} has no function {self.attribute!r}. It defines: {own or 'none'}"
            ) from None

    def load_for_good(self) -> Any:
        loaded = self.load()
        sys.meta_path.append(self.importer)
        return loaded

    def with_all_sources(self) -> Self:
        self.importer.read_later_imports()
        if self.files or not (file := getattr(sys.modules[self.target], "__file__", None)):
            return self
        return replace(self, installed_sha256=hashlib.sha256(Path(file).read_bytes()).hexdigest())


@dataclass(frozen=True)
class PickledCode(UserCode):
    """As `common/pickling.py` made it. Its hash is only what its folder claims, so trust goes by `files`."""

    target: str
    attribute: str
    content: bytes = field(repr=False)
    claimed_sha256: str

    @property
    def files(self) -> dict[str, bytes]:
        return {self.target: self.content}

    @property
    def sha256(self) -> str:
        return self.claimed_sha256

    def load(self) -> Any:
        if self.target != PICKLE_FILE:
            raise InputError("it was pickled by another version of Python. Give the function again")
        return _Unpickler(io.BytesIO(self.content)).load()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "__main__":  # The driver would find it, and then no worker would.
            raise InputError(
                f"it uses {name}, which cannot be sent to a worker. Make that inside the function"
            )
        return super().find_class(module, name)


def find_code(reference: CodeReference) -> UserCode:
    """Runs none of it. A file at a URL is fetched, and cannot import the files beside it."""
    if not reference.target or not all(name.isidentifier() for name in reference.attribute.split(".")):
        raise InputError("expected file.py, file.py:function or module:function")
    if "://" not in reference.target and not reference.is_pickle:
        folder, name = reference.place
        return SourceCode(SourceImporter(folder), name, reference.attribute)
    from grpo_core.common.files import open_bytes  # Reward workers import this module, and should start fast.

    with open_bytes(reference.target) as file:
        content, path = file.read(), Path(reference.target)
    if pickled := _PICKLE.fullmatch(reference.target):
        return PickledCode(pickled["file"], reference.attribute, content, pickled["sha256"])
    return SourceCode(SourceImporter(path.parent, {path.name: content}), path.name, reference.attribute)


@contextmanager
def loading(setting: str, reference: str, *own_errors: type[Exception]) -> Iterator[None]:
    """Any failure becomes an InputError that names the flag. `own_errors` have a message for the user."""
    try:
        with redirect_stdout(sys.stderr):  # What a file prints must not land in a command's output.
            yield
    except (Exception, SystemExit) as error:
        if type(error) in (InputError, *own_errors):
            raise InputError(f"--{setting} {reference}: {error}") from error
        raise InputError(f"--{setting} {reference} does not load: {describe(error)}") from error


def absolute_reference(reference: str) -> str:
    """A module stays a module, under its folder: as a file it would lose its package, and so its hash."""
    parsed = CodeReference.parse(reference)
    if not parsed.is_local:
        return reference
    return os.path.join(*parsed.place) + reference.removeprefix(parsed.target)


def _place(frame: traceback.FrameSummary) -> str:
    return f"in {frame.name}" if frame.filename == _PICKLED else Path(frame.filename).name


def describe(error: BaseException) -> str:
    """One line: the error, and the last place outside libraries that it passed through."""
    ours = str(Path(__file__).parents[1])
    libraries = (ours, "<", str(Path(traceback.__file__).parent))
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename == _PICKLED
        or not (frame.filename.startswith(libraries) or "site-packages" in frame.filename)
    ]
    place = f" ({_place(frames[-1])}, line {frames[-1].lineno})" if frames else ""
    return redact(f"{type(error).__name__}: {error}{place}")
