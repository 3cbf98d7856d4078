"""Imports a user's code from text held in memory, so that it runs on machines that lack the files."""

import ast
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType


@dataclass(frozen=True)
class SourceImporter:
    """An import finder for the Python files in `folder`. It keeps each file that it reads.

    The driver's import fills `files`. Workers get that copy, so a later edit does not reach a running job.
    """

    folder: Path
    files: dict[str, bytes] = field(default_factory=dict)
    """Content by path within `folder`."""

    def load(self, target: str) -> ModuleType:
        """`target` is a file in the folder or the name of a module, which may also be an installed one."""
        with self._importable():
            if not target.endswith(".py"):
                return importlib.import_module(target)
            # Under its own name, a file such as math.py would replace the module of that name.
            spec = self._spec(f"reward_file_{Path(target).stem}", target)
            if spec is None or spec.loader is None:
                raise FileNotFoundError(f"there is no file {self.folder / target}")
            module = sys.modules[spec.name] = module_from_spec(spec)
            spec.loader.exec_module(module)
            return module

    def read_later_imports(self) -> None:
        """Keeps the files that are imported only inside functions too, without running them."""
        seen: set[str] = set()
        while unseen := self.files.keys() - seen:
            seen.add(file := unseen.pop())
            for parts in _imports(self.files[file], package=file.split("/")[:-1]):
                for depth in range(1, len(parts) + 1):
                    stem = "/".join(parts[:depth])
                    self._spec(stem, f"{stem}/__init__.py") or self._spec(stem, f"{stem}.py")

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        stem = name.replace(".", "/")
        if spec := self._spec(name, f"{stem}/__init__.py") or self._spec(name, f"{stem}.py"):
            return spec
        # A folder with no __init__.py is a package too, unless an installed one has its name.
        is_folder = (self.folder / stem).is_dir() or any(file.startswith(f"{stem}/") for file in self.files)
        others = [finder for finder in sys.meta_path if not isinstance(finder, SourceImporter)]
        if is_folder and not any(finder.find_spec(name.partition(".")[0], None) for finder in others):
            return ModuleSpec(name, None, loader_state=self, is_package=True)
        return None

    def _spec(self, name: str, file: str) -> ModuleSpec | None:
        path = self.folder / file
        if file not in self.files:
            if not path.is_file():
                return None
            self.files[file] = path.read_bytes()
        return spec_from_file_location(name, path, loader=_Loader(name, str(path), self.files[file]))

    @contextmanager
    def _importable(self) -> Iterator[None]:
        """Forgets the modules afterwards: other code of the user's may have a file of the same name."""
        before = set(sys.modules)
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            for name in set(sys.modules) - before:
                spec = getattr(sys.modules[name], "__spec__", None)
                if spec and (isinstance(spec.loader, _Loader) or spec.loader_state is self):
                    del sys.modules[name]


def _imports(source: bytes, package: list[str]) -> Iterator[list[str]]:
    """Each dotted name that an import may mean, as its parts."""
    with suppress(SyntaxError, ValueError):  # The import itself will report it.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                parent = package[: len(package) - node.level + 1] if node.level else []
                module = node.module.split(".") if node.module else []
                yield from ([*parent, *module, alias.name] for alias in node.names)


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self.source = source

    def get_code(self, fullname: str | None) -> CodeType:
        return compile(self.source, self.path, "exec", dont_inherit=True)
