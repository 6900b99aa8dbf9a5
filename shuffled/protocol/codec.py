"""Messages as msgpack maps, which are checked against their annotations on arrival. No I/O.

Unknown fields are ignored, and absent ones take their defaults. msgspec does the work. A name may
hold surrogates, which it refuses, so msgpack makes and reads the bytes of such a message.
"""

import functools
import typing
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic, Self, TypeVar, cast

import msgpack
import msgspec
from msgspec.structs import asdict as asdict
from msgspec.structs import astuple as astuple
from msgspec.structs import replace as replace

from shuffled.base import errors
from shuffled.base.errors import ProtocolError, ShuffledError
from shuffled.base.units import MIB
from shuffled.protocol.frames import Buffer

MAX_REQUEST_BYTES = 2 * MIB
MAX_REPLY_BYTES = 256 * MIB

T = TypeVar("T")
Reply = TypeVar("Reply")


@typing.dataclass_transform(frozen_default=True)
class Struct(msgspec.Struct, frozen=True):
    """This is the base of all that `pack` takes.

    It is immutable, and compares by type and value.
    """


class Row(Struct, array_like=True, gc=False):
    """This struct comes by the thousand, and is packed as a list. It may hold only scalars."""


class Tagged(Struct, tag=True):
    """This struct is packed with the name of its type, so that it can stand in a union."""


class Request(Struct, Generic[Reply]):
    """This is the base of requests. The class's name is the operation's name on the wire."""

    reply_type: ClassVar[Any]
    shows_journal: ClassVar[bool] = True  # else the registry answers without waiting for its disk
    frees_copies: ClassVar[bool] = (
        False  # if so, the answer waits until the nodes have dropped them
    )

    def __init_subclass__(cls) -> None:
        for base in cls.__dict__.get("__orig_bases__", ()):
            (cls.reply_type,) = typing.get_args(base)


class Call(Struct):
    """This is the envelope of a request, with a number that its answer repeats."""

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


class Failure(Struct):
    """This message passes an error on to other processes, which raise it with its own type."""

    code: str | None  # None for a `ValueError`
    message: str

    @classmethod
    def of(cls, error: ShuffledError | ValueError, most_chars: int | None = None) -> Self:
        code = errors.code_of(error) if isinstance(error, ShuffledError) else None
        return cls(code, str(error)[:most_chars])

    def error(self) -> ShuffledError | ValueError:
        if self.code is None:
            return ValueError(self.message)
        return errors.from_code(self.code, self.message)


class Answer(Struct):
    """This is the envelope of a reply, or of an error in its place."""

    number: int
    body: Any = None
    error: str | None = None  # its code; the body is then its message
    cause: Failure | None = None  # of an abort that has led to the error

    @classmethod
    def failure(cls, error: ShuffledError, number: int = 0) -> Self:
        cause = Failure.of(error.cause) if error.cause else None
        return cls(number, str(error), errors.code_of(error), cause)

    def result(self, reply_type: type[T]) -> T:
        if self.error is not None:
            error = errors.from_code(self.error, parse(str, self.body))
            error.cause = self.cause.error() if self.cause else None
            raise error
        return parse(reply_type, self.body)


class _ReceivedCall(Call):
    """The body of this call stays packed until its type is known."""

    body: msgspec.Raw


class _ReceivedAnswer(Answer):
    """The body of this answer stays packed until its type is known."""

    body: msgspec.Raw = msgspec.Raw(b"\xc0")


_encode = msgspec.msgpack.Encoder().encode


def pack(value: object) -> bytes:
    try:
        return _encode(value)
    except (UnicodeError, TypeError):  # It also refuses subclasses, such as NumPy's text.
        packed: bytes = msgpack.packb(value, default=_as_plain, unicode_errors="surrogatepass")
        return packed


def _as_plain(struct: Struct) -> object:
    if isinstance(struct, Row):
        return astuple(struct)
    fields = asdict(struct)
    if isinstance(struct, Tagged):
        fields["type"] = struct.__struct_config__.tag
    return fields


@functools.cache
def _decoder(kind: Any) -> Callable[[Buffer | msgspec.Raw], Any]:
    return msgspec.msgpack.Decoder(
        {Call: _ReceivedCall, Answer: _ReceivedAnswer}.get(kind, kind)
    ).decode


def unpack(kind: type[T], data: Buffer | msgspec.Raw) -> T:
    """The body of a `Call` or an `Answer` refers to `data`, which must not change afterwards."""
    try:
        found: T = _decoder(cast(Any, kind))(data)
    except (msgspec.DecodeError, UnicodeError, TypeError, RecursionError):
        return _unpack_any_text(kind, data)
    return found


def _unpack_any_text(kind: type[T], data: Buffer | msgspec.Raw) -> T:
    try:
        value = msgpack.unpackb(data, unicode_errors="surrogatepass")
    except (ValueError, msgpack.UnpackException) as error:
        raise ProtocolError(f"a message is not valid msgpack: {error!r}") from error
    return parse(kind, value)


def recast(kind: type[T], source: object) -> T:
    """Make a struct from the fields of the same names in another struct, or in a dict."""
    return msgspec.convert(source, kind, from_attributes=True)


def parse(kind: type[T], value: object) -> T:
    if type(value) is msgspec.Raw:
        return unpack(kind, value)
    try:
        return msgspec.convert(value, kind, builtin_types=(bytes,))
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ProtocolError(f"a message is not valid: {error}") from error
