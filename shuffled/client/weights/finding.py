"""Which version of a series a reader gets, and how it holds that version while it reads."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from shuffled.base.checks import check_int
from shuffled.base.deadline import Deadline
from shuffled.base.errors import DataLostError, ReleasedError
from shuffled.client.core.reference import Operation, Reference
from shuffled.client.weights.reader import VersionReader
from shuffled.protocol.kinds import weights as w

T = TypeVar("T")


class Finder:
    """This class finds versions for one handle."""

    def __init__(self, reference: Reference[w.WeightsSpec]) -> None:
        self._reference = reference
        self._id, self._label = reference.id, reference.label

    @contextlib.asynccontextmanager
    async def holding(
        self, after: int | None, version: int | None, abandoned: bool, timeout: float | None
    ) -> AsyncIterator[tuple[int, VersionReader]]:
        """Wait for a version, and give its number and a reader for as long as the block runs."""
        if after is not None and version is not None:
            raise ValueError("pass after or version, but not both")
        exactly = None if version is None else check_int(version, "version", 0, w.MAX_VERSION)
        above, operation = _check_after(after), await self._reference.begin("loading", timeout)
        session, deadline = operation.session, operation.deadline()
        hold = session.new_hold()
        try:
            found = await self._find(operation, deadline, above, exactly, hold)
            session.keep(hold, found.collection)
            yield found.number, VersionReader(session, found, self._label, deadline)
        finally:
            session.unhold(hold)

    async def read(
        self,
        read: Callable[[VersionReader], Awaitable[T]],
        after: int | None,
        version: int | None,
        abandoned: bool,
        timeout: float | None,
    ) -> tuple[int, T]:
        """Call `read` for a version, and again for the newest one if that version has gone."""
        while True:
            async with self.holding(after, version, abandoned, timeout) as (number, reader):
                try:
                    return number, await read(reader)
                except ReleasedError:
                    # A hold ends with its connection, and newer versions may come before the next.
                    # A version that is lost before it is on disk gives way to an earlier one.
                    if version is not None:
                        raise

    async def wait(self, after: int | None, timeout: float | None) -> int:
        operation = await self._reference.begin("waiting for", timeout)
        return (await self._find(operation, operation.deadline(), _check_after(after))).number

    async def loadable(self) -> list[int]:
        operation = await self._reference.begin("listing the versions of")
        return (await operation.call(w.FindVersion(self._id, w.MAX_VERSION))).loadable

    async def _find(
        self,
        operation: Operation,
        deadline: Deadline,
        after: int,
        exactly: int | None = None,
        hold: int | None = None,
    ) -> w.LocatedVersion:
        after = after if exactly is None else exactly - 1
        while True:
            request = w.FindVersion(self._id, after, exactly, hold, wait_s=deadline.poll_s)
            answer = await operation.session.registry.call(request, deadline)
            if (found := answer.found) and (hold is None or found.number in answer.loadable):
                deadline.progress()
                return found
            kept = f"the versions that can be loaded are {answer.loadable}"
            if found:
                raise DataLostError(
                    f"version {found.number} of {self._label} is lost with a node; {kept}"
                )
            if answer.newest is not None and answer.newest > after:
                raise ReleasedError(
                    f"version {exactly} of {self._label} is not kept, or never appeared; {kept}"
                )
            deadline.progress(answer.idle_s)
            newest = (
                "no version has appeared"
                if answer.newest is None
                else f"its newest version is {answer.newest}"
            )
            state = ", and ".join(filter(None, [newest, answer.unfinished]))
            wanted = f"a version above {after}" if exactly is None else f"version {exactly}"
            is_any = exactly is None and after < 0
            deadline.check(state if is_any else f"{wanted} is wanted, but {state}")


def _check_after(after: int | None) -> int:
    return -1 if after is None else max(-1, check_int(after, "after", -(2**63), w.MAX_VERSION))
