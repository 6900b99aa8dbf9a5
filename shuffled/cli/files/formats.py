"""What a file format must do for the file shuffle."""

import abc
import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from shuffled.config import MIB
from shuffled.rows.schema import Batch

BATCH_BYTES = 8 * MIB


@dataclass(frozen=True)
class Split:
    """Part of a file. The format decides what `start` and `stop` count."""

    path: Path
    start: int
    stop: int
    size_bytes: int  # in memory, roughly


class Format(abc.ABC):
    name: ClassVar[str]

    def __init__(self, suffix: str, by: list[str]) -> None:
        self.suffix = suffix  # of the files to write
        self.by = by

    @property
    def key_columns(self) -> list[str]:
        """What the columns of `by` are called in this format's batches."""
        return self.by

    @abc.abstractmethod
    def splits(self, path: Path, size_bytes: int) -> Iterator[Split]:
        """Check a file as far as is quick, and cut it into one split or more of about this size."""

    @abc.abstractmethod
    def read(self, split: Split) -> Iterator[Batch]: ...

    @abc.abstractmethod
    def write(self, path: Path, batches: Iterable[Batch], rows: int) -> None: ...

    def unseen_keys(self) -> set[str]:
        """The columns of `by` that no row read through this object has had."""
        return set()


@contextlib.contextmanager
def reading(path: Path, noun: str, *errors: type[Exception]) -> Iterator[None]:
    """Say which file a library's error is about."""
    try:
        yield
    except errors as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise ValueError(f"{path} is cut short, damaged or not {noun}: {error}") from None
