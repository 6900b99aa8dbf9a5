"""What the registry needs of a journal, and the rows that each journal stores."""

import abc
import asyncio
from collections.abc import Iterable, Sequence

from shuffled.base.errors import ShuffledError
from shuffled.protocol import codec
from shuffled.registry.records import RECORD_KINDS, Change, CollectionRecord, Record

FORMAT_VERSION = 2

KIND_NAMES = {kind: name for name, kind in RECORD_KINDS.items()}


class LeaseLostError(ShuffledError):
    """Another registry may have the journal by now."""


class Journal(abc.ABC):
    """One registry at a time may use it. The defaults are for one that no other can take over."""

    epoch = 0  # which is higher for each later leader, if there can be several
    leader: str | None = None  # the name of that leader

    @property
    def is_held(self) -> bool:
        return True

    async def acquire(self) -> None:  # noqa: B027
        """Returns once this registry may use it, for as long as `is_held`."""

    async def hold(self) -> None:
        """Raises `LeaseLostError` as soon as it is no longer held."""
        await asyncio.Event().wait()

    @abc.abstractmethod
    async def read(self) -> list[Record]:
        """All records, in the order in which they were first saved."""

    @abc.abstractmethod
    async def write(self, changes: Sequence[Change]) -> None:
        """All of the changes or none. On return they are on the disk.

        Raises `JournalFullError` if none was written, and `LeaseLostError` if that is not known.
        """

    @abc.abstractmethod
    async def has_room(self) -> bool:
        """Whether a write is worth trying again."""

    @abc.abstractmethod
    async def close(self) -> None:
        """Let the next registry have it."""


def needs_current_format(changes: Iterable[Change]) -> bool:
    """Tell whether these changes must raise the format of a journal that has an earlier one.

    A mere start does not raise it, so a registry that was upgraded before its nodes can go back.
    """
    return any(saved and isinstance(record, CollectionRecord) for record, saved in changes)


def unpack_rows(rows: Iterable[tuple[str, bytes]]) -> list[Record]:
    return [codec.unpack(RECORD_KINDS[kind], value) for kind, value in rows]
