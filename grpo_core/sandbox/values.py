"""Python data as JSON, for calls between a test and the program under test.

Unlike pickle, decoding can build only the types listed here, none of which runs code of the sender's.
"""

import builtins
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from operator import attrgetter
from typing import Any

_SCALARS = {type(None), bool, int, float, str}
_MUTABLE = (list, set, bytearray, deque, Counter, OrderedDict, defaultdict, dict)
_DAY, _CLOCK = ("year", "month", "day"), ("hour", "minute", "second", "microsecond", "tzinfo")
_ARGUMENTS: dict[type, Callable[[Any], Iterable]] = {
    **dict.fromkeys((frozenset, bytes), lambda value: [tuple(value)]),
    **dict.fromkeys((range, slice), attrgetter("start", "stop", "step")),
    complex: attrgetter("real", "imag"),
    Decimal: lambda value: [str(value)],
    Fraction: attrgetter("numerator", "denominator"),
    datetime: attrgetter(*_DAY, *_CLOCK),
    date: attrgetter(*_DAY),
    time: attrgetter(*_CLOCK),
    timedelta: attrgetter("days", "seconds", "microseconds"),
    timezone: lambda value: [value.utcoffset(None)],
}
"""For each immutable type, the arguments that build a value again."""
_BUILT = {kind.__name__: kind for kind in (*_MUTABLE, *_ARGUMENTS)}
_ERRORS = [kind for kind in vars(builtins).values() if isinstance(kind, type) and issubclass(kind, Exception)]
_TYPES = {**_BUILT, **{kind.__name__: kind for kind in (*_SCALARS, *_ERRORS, tuple, object)}}


class Codec:
    """Serves one call and its reply. Both ends number its containers alike, which keeps their identity.

    `export` encodes whatever is not data, and `resolve` decodes that.
    """

    def __init__(self, export: Callable[[Any], list], resolve: Callable[..., Any]) -> None:
        self._export, self._resolve = export, resolve
        self.containers: list[Any] = []
        self._numbers: dict[int, int] = {}

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            return value
        if id(value) in self._numbers:
            return ["seen", self._numbers[id(value)]]
        if kind in _MUTABLE:
            self._number(value)
            return ["container", kind.__name__, self.contents(value)]
        if kind is tuple:
            return ["tuple", [*map(self.encode, value)]]
        if kind in _ARGUMENTS:
            return ["value", kind.__name__, [*map(self.encode, _ARGUMENTS[kind](value))]]
        if kind is type and value in _TYPES.values():
            return ["type", value.__name__]
        if (numpy := sys.modules.get("numpy")) and (kind is numpy.ndarray or issubclass(kind, numpy.generic)):
            return ["array", self.encode(value.tolist()), value.dtype.str, list(value.shape)]
        return self._export(value)

    def decode(self, coded: Any) -> Any:
        if type(coded) in _SCALARS:
            return coded
        match coded:
            case ["seen", number]:
                return self.containers[number]
            case ["container", name, contents] if _BUILT[name] in _MUTABLE:
                self._number(container := _BUILT[name]())
                self.fill(container, contents)
                return container
            case ["tuple", items]:
                return tuple(map(self.decode, items))
            case ["value", name, arguments]:
                return _BUILT[name](*map(self.decode, arguments))
            case ["type", name]:
                return _TYPES[name]
            case ["array", items, dtype, shape]:
                import numpy

                array = numpy.array(self.decode(items), dtype).reshape(shape)
                return array if shape else array[()]
        return self._resolve(*coded)

    def contents(self, container: Any) -> list:
        """A dict's keys and values alternate."""
        items = [*container]
        if isinstance(container, dict):
            items = [part for pair in container.items() for part in pair]
        if isinstance(container, defaultdict):
            items.append(container.default_factory)
        return items if _SCALARS.issuperset(map(type, items)) else [*map(self.encode, items)]

    def fill(self, container: Any, contents: list) -> None:
        items = contents if _SCALARS.issuperset(map(type, contents)) else [*map(self.decode, contents)]
        container.clear()
        if isinstance(container, defaultdict):
            container.default_factory = items.pop()
        if isinstance(container, dict):
            container.update(dict(zip(items[::2], items[1::2], strict=True)))
        elif isinstance(container, set):
            container.update(items)
        else:
            container.extend(items)

    def _number(self, container: Any) -> None:
        self._numbers[id(container)] = len(self.containers)
        self.containers.append(container)


def as_data(value: Any) -> Any:
    """The data in a named tuple, an IntEnum or the like. None for an object that is not a kind of data."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, type({}.keys()) | type({}.items())):
        return set(value)
    kinds: tuple[Any, ...] = (int, float, bytes, tuple, frozenset, list, set, deque, dict)
    return next((kind(value) for kind in kinds if isinstance(value, kind)), None)
