"""What every kind of batch must be able to do. Each kind is a `Schema` in a module of its own."""

import abc
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import msgpack
import msgspec
from numpy.typing import NDArray

from shuffled.base.errors import CorruptionError, SchemaError
from shuffled.base.units import KIB
from shuffled.rows.hashing.keys import Words
from shuffled.rows.lanes import RowLayout, Rows

MAX_SCHEMA_BYTES = 1536 * KIB


class Batch(Protocol):
    """A batch is some rows, as a read returns them.

    A batch is a dict of NumPy arrays or tensors if that is what was written, and otherwise a
    `pyarrow.Table`. This protocol is for annotations, and lets a type checker accept the use of
    either.
    """

    def __getitem__(self, column: str, /) -> Any: ...
    def __iter__(self) -> Iterator[Any]: ...
    def __len__(self) -> int: ...
    def __getattr__(self, name: str, /) -> Any: ...


class OutputName(NamedTuple):
    """This names a map or a shard in a message, so that a caller can put a file's name there."""

    noun: str
    number: int

    def __str__(self) -> str:
        return f"{self.noun} {self.number}"


class MismatchError(SchemaError):
    """Two schemas cannot be joined. The caller knows where each came from, and adds that."""

    def __init__(
        self,
        subject: str,
        first: object,
        second: object,
        here: object = "",
        there: object = "",
        advice: str = (
            "write the same columns, shapes and types, or create the shuffle or dataset with "
            "schema= to cast the types"
        ),
    ) -> None:
        super().__init__(subject, str(first), str(second), here, there, advice)

    def between(self, here: str | OutputName, there: str | OutputName) -> "MismatchError":
        subject, first, second, *_, advice = self.args
        return MismatchError(subject, first, second, here, there, advice)

    def difference(self, name_of: Callable[[str | OutputName], object] = str) -> str:
        subject, first, second, here, there, _ = self.args
        return f"{subject} {first} in {name_of(here)} but {second} in {name_of(there)}"

    def __str__(self) -> str:
        return f"{self.difference()}: {self.args[-1]}"


class Schema(abc.ABC):
    """A schema converts one kind of batch to lanes and back, and merges with others of its kind."""

    kind: ClassVar[str]
    noun: ClassVar[str]
    layout: RowLayout

    @property
    def stored(self) -> "Schema":
        """This is the schema without all that has no effect on the bytes of its rows."""
        return self

    @property
    def names(self) -> list[str]:
        """These are the names of its columns."""
        return []

    @property
    def is_inferred(self) -> bool:
        """Whether its types were inferred from some rows, so that other rows may widen them."""
        return False

    @abc.abstractmethod
    def describe(self) -> Any:
        """Return plain data from which `batches.unpack_schema` builds this schema again."""

    @property
    def public(self) -> Any:
        """This is the schema in the form that the argument `schema` has."""
        return None

    def identity(self) -> bytes:
        """Return what a digest covers of a stored schema. No library's version changes it."""
        return self.pack()

    def pack(self) -> bytes:
        return pack([self.kind, self.describe()])

    def with_less(self, category_bytes: int) -> "Schema":
        """Return this schema with no more than so many bytes of categories."""
        return self

    def merge(self, other: "Schema") -> Self:
        """Return the schema that holds the values of both, or raise `MismatchError`."""
        if not isinstance(other, type(self)) or other.kind != self.kind:
            raise MismatchError("the data is", self.noun, other.noun)
        return self._merge(other)

    def _merge(self, other: Self) -> Self:
        return self

    def convert(self, rows: Rows, source: "Schema") -> Rows:
        """Bring rows to this stored schema from one that was merged into it."""
        return rows

    def adopt(self, rows: Rows, source: "Schema") -> Rows:
        """Convert rows to this stored schema, unless they are in it already."""
        return rows if self.stores_like(source) else self.convert(rows, source)

    def stores_like(self, other: "Schema") -> bool:
        return self is other or self.identity() == other.identity()

    def cast(self, batch: Any) -> Any:
        """Give a user's batch this schema, which was declared for the collection."""
        return batch

    @abc.abstractmethod
    def slices(self, batch: Any) -> Iterator[Any]:
        """Cut a batch into pieces of about one run, none of them empty."""

    @abc.abstractmethod
    def keys(self, batch: Any, column: str) -> Words: ...

    @abc.abstractmethod
    def encode(self, batch: Any) -> Rows:
        """Turn a batch into rows, which may share memory with it."""

    @abc.abstractmethod
    def decode(self, rows: Rows) -> Batch:
        """Turn rows into a batch, which may share memory with them."""

    def decode_parts(self, rows: Rows, bounds: list[int]) -> list[Batch]:
        """Decode the rows between each two bounds as a batch of their own."""
        return [self.decode(rows.slice(*span)) for span in itertools.pairwise(bounds)]

    def with_column(self, batch: Any, name: str, values: NDArray[Any]) -> Batch:
        """Add a column to a decoded batch."""
        raise TypeError(f"{self.noun} have no columns")


def check_same_columns(first: list[str], second: list[str]) -> None:
    for name in (*first, *second):
        if (name in first) != (name in second):
            states = ("present", "absent") if name in first else ("absent", "present")
            raise MismatchError(f"column {name!r} is", *states)


def column_list(columns: Any) -> list[str] | None:
    """Check the argument `columns`, and return it as a list."""
    if columns is None:
        return None
    names = [] if isinstance(columns, str) or not isinstance(columns, Iterable) else list(columns)
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"columns must be a list of one name or more, not {columns!r}")
    if len(set(names)) < len(names):
        raise ValueError(f"columns has a name twice: {names}")
    return names


def check_columns(columns: list[str] | None, schema: Schema, label: str) -> None:
    if absent := [name for name in columns or () if name not in schema.names]:
        raise ValueError(f"{label} has no column {absent[0]!r}; its columns are {schema.names}")


def select(batch: Any, columns: list[str] | None) -> Any:
    if columns is None:
        return batch
    return (
        {name: batch[name] for name in columns}
        if isinstance(batch, dict)
        else batch.select(columns)
    )


def check_key(column: str, names: list[str]) -> None:
    if column not in names:
        raise ValueError(f"there is no column {column!r} to shuffle by; the columns are {names}")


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
        msgspec.DecodeError,
    ) as error:
        raise CorruptionError(f"{what} cannot be decoded: {error!r}") from error
