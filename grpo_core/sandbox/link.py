"""Calls between two processes that do not trust each other: a test, and the program under test.

Data is copied across. Any other object stays where it is, and the other side gets a `Proxy` for it.
"""

import json
import operator
import os
from collections.abc import Callable
from typing import Any

from grpo_core.sandbox.values import Codec, as_data

_LENGTH_DIGITS = 12
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_BINARY = {name: getattr(operator, f"__{name}__") for name in (*_COMPARISONS, *_ARITHMETIC)}
_FORWARDED: dict[str, Callable] = {
    **{one.__name__: one for one in (getattr, setattr, iter, next, reversed, len, bool, str, repr, hash)},
    **{one.__name__: one for one in (int, float, abs, round, operator.neg, operator.index)},
    **{one.__name__: one for one in (operator.getitem, operator.setitem, operator.delitem)},
    "instancecheck": lambda kind, value: isinstance(value, kind),
    "enter": lambda manager: manager.__enter__(),
}
OPERATIONS: dict[str, Callable] = {
    **_BINARY,
    **_FORWARDED,
    "call": lambda function, args, kwargs: function(*args, **kwargs),
    "exit": lambda manager, kind, error: manager.__exit__(kind, error, None),
    "as_data": as_data,
}


def frame(message: Any) -> str:
    body = json.dumps(message)  # ASCII, so its length is in bytes.
    return f"{len(body):0{_LENGTH_DIGITS}}{body}"


def read_frame(descriptor: int) -> Any:
    """Reads no further than the message's end, so what follows never enters this process."""

    def read(count: int) -> bytearray:
        received = bytearray()
        while len(received) < count:
            if not (chunk := os.read(descriptor, min(count - len(received), 1 << 20))):
                raise EOFError
            received += chunk
        return received

    return json.loads(read(int(read(_LENGTH_DIGITS))))


class Link:
    """One end. `operations` are what the other end may ask of it."""

    def __init__(self, incoming: int, outgoing: int, operations: dict[str, Callable]) -> None:
        self._incoming, self._outgoing, self._operations = incoming, outgoing, operations
        self._lent: dict[int, Any] = {}
        self._borrowed: dict[int, Any] = {}
        self._handles: dict[int, int] = {}  # Of what was borrowed, by the id of its stand-in.

    def ask(self, operation: str, *args: Any) -> Any:
        codec = Codec(self._export, self._resolve)
        request = ["ask", operation, codec.encode(args)]
        sent = list(codec.containers)
        try:
            self._send(request)
            _, coded, changes = self.serve()
            failed, result = codec.decode(coded)
            for container, contents in zip(sent, changes, strict=True):
                codec.fill(container, contents)
            if failed and not isinstance(result, Exception):
                raise TypeError
        except BaseException:
            os._exit(1)  # The other end died or spoke nonsense, which no `except` in a test may forgive.
        if failed:
            raise result
        return result

    def serve(self) -> list:
        """Answers requests until a reply arrives."""
        while (message := read_frame(self._incoming))[0] == "ask":
            codec = Codec(self._export, self._resolve)
            args = codec.decode(message[2])
            received = list(codec.containers)
            try:
                outcome = False, self._operations[message[1]](*args)
            except Exception as error:
                outcome = True, error
            self._send(["reply", codec.encode(outcome), [*map(codec.contents, received)]])
        return message

    def _send(self, message: list) -> None:
        with open(self._outgoing, "wb", closefd=False) as pipe:
            pipe.write(frame(message).encode())

    def _export(self, value: Any) -> list:
        if id(value) in self._handles:
            return ["yours", self._handles[id(value)]]
        encode = Codec(self._export, self._resolve).encode
        if issubclass(type(value), Exception):
            args = [arg if type(arg) in (int, float, str) else repr(arg) for arg in value.args]
            return ["error", encode(type(value)), args if isinstance(value, KeyError) else [str(value)]]
        self._lent[id(value)] = value
        if issubclass(type(value), type) and issubclass(value, Exception):
            base = next(base for base in value.__bases__ if issubclass(base, Exception))
            return ["error class", id(value), value.__name__, encode(base)]
        return ["mine", id(value)]

    def _resolve(self, tag: str, *parts: Any) -> Any:
        if tag == "yours":
            return self._lent[parts[0]]
        if tag == "error":
            kind = self._error_class(parts[0])
            error = kind.__new__(kind)  # Constructors differ, as do those of a test's own errors.
            error.args = tuple(parts[1])
            return error
        if (handle := parts[0]) not in self._borrowed:
            # An `except` clause needs a real class.
            stand_in = Proxy(self) if tag == "mine" else type(parts[1], (self._error_class(parts[2]),), {})
            self._borrowed[handle], self._handles[id(stand_in)] = stand_in, handle
        return self._borrowed[handle]

    def _error_class(self, coded: Any) -> type[Exception]:
        kind = Codec(self._export, self._resolve).decode(coded)
        if not issubclass(kind, Exception):
            raise TypeError
        return kind


class Proxy:
    """Stands for an object of the other side, which is never shown the data that it is compared with."""

    __slots__ = ("_link",)
    _link: Link

    def __init__(self, link: Link) -> None:
        object.__setattr__(self, "_link", link)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._link.ask("call", self, args, kwargs)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
        # Were the answer heeded for a failed assertion, the program could swallow it.
        swallowed = self._link.ask("exit", self, kind, None if kind is AssertionError else error)
        return swallowed and kind is not AssertionError

    def __contains__(self, item: Any) -> bool:
        data = self._link.ask("as_data", self)
        return item in (data if _is_data(data) else list(self))  # type: ignore[call-overload]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        data = self._link.ask("as_data", self)
        return type(data) if _is_data(data) else Proxy


def _is_data(value: Any) -> bool:
    return value is not None and type(value) is not Proxy


def _forwarded(name: str) -> Callable:
    def method(self: Proxy, *args: Any) -> Any:
        if name == "getattr" and args[0].startswith("__array"):  # NumPy would hand over both operands.
            raise AttributeError(args[0])
        return self._link.ask(name, self, *args)

    return method


def _binary(name: str, reflected: bool) -> Callable:
    def method(self: Proxy, other: Any) -> Any:
        if type(other) is Proxy:
            return self._link.ask(name, self, other)
        if not _is_data(data := self._link.ask("as_data", self)):
            return NotImplemented
        return _BINARY[name](other, data) if reflected else _BINARY[name](data, other)

    return method


for _name in _FORWARDED:
    setattr(Proxy, f"__{_name}__", _forwarded(_name))
for _name in _BINARY:
    setattr(Proxy, f"__{_name}__", _binary(_name, reflected=False))
for _name in _ARITHMETIC:
    setattr(Proxy, f"__r{_name}__", _binary(_name, reflected=True))
