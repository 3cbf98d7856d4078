"""Finds the user's reward functions, on the driver."""

import hashlib
import inspect
import operator
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from grpo_core.common.errors import InputError
from grpo_core.common.source_importer import SourceImporter
from grpo_core.common.user_code import CodeReference, describe


@dataclass(frozen=True)
class RewardFunction:
    """A user's function, in a form that can be sent to another machine."""

    reference: str
    """As the user wrote it."""
    name: str
    """Its name in parts and metrics."""
    weight: float
    sources: SourceImporter
    target: str
    attribute: str
    sha256: str
    per_group: bool
    is_async: bool

    def load(self) -> Callable:
        return operator.attrgetter(self.attribute)(self.sources.load(self.target))


def find_function(reference: str, weight: float) -> RewardFunction:
    """Loads `file.py`, `file.py:function` or `module:function` once, to see that it will work."""
    where = f"reward_functions {reference}"
    parsed = CodeReference.parse(reference)
    target, attribute = parsed.target, parsed.attribute
    if not target or not all(name.isidentifier() for name in attribute.split(".")):
        raise InputError(f"{where}: expected file.py, file.py:function or module:function")
    try:
        sources, target = _locate(parsed)
        with redirect_stdout(sys.stderr):  # What the file prints must not land in a command's output.
            module = sources.load(target)
    except (Exception, SystemExit) as error:
        raise InputError(f"{where} does not load: {describe(error)}") from error

    try:
        function = operator.attrgetter(attribute)(module)
    except AttributeError:
        own = [
            k for k, v in vars(module).items() if inspect.isfunction(v) and v.__module__ == module.__name__
        ]
        raise InputError(
            f"{where}: {target} has no function {attribute!r}. It defines: {', '.join(own) or 'none'}"
        ) from None
    parameter = _only_argument(function, f"{where}: {attribute}")

    sources.read_later_imports()
    contents = [content for _, content in sorted(sources.files.items())]
    if not contents and module.__file__:  # An installed module, which every machine must have.
        contents = [Path(module.__file__).read_bytes()]
    return RewardFunction(
        reference=reference,
        name=(Path(target).stem if reference.endswith(".py") else attribute).lower(),
        weight=weight,
        sources=sources,
        target=target,
        attribute=attribute,
        sha256=hashlib.sha256(b"\0".join(contents)).hexdigest(),
        per_group=parameter == "samples",
        is_async=any(map(inspect.iscoroutinefunction, (function, type(function).__call__))),
    )


def _locate(reference: CodeReference) -> tuple[SourceImporter, str]:
    """Where a module or file is imported from, and its name there."""
    target = reference.target
    if "://" not in target:
        folder, name = reference.place
        return SourceImporter(folder), name
    import fsspec  # Workers import this module too, and should start quickly.

    with fsspec.open(target, "rb") as file:
        return SourceImporter(Path(target).parent, {Path(target).name: file.read()}), Path(target).name


def _only_argument(function: Callable, what: str) -> str:
    try:
        signature = inspect.signature(function)
        if "completions" not in signature.parameters:
            (parameter,) = signature.bind(None).arguments
            return parameter
    except (TypeError, ValueError):
        raise InputError(f"{what} must take one argument: `sample`, or `samples` for a whole group") from None
    raise InputError(
        f"{what} takes `completions`, as in TRL. Here, take `samples`, and read each one's "
        "`response` and `row`"
    )
