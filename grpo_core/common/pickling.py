"""A function that exists only in this process, such as a notebook's: its pickle, and a hash of its meaning.

The bytes of a pickle hold line numbers, file names and the accidents of memory, so they differ from one
kernel to the next. The hash is taken of the same parts, less those. All that we assume of the form of
cloudpickle's reductions is in this module.
"""

import functools
import hashlib
import inspect
import io
import json
import os
import random
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
from pydantic import TypeAdapter

_PROTOCOL = 4  # under 5, an array would be reduced to a buffer, and not to its bytes
_CACHED = type(functools.cache(int))
_OUR_PACKAGES = ("grpo_core", "grpo_flows", "grpo_tasks")
_INSTALLED = ("/site-packages/", "/dist-packages/", sysconfig.get_path("stdlib") + "/")
_ATOMS = (type(None), bool, int, float, complex, str)
_OF_CODE = (
    *("co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_cellvars", "co_exceptiontable"),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_flags"),
)
_DERIVED = ("core_schema", "validator", "serializer")
# These say where code was written or what has been done with it since, or are derived and hold addresses.
_INCIDENTAL = frozenset(
    {"__file__", "__package__", "__path__", "__cached__", "__spec__", "__loader__", "__firstlineno__"}
    | {"__slotnames__", "__warningregistry__", "_cloudpickle_submodules", "__signature__"}
    | {f"__pydantic_{name}__" for name in (*_DERIVED, "parent_namespace")}
    | {"cls_ref"}  # of a pydantic validator, as the Agents SDK makes for each tool
)


@dataclass(frozen=True)
class Pickled:
    content: bytes
    sha256: str
    """The same in any process of this Python's version, until the code or a value that it uses is changed."""
    source: str
    """Of the functions in it, as far as Python knows it. It is only for people to read."""


def pickled(target: object) -> Pickled:
    """With every global and closed-over value that it uses. Only installed packages are left out."""
    with _own_modules_by_value():
        pickler = _Pickler(file := io.BytesIO())
        pickler.dump(target)
        digest = _Hasher().digest(target)
    return Pickled(file.getvalue(), digest.hex(), "\n".join(pickler.sources))


@contextmanager
def _own_modules_by_value() -> Iterator[None]:
    """A user's `helpers.py` may be edited or deleted, and other machines lack it."""
    registered = cloudpickle.list_registry_pickle_by_value()
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if _is_own(name, module) and name not in registered:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _is_own(name: str, module: object) -> bool:
    if type(module) is not ModuleType or module.__name__ != name or name.partition(".")[0] in _OUR_PACKAGES:
        return False
    file = vars(module).get("__file__") or ""
    return file.startswith("/") and file.endswith(".py") and not any(part in file for part in _INSTALLED)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, _PROTOCOL)
        self.sources: dict[str, None] = {}

    def reducer_override(self, value: Any) -> Any:
        if value is os.environ:  # After `from os import environ`, every variable would be stored.
            return getattr, (os, "environ")
        # By itself, a function under `functools.cache` would be pickled as a name that no worker has.
        if isinstance(value, _CACHED) and _is_by_value(value.__module__):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if (reduction := super().reducer_override(value)) is NotImplemented:
            return reduction
        if isinstance(value, FunctionType):
            with suppress(OSError):
                self.sources[inspect.getsource(value)] = None
            # A tool's schema is made from these, and the names in them would not be among its globals.
            with suppress(Exception):
                reduction[2][1]["__annotations__"] = inspect.get_annotations(value, eval_str=True)
        elif isinstance(value, type) and len(reduction) > 2:
            # Given its tracking id, loading it here would replace the methods of the user's live class.
            make, (*arguments, _, extra), *rest = reduction
            return make, (*arguments, None, extra), *rest
        return reduction


def _is_by_value(module: str) -> bool:
    return module == "__main__" or _is_own(module, sys.modules.get(module))


def _cached(function: Callable, options: dict[str, Any]) -> Callable:
    return functools.lru_cache(**options)(function)


class _Hasher:
    """Takes objects apart as the pickler does."""

    def __init__(self) -> None:
        self._pickler = _Pickler(io.BytesIO())
        self._seen: dict[int, tuple[object, bytes]] = {}
        """By id. It holds each object, or the id of one that was freed could come up again."""

    def digest(self, value: Any) -> bytes:
        if type(value) in _ATOMS:
            return hashlib.sha256(ascii(value).encode()).digest()
        if type(value) in (bytes, bytearray):
            return hashlib.sha256(b"bytes " + value).digest()
        if id(value) not in self._seen:
            name = getattr(value, "__qualname__", "") if isinstance(value, type | FunctionType) else ""
            self._seen[id(value)] = value, self.digest(f"cycle {name}")
            digest = hashlib.sha256(type(value).__qualname__.encode())
            for part in self._parts(value):
                digest.update(self.digest(part))
            self._seen[id(value)] = value, digest.digest()
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> list[Any]:
        if type(value) in (list, tuple):
            return list(value)
        if isinstance(value, set | frozenset):  # their order follows the hashes of strings, or addresses
            return sorted(map(self.digest, value))
        if type(value) is dict:
            return [item for item in value.items() if not _is_incidental(*item)]
        if isinstance(value, CodeType):
            return [getattr(value, name) for name in _OF_CODE]
        if value is random.random.__self__:  # type: ignore[attr-defined]  # as in `from random import choice`
            return []
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):  # it pickles its address
            flat = value.detach().cpu().contiguous().flatten()
            return [str(value.dtype), *value.shape, flat.view(torch.uint8).numpy().tobytes()]
        if (tokenizers := sys.modules.get("tokenizers")) and isinstance(value, tokenizers.Tokenizer):
            # transformers sets these two anew at every call.
            return [json.dumps(json.loads(value.to_str()) | {"padding": None, "truncation": None})]
        if isinstance(value, TypeAdapter):  # what it has derived from its type holds addresses
            return [item for item in vars(value).items() if item[0] not in _DERIVED]
        return self._reduced(value)

    def _reduced(self, value: Any) -> list[Any]:
        reduction = self._pickler.reducer_override(value)
        if reduction is NotImplemented:
            if isinstance(value, type | FunctionType):
                return [value.__module__, value.__qualname__]
            reduce = self._pickler.dispatch_table.get(type(value))
            reduction = reduce(value) if reduce else value.__reduce_ex__(_PROTOCOL)
        if isinstance(reduction, str):  # the name under which it is imported
            return [getattr(value, "__module__", None), reduction]
        return [list(part) if isinstance(part, Iterator) else part for part in reduction]


def _is_incidental(key: object, value: object) -> bool:
    # Merely asking a class for its annotations gives it an empty dict of them.
    return isinstance(key, str) and (key in _INCIDENTAL or (key == "__annotations__" and not value))
