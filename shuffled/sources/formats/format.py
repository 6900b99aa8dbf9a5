"""What every file format does: split a file, read its rows, find their columns, and write them."""

import abc
import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from shuffled.base.errors import ContentError, LimitError
from shuffled.base.units import MIB, format_size
from shuffled.rows.ranges import Bytes, Ints
from shuffled.rows.schemas.strings import Strings
from shuffled.sources.cells.inference import Types
from shuffled.sources.options import FormatOptions
from shuffled.sources.storage import File, StorageError

BATCH_BYTES = 8 * MIB
# Text is parsed in pieces of this size, so that the places of its cells stay in the cache.
PARSED_BYTES = 2 * MIB
BATCH_ROWS = 1 << 18
MAX_ROW_BYTES = 256 * MIB
WHOLE_FILE = 2**63


@dataclass(frozen=True)
class Split:
    """A split is consecutive rows of a file. The format decides what `start` and `stop` count."""

    file: File
    start: int
    stop: int
    size_bytes: int  # The rows take roughly this much memory.
    details: Any = None  # The format has learnt this about the file.
    is_guess: bool = False  # the file is compressed, so `size_bytes` may be far off
    # These are the batches of a small file, if `splits` has had to read them anyway. `read` uses
    # them, and whoever keeps the split may drop them.
    batches: Sequence[Any] | None = dataclasses.field(default=None, compare=False, repr=False)


class Texts(NamedTuple):
    """This is a column of strings that are ranges of one buffer."""

    data: Bytes
    starts: Ints
    lengths: Ints


# The values of a key are a NumPy array, a pyarrow array, `Texts`, or a list of JSON values.
Values = Any
Numbered = tuple[int, Any]  # A batch comes with the number of its first row in the file.


@dataclass(frozen=True)
class Context:
    """This is what a format is told about all files of an input, and about their reader."""

    options: FormatOptions = dataclasses.field(default_factory=FormatOptions)
    text_keys: frozenset[str] = frozenset()  # These Hive keys are text, and the others integers.
    is_guessed: bool = False  # The user has not named the format.
    is_alone: bool = False  # There is only one file.
    needed: Sequence[str] | None = None  # The reader uses no other columns.
    copies: bool = False  # The rows are written as they were typed.
    is_sorted: bool = False  # The rows that are written must keep their order.
    schema: Any = None  # The user has given this `pyarrow.Schema`.
    scratch: str | None = None  # This folder is used in place of the temporary one.
    # `splits` is called for the file of this name before any other.
    first_file: str = dataclasses.field(default="", repr=False)


class Columns(abc.ABC):
    """These are the columns of one batch. What several calls need of it is parsed only once.

    A column is asked for by any name that `naming` accepts. In a format that `infers`, the `types`
    must include what `scan` has found in this batch.
    """

    def scan(self, known: Types, wanted: Sequence[str] | None, *, as_keys: bool = False) -> Types:
        """Join what the columns hold with what is known. None stands for all columns.

        A column gets an entry once a row has it.
        """
        return known

    @abc.abstractmethod
    def key(self, name: str, types: Types) -> Values:
        """Return a column as values that are equal in every format. The batch must have rows."""

    @abc.abstractmethod
    def table(self, wanted: Sequence[str] | None, types: Types) -> Any:
        """Return a `pyarrow.Table`, which lacks the columns that the file is known to lack."""


class Format(abc.ABC):
    """A format splits, reads and writes the files of one type.

    One object serves all files that it was given in `agree`. After that, it is shared and can be
    pickled. A batch is what a shuffle can write: a pyarrow table or record batch, a dict of NumPy
    arrays, or `Strings` with the bytes that each row has in a file.
    """

    infers: ClassVar[bool] = False  # Its columns or their types show only in the rows.
    has_late_columns: ClassVar[bool] = False  # Any row may be the first to have a column.
    takes_keys: ClassVar[bool] = False  # `read` adds a file's Hive keys as columns.
    shows_batches: ClassVar[bool] = False  # A written file's bytes depend on where its batches end.
    writes_tables: ClassVar[bool] = False  # It has `write_tables`, and else it has `select`.
    # These codecs work inside a file. With None, a whole file is compressed as its suffix says.
    codecs: ClassVar[Sequence[str] | None] = None

    def __init__(self, context: Context) -> None:
        self.context = context
        self.codec: str | None = None  # This is one of `codecs`, for the files that are written.

    @property
    def parsed_bytes(self) -> int:
        """Batches of `Strings` are best parsed in pieces of this size."""
        return PARSED_BYTES if self.infers else 2 * BATCH_BYTES

    @abc.abstractmethod
    def splits(self, file: File, size_bytes: int) -> list[Split]:
        """Check a file as far as is quick, and cut it into one split or more of about this size.

        Several threads may call this at once.
        """

    def agree(self, splits: Sequence[Split]) -> None:  # noqa: B027
        """Check that the files go together, and settle how to write their rows."""

    def check_column(self, split: Split, column: str) -> None:  # noqa: B027
        """Refuse a column that the file is known to lack."""

    def check_in_rows(self, splits: Sequence[Split], column: str) -> None:  # noqa: B027
        """Refuse a nested field that the files' types allow, but that no row has."""

    def absence(self, column: str, file: File, first: Sequence[str]) -> str:
        """Word the error for a column that no row has. The first rows have `first`."""
        return f"the first rows of {file} have no column {column!r}; they have {list(first)[:50]}"

    @abc.abstractmethod
    def read(self, split: Split, columns: Sequence[str] | None = None) -> Iterator[Any]:
        """Yield at least one batch, each of bounded size. They may lack all but `columns`."""

    def uncut_bytes(self, file: File) -> int:
        """Return about the size of the largest part of a file that a range cannot cut, or 0."""
        return 0

    def can_enter(self, file: File) -> bool:
        """Tell whether `read_range` can begin in the middle of this large file."""
        return False

    def read_range(self, file: File, start: int, stop: int) -> Iterator[Numbered]:
        """Yield the batches that belong to a range of a file's bytes, and agree on that file.

        A file that cannot be entered belongs to its first range.
        """
        if start == 0:
            self.agree(splits := self.splits(file, WHOLE_FILE))
            yield from numbered(self.read(splits[0], self.context.needed))

    def ranges_read(self, file: File, start: int, stop: int) -> list[tuple[int, int]] | None:
        """Return where the bytes lie that decide the rows of a range, if that is easy to tell."""
        return [(start, stop)] if stop - start == file.size_bytes else None

    @abc.abstractmethod
    def columns(self, batch: Any, file: File | None = None) -> Columns:
        """Return the columns of a batch. Errors name `file`, which it came from."""

    def settle_order(self, column: str, splits: Sequence[Split]) -> None:  # noqa: B027
        """Learn what `ranks` needs for sorting by a column, or refuse if its order is in doubt."""

    def ranks(self, column: str, values: Values) -> Values:
        """Return values that sort as those of a key should."""
        return values

    @abc.abstractmethod
    def write(
        self, path: Path, batches: Iterable[Any], rows: int, *, has_header: bool = True
    ) -> None:
        """Write a local file from at least one batch, with so many rows in all.

        A file that follows another in a pipe must not begin with a header.
        """

    def write_tables(self, path: Path, batches: Iterable[Any], *, has_header: bool = True) -> None:
        """Write a local file from at least one `pyarrow.Table`."""
        raise NotImplementedError

    def select(self, batch: Any, columns: Sequence[str]) -> Any:
        """Leave all other columns out of a batch."""
        return batch


def count_rows(batch: Any) -> int:
    if isinstance(batch, Strings):
        return len(batch.lengths)
    return len(next(iter(batch.values())) if isinstance(batch, Mapping) else batch)


def numbered(batches: Iterable[Any], first_row: int = 0) -> Iterator[Numbered]:
    for batch in batches:
        yield first_row, batch
        first_row += count_rows(batch)


def row_too_long(place: object) -> LimitError:
    return LimitError(f"{place} is longer than {format_size(MAX_ROW_BYTES)}, the limit for one row")


def no_column(file: object, column: str, names: Sequence[str]) -> ContentError:
    return ContentError(f"{file} has no column {column!r}; it has {list(names)}")


@contextlib.contextmanager
def reading(file: File, noun: str, *errors: type[Exception]) -> Iterator[None]:
    """Say which file a library's error is about."""
    try:
        yield
    except errors as error:
        if isinstance(error, StorageError | MemoryError | ContentError) or getattr(
            error, "errno", None
        ):
            raise
        if "LogicalType that is not recognized" in str(error):
            raise ValueError(f"{file} has a type that needs a newer pyarrow: upgrade it") from None
        raise ValueError(f"{file} is cut short, damaged or not {noun}: {error}") from None
