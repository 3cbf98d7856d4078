"""The two processes of one assertion test. Only the first has the test's text and its expected values."""

import ast
import builtins
import collections
import datetime
import importlib
import io
import math
import os
import re
import symtable
import sys
import textwrap
from decimal import Decimal
from fractions import Fraction
from types import ModuleType, SimpleNamespace
from typing import Any

from grpo_core.sandbox.link import OPERATIONS, Link

# What tests check with, often relying on the program to have imported it. A program could define its own.
_TRUSTED = {
    **vars(builtins),
    **{name: getattr(math, name) for name in ("isclose", "isnan", "isinf", "fabs", "sqrt", "inf", "pi")},
    **{name: getattr(collections, name) for name in ("Counter", "OrderedDict", "defaultdict", "deque")},
    **{name: getattr(datetime, name) for name in ("date", "datetime", "timedelta")},
    "Decimal": Decimal,
    "Fraction": Fraction,
}
_LIBRARIES = {**{name: name for name in sys.stdlib_module_names}, "np": "numpy", "numpy": "numpy"}
_OPEN_TYPES = (io.StringIO, io.BytesIO, re.Pattern, SimpleNamespace)


def run_test(test: str, incoming: int, outgoing: int) -> None:
    """Returns only if the test ran to its end."""
    test = textwrap.dedent(test) if test.lstrip("\r\n")[:1].isspace() else test
    tree, unbound = _checking(ast.parse(test)), _unbound_names(test)
    libraries = _libraries(tree, unbound)
    link = Link(incoming, outgoing, {**OPERATIONS, "getattr": _get_public, "setattr": _set_public})
    defined = link.ask("load")
    # A test such as `assert sum(2, 3) == 5` names nothing else, so it is about the program's own `sum`.
    unbound -= libraries.keys()
    names_no_other = unbound <= _TRUSTED.keys() - {"eval", "exec", "globals", "locals", "vars"}
    replaced = {name: link.ask("lookup", name) for name in unbound if names_no_other and name in defined}

    class Names(dict):
        def __missing__(self, name: str) -> Any:
            if replaced:  # It names something else after all, so it would check with the program's helpers.
                os._exit(1)
            return lookup(name)

    used = set(replaced)

    def lookup(name: str) -> Any:
        used.add(name)
        return link.ask("lookup", name)

    def export(name: str) -> Any:
        """For `from solution import f`."""
        if name.startswith("__"):
            raise AttributeError(name)
        return lookup(name)

    sys.modules["solution"] = ModuleType("solution")
    vars(sys.modules["solution"])["__getattr__"] = export
    names = Names(_TRUSTED | libraries | replaced)
    exec(compile(tree, "test.py", "exec"), {"__name__": "__main__", "__builtins__": names})
    if not used:  # Any program would pass, as an empty one would `assert sqrt(4) == 2`.
        os._exit(1)


def serve_program(program: str, incoming: int, outgoing: int) -> None:
    """Loads the program as a module, so its `if __name__ == "__main__"` block does not run."""
    module = sys.modules["solution"] = ModuleType("solution")

    def load() -> list[str]:
        exec(compile(program, "solution.py", "exec"), vars(module))
        return list(vars(module))

    def lookup(name: str) -> Any:
        if name not in vars(module):
            raise NameError(name)
        return vars(module)[name]

    Link(incoming, outgoing, {**OPERATIONS, "load": load, "lookup": lookup}).serve()


def _checking(tree: ast.Module) -> ast.Module:
    """A bare comparison is asserted, and a `test_` function that nothing calls is called, as pytest would."""
    named = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    for index, line in enumerate([*tree.body]):
        if isinstance(line, ast.Expr) and isinstance(line.value, ast.Compare):
            tree.body[index] = ast.Assert(line.value)
        elif isinstance(line, ast.FunctionDef) and line.name.startswith("test") and line.name not in named:
            tree.body += [] if line.args.args else ast.parse(f"{line.name}()").body
    return ast.fix_missing_locations(tree)


def _unbound_names(test: str) -> set[str]:
    """The globals that a test reads and does not define."""
    scopes = [symtable.symtable(test, "test.py", "exec")]
    for scope in scopes:
        scopes += scope.get_children()
    symbols = [symbol for scope in scopes for symbol in scope.get_symbols() if symbol.is_global()]
    bound = {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    return {symbol.get_name() for symbol in symbols} - bound


def _libraries(tree: ast.AST, unbound: set[str]) -> dict[str, ModuleType]:
    """The modules that a test uses without importing them, as in `math.isclose(...)`."""
    attributes = collections.defaultdict(set)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            attributes[node.value.id].add(node.attr)
    names = unbound & attributes.keys() & _LIBRARIES.keys()
    modules = {name: importlib.import_module(_LIBRARIES[name]) for name in names}
    return {name: one for name, one in modules.items() if all(hasattr(one, a) for a in attributes[name])}


def _check_public(value: Any, name: str) -> None:
    """A test may pass its own objects and functions. Their globals and frames lead to its expected values."""
    is_open = type(value).__module__ == "__main__" or type(value) in _OPEN_TYPES
    if type(name) is not str or name.startswith("_") or not is_open:
        raise AttributeError(name)


def _get_public(value: Any, name: str) -> Any:
    if type(name) is not str or name != "__name__":
        _check_public(value, name)
    return getattr(value, name)


def _set_public(value: Any, name: str, new: Any) -> None:
    _check_public(value, name)
    setattr(value, name, new)
