"""Messages: dataclasses as msgpack maps, checked against their annotations on arrival. No I/O.

Unknown fields are ignored and absent ones take their defaults, so a message can grow.
"""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic, Literal, Self, TypeVar

import msgpack

from shuffled.base import errors
from shuffled.base.errors import ProtocolError, ShuffledError
from shuffled.base.units import MIB
from shuffled.protocol.frames import Buffer

MAX_REQUEST_BYTES = 2 * MIB
MAX_REPLY_BYTES = 256 * MIB


T = TypeVar("T")
Reply = TypeVar("Reply")


@typing.dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def message(kind: type[T]) -> type[T]:
    """A dataclass that compares by value, and that the type checker holds frozen.

    `dataclass(frozen=True)` compiles six methods for each class, which for all messages takes
    longer than importing NumPy. These share all but `__init__`.
    """
    for name, method in (("__eq__", _equal), ("__hash__", _hash), ("__repr__", _show)):
        setattr(kind, name, method)
    return dataclasses.dataclass(eq=False, repr=False)(kind)


def _equal(self: object, other: object) -> bool:
    return type(self) is type(other) and vars(self) == vars(other)


def _hash(self: object) -> int:
    return hash(tuple(vars(self).values()))


def _show(self: object) -> str:
    fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
    return f"{type(self).__name__}({fields})"


class Request(Generic[Reply]):
    """The base of requests. The class's name is the operation's name on the wire."""

    reply_type: ClassVar[Any]
    shows_journal: ClassVar[bool] = True  # else the registry answers without waiting for its disk

    def __init_subclass__(cls) -> None:
        for base in cls.__dict__.get("__orig_bases__", ()):
            (cls.reply_type,) = typing.get_args(base)


@message
class Call:
    number: int
    operation: str
    body: Any

    @classmethod
    def of(cls, request: Request[Any], number: int = 0) -> Self:
        return cls(number, type(request).__name__, request)

    def request(self, known: Mapping[str, type[T]]) -> T:
        if self.operation not in known:
            raise ProtocolError(f"unknown operation {self.operation[:64]!r}")
        return parse(known[self.operation], self.body)


@message
class Answer:
    number: int
    body: Any = None
    error: str | None = None  # its code; the body is then its message

    @classmethod
    def failure(cls, error: ShuffledError, number: int = 0) -> Self:
        return cls(number, str(error), errors.code_of(error))

    def result(self, reply_type: type[T]) -> T:
        if self.error is not None:
            raise errors.from_code(self.error, parse(str, self.body))
        return parse(reply_type, self.body)


def pack(value: object) -> bytes:
    packed: bytes = msgpack.packb(value, default=vars, unicode_errors="surrogatepass")
    return packed


def unpack(kind: type[T], data: Buffer) -> T:
    try:
        value = msgpack.unpackb(data, unicode_errors="surrogatepass")
    except (ValueError, msgpack.UnpackException) as error:
        raise ProtocolError(f"a message is not valid msgpack: {error!r}") from error
    return parse(kind, value)


def parse(kind: type[T], value: object) -> T:
    parsed: T = _parser(typing.cast(Any, kind))(value)
    return parsed


def _expect(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise ProtocolError(f"a message has {type(value).__name__} in place of {kinds[0].__name__}")
    return value


@functools.cache
def _parser(kind: Any) -> Callable[[Any], Any]:
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if kind in (Any, object):
        return lambda value: value
    if kind is float:
        return lambda value: float(_expect(value, float, int))
    if origin in (types.UnionType, typing.Union):  # only ever `X | None`
        present = _parser(args[0])
        return lambda value: None if value is None else present(value)
    if origin is list:
        item = _parser(args[0])
        return lambda value: [item(each) for each in _expect(value, list)]
    if origin is Literal:
        return functools.partial(_one_of, args)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        names = [field.name for field in dataclasses.fields(kind)]
        fields = [(name, hints[name], _parser(hints[name])) for name in names]
        return functools.partial(_instance, kind, fields)
    return lambda value: _expect(value, kind)


def _one_of(choices: tuple[object, ...], value: object) -> object:
    if value not in choices:
        raise ProtocolError(f"a message has something else in place of one of {choices}")
    return value


def _instance(
    kind: type, fields: list[tuple[str, Any, Callable[[Any], Any]]], value: Any
) -> object:
    _expect(value, dict)
    arguments = {}
    for name, hint, read in fields:
        if name in value:  # most are of a plain type, and are spared the call
            item = value[name]
            arguments[name] = item if type(item) is hint else read(item)
    try:
        return kind(**arguments)
    except (TypeError, ValueError) as error:
        raise ProtocolError(f"a {kind.__name__} message is not valid: {error}") from error
