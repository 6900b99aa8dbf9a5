"""What every file format does: split a file, read a split, find columns, and write a file."""

import abc
import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from shuffled.base.errors import LimitError
from shuffled.base.units import MIB, format_size
from shuffled.rows.ranges import Bytes, Ints
from shuffled.rows.schemas.strings import Strings
from shuffled.sources.storage import File, StorageError

BATCH_BYTES = 8 * MIB
BATCH_ROWS = 1 << 18
MAX_ROW_BYTES = 256 * MIB


@dataclass(frozen=True)
class Split:
    """A split is consecutive rows of a file. The format decides what `start` and `stop` count."""

    file: File
    start: int
    stop: int
    size_bytes: int  # The rows take roughly this much memory.
    details: Any = None  # The format has learnt this about the file.
    is_guess: bool = False  # the file is compressed, so `size_bytes` may be far off


class Texts(NamedTuple):
    """This is a column of strings that are ranges of one buffer."""

    data: Bytes
    starts: Ints
    lengths: Ints


class Absent(list[Any]):
    """This list of nulls stands for a column that none of a batch's rows has."""


# One column of a batch is a NumPy array, a pyarrow array, `Texts`, or a list of JSON values.
Values = Any


class Format(abc.ABC):
    """A format splits, reads and writes the files of one type.

    One object serves all files of an input. After `agree`, it is shared and can be pickled.

    A batch is what a shuffle can write: a pyarrow table or record batch, a dict of NumPy arrays, or
    `Strings` with the bytes that each row has in a file.
    """

    takes_keys: ClassVar[bool] = False  # `read` adds a file's Hive keys as columns.
    shows_batches: ClassVar[bool] = False  # A written file's bytes depend on where its batches end.

    def __init__(self, suffix: str, *, is_forced: bool = False) -> None:
        self.suffix = suffix  # The files that are written get this suffix.
        self._is_forced = is_forced  # the user has named the format
        self.scratch: str | None = None  # `read` uses this folder in place of the temporary one.

    @abc.abstractmethod
    def splits(self, file: File, size_bytes: int) -> list[Split]:
        """Check a file as far as is quick, and cut it into one split or more of about this size.

        Several threads may call this at once.
        """

    def agree(self, splits: Sequence[Split]) -> list[str]:
        """Check that the files go together, settle how to write, and return notes for the user."""
        return []

    def check_column(self, split: Split, column: str, flag: str) -> None:  # noqa: B027
        """Refuse a column that the file is known to lack. `flag` has asked for it."""

    def first_columns(self, file: File) -> list[str] | None:
        """List the columns of a file's first rows, if `check_column` cannot know them all."""
        return None

    def absence(self, column: str, flag: str, file: File) -> str:
        """Word the error for a column that was `Absent` throughout. `file` is the first file."""
        return f"no row has a column {column!r}, for {flag}"

    @abc.abstractmethod
    def read(self, split: Split, columns: Sequence[str] | None = None) -> Iterator[Any]:
        """Yield at least one batch, each of bounded size. They may lack all but `columns`."""

    @abc.abstractmethod
    def values(self, batch: Any, columns: Sequence[str], file: File | None = None) -> list[Values]:
        """Return some columns of a batch that has rows. Errors name `file`, which it came from."""

    def as_numbers(self, values: Values, column: str, notation: int = 0) -> Values:
        """In a format that has only text, read cells as numbers or raise `NotNumbersError`."""
        return values

    def clues(self, values: Values, notation: int) -> dict[str, str]:
        """Find cells that speak for or against a notation that `as_numbers` has accepted."""
        return {}

    def ambiguity_warning(self, column: str, notation: int, clues: Mapping[str, str]) -> str:
        """Return a warning if the clues of all batches leave the notation open."""
        return ""

    @abc.abstractmethod
    def write(self, path: Path, batches: Iterable[Any], rows: int) -> None:
        """Write a local file from at least one batch, with so many rows in all."""


class NotNumbersError(ValueError):
    """A column's cells are not numbers in the notation that was tried.

    The arguments are the column, the next notation to try or None, and any warning.
    """


def count_rows(batch: Any) -> int:
    if isinstance(batch, Strings):
        return len(batch.lengths)
    return len(next(iter(batch.values())) if isinstance(batch, Mapping) else batch)


def row_too_long(place: object) -> LimitError:
    return LimitError(f"{place} is longer than {format_size(MAX_ROW_BYTES)}, the limit for one row")


def no_column(file: File, column: str, flag: str, names: Sequence[str]) -> ValueError:
    return ValueError(f"{file} has no column {column!r} for {flag}; it has {list(names)}")


@contextlib.contextmanager
def reading(file: File, noun: str, *errors: type[Exception]) -> Iterator[None]:
    """Say which file a library's error is about."""
    try:
        yield
    except errors as error:
        if isinstance(error, StorageError | MemoryError) or getattr(error, "errno", None):
            raise
        if "LogicalType that is not recognized" in str(error):
            raise ValueError(f"{file} has a type that needs a newer pyarrow: upgrade it") from None
        raise ValueError(f"{file} is cut short, damaged or not {noun}: {error}") from None
