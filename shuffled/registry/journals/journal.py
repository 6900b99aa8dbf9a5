"""What the registry needs of a journal."""

import abc
import asyncio
from collections.abc import Sequence

from shuffled.base.errors import ShuffledError
from shuffled.registry.records import Change, JournalRecord


class LeaseLostError(ShuffledError):
    """This registry must stop leading, as another may have the journal by now."""


class Journal(abc.ABC):
    """This class stores records durably, for one registry at a time.

    The methods that are not abstract suit a journal that no other registry can take over.
    """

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
    async def read(self) -> list[JournalRecord]:
        """Return all records, in the order in which they were first saved."""

    @abc.abstractmethod
    async def write(self, changes: Sequence[Change]) -> None:
        """Write all of the changes or none. On return they are on the disk.

        Raises `JournalFullError` if none was written, and `LeaseLostError` if that is not known.
        """

    @abc.abstractmethod
    async def has_room(self) -> bool:
        """Tell whether a write is worth trying again."""

    @abc.abstractmethod
    async def close(self) -> None:
        """Let the next registry have it."""
