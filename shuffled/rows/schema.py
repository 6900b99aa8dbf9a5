"""What every kind of batch must be able to do. Each kind is a `Schema` in a module of its own."""

import abc
import contextlib
import importlib
import itertools
from collections.abc import Iterator
from types import ModuleType
from typing import Any, ClassVar, Self

import msgpack
import numpy as np
from numpy.typing import NDArray

from shuffled.errors import CorruptionError, SchemaError
from shuffled.rows.keys import Words
from shuffled.rows.lanes import Layout, Rows

Batch = Any


class MismatchError(SchemaError):
    """Two schemas cannot be joined. The caller knows where each came from, and says so."""

    def __init__(self, subject: str, first: object, second: object) -> None:
        super().__init__(subject, first, second)

    def between(self, here: str, there: str) -> SchemaError:
        subject, first, second = self.args
        return SchemaError(
            f"{subject} {first} in {here} but {second} in {there}: "
            "write the same columns and shapes, and the same types or a schema to cast them to"
        )


class Schema(abc.ABC):
    kind: ClassVar[str]
    noun: ClassVar[str]
    layout: Layout

    @property
    def stored(self) -> "Schema":
        """This schema without what has no effect on the bytes of its rows."""
        return self

    @property
    def names(self) -> list[str]:
        """Of its columns."""
        return []

    @abc.abstractmethod
    def describe(self) -> Any:
        """Plain data from which `batches.unpack_schema` builds this schema again."""

    def identity(self) -> bytes:
        """What a digest covers of a stored schema. No library's version changes it."""
        return self.pack()

    def pack(self) -> bytes:
        return pack([self.kind, self.describe()])

    def with_less(self, category_bytes: int) -> "Schema":
        """This schema with no more than so many bytes of categories."""
        return self

    def merge(self, other: "Schema") -> Self:
        """The schema that holds the values of both. Raises `MismatchError` if there is none."""
        if not isinstance(other, type(self)) or other.kind != self.kind:
            raise MismatchError("the data is", self.noun, other.noun)
        return self._merge(other)

    def _merge(self, other: Self) -> Self:
        return self

    def convert(self, rows: Rows, source: "Schema") -> Rows:
        """Bring rows to this stored schema from one that was merged into it."""
        return rows

    def adopt(self, rows: Rows, source: "Schema") -> Rows:
        """`convert`, unless they are in this schema already."""
        return rows if self.stores_like(source) else self.convert(rows, source)

    def stores_like(self, other: "Schema") -> bool:
        return self is other or self.identity() == other.identity()

    def cast(self, batch: Batch) -> Batch:
        """Give a user's batch this schema, which was declared for the collection."""
        return batch

    @abc.abstractmethod
    def slices(self, batch: Batch) -> Iterator[Batch]:
        """The batch in pieces of about one run, none of them empty."""

    @abc.abstractmethod
    def keys(self, batch: Batch, column: str) -> Words: ...

    @abc.abstractmethod
    def encode(self, batch: Batch) -> Rows:
        """The rows may share memory with the batch."""

    @abc.abstractmethod
    def decode(self, rows: Rows) -> Batch:
        """The batch may share memory with the rows."""

    def decode_parts(self, rows: Rows, bounds: list[int]) -> list[Batch]:
        """A batch for the rows between each two bounds."""
        return [self.decode(rows.slice(*span)) for span in itertools.pairwise(bounds)]

    def with_flags(self, batch: Batch, name: str, flags: NDArray[np.bool_]) -> Batch:
        """A decoded batch with a further column."""
        raise TypeError(f"{self.noun} have no columns")


def check_same_columns(first: list[str], second: list[str]) -> None:
    for name in (*first, *second):
        if (name in first) != (name in second):
            states = ("present", "absent") if name in first else ("absent", "present")
            raise MismatchError(f"column {name!r} is", *states)


def check_key(column: str, names: list[str]) -> None:
    if column not in names:
        raise ValueError(f"there is no column {column!r} to shuffle by; the columns are {names}")


def need(module: str, purpose: str, extra: str | None = None) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        advice = f"pip install 'shuffled[{extra or module}]'"
        raise ImportError(f"{purpose} needs {module}: {advice}") from None


def need_arrow(purpose: str) -> None:
    need("pyarrow", purpose, "arrow")


def pack(plain: object) -> bytes:
    packed: bytes = msgpack.packb(plain, unicode_errors="surrogatepass")
    return packed


def unpack(packed: bytes | memoryview) -> Any:
    return msgpack.unpackb(packed, unicode_errors="surrogatepass")


@contextlib.contextmanager
def decoding(what: str) -> Iterator[None]:
    """Turn the many ways in which foreign bytes fail to parse into one error."""
    try:
        yield
    except (
        ValueError,
        TypeError,
        LookupError,
        ArithmeticError,
        OSError,
        SyntaxError,
        RuntimeError,
        msgpack.UnpackException,
    ) as error:
        raise CorruptionError(f"{what} cannot be decoded: {error!r}") from error
