"""Which version of a series a reader gets, and how it holds that version while it reads."""

import contextlib
import enum
import functools
import logging
import weakref
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import NamedTuple, TypeVar

from shuffled.base.checks import check_int
from shuffled.base.deadline import Deadline
from shuffled.base.errors import DataLostError, ReleasedError
from shuffled.base.tasks import together
from shuffled.client.core.reading import bring_near
from shuffled.client.core.reference import Operation, Reference
from shuffled.client.core.session import Session
from shuffled.client.weights.reader import VersionReader
from shuffled.protocol.kinds import weights as w
from shuffled.protocol.registry import MAX_PULLS
from shuffled.transfer.locations import Locator

log = logging.getLogger("shuffled")

MAX_REMEMBERED = 2 * w.MAX_KEEP  # numbers that a handle has returned
PREFETCHED_AT_ONCE = 2 * MAX_PULLS  # pieces

T = TypeVar("T")


class _Call(enum.IntEnum):
    """These calls return a version's number. Each does what the ones before it do, and more."""

    MENTION = 0  # as by `versions`, or by `tensors` before its end
    WAIT = 1
    PREFETCH = 2
    LOAD = 3


class Returned:
    """This class remembers which version a handle has meant by each number that it has returned.

    After a restart, two versions can have one number. If `wait(after=5)` returns the new version 5,
    the next such `wait` must block, but `load(after=5)` must not: the caller still has the old one.
    So a call goes by what the same call, or one that does more, has returned last.
    """

    def __init__(self) -> None:
        self._serials = OrderedDict[int, dict[_Call, int]]()
        self._last: tuple[_Call, int, int] | None = None  # a call, with its number and serial

    def note(self, call: _Call, number: int, serial: int) -> None:
        serials = self._serials.pop(number, {})
        self._serials[number] = serials | {each: serial for each in _Call if each <= call}
        if len(self._serials) > MAX_REMEMBERED:
            self._serials.popitem(last=False)
        if call is not _Call.MENTION:
            self._last = call, number, serial

    def note_chosen(self, number: int, serial: int) -> None:
        """Note a load of exactly this number.

        If `wait` or `prefetch` has just meant another version by it, other ranks may have loaded
        that one. So the next such call must return at once, which makes them all load again.
        """
        last, before = self._last, self._serials.get(number, {})
        self.note(_Call.LOAD, number, serial)
        if last and last[0] is not _Call.LOAD and last[1] == number and last[2] != serial:
            self._serials[number] |= before | {_Call.LOAD: serial}

    def serial_of(self, call: _Call, number: int) -> int | None:
        serials = self._serials.get(number, {})
        return serials.get(call, serials.get(_Call.WAIT, serials.get(_Call.MENTION)))

    def meaning_of(self, number: int) -> tuple[int | None, int | None]:
        """Return `serial` and `since` for a `FindVersion` of exactly this number.

        A caller who asks for a lower number than its last may know that the job has gone back.
        """
        if self._last is None:
            return None, -1
        _, last, serial = self._last
        return serial if number == last else None, serial if number >= last else None


class _Wanted(NamedTuple):
    """These are the checked arguments with which a call chooses its version."""

    call: _Call
    after: int
    exactly: int | None = None
    abandoned: bool = False

    @classmethod
    def of(
        cls, call: _Call, after: int | None, version: int | None = None, abandoned: bool = False
    ) -> "_Wanted":
        if after is not None and (version is not None or abandoned):
            raise ValueError(
                f"pass after or {'abandoned' if abandoned else 'version'}, but not both"
            )
        if version is not None:
            exactly = check_int(version, "version", 0, w.MAX_VERSION)
            return cls(call, exactly - 1, exactly, bool(abandoned))
        above = -1 if after is None else check_int(after, "after", -(2**63), w.MAX_VERSION)
        return cls(call, max(-1, above), None, bool(abandoned))


class Finder:
    """This class finds versions for one handle."""

    def __init__(self, reference: Reference[w.WeightsSpec], returned: Returned | None) -> None:
        self.returned = returned or Returned()
        self._reference = reference
        self._id, self._label = reference.id, reference.label
        self._let_prefetched_go: Callable[[], object] = lambda: None
        self._prefetched_serial = 0
        self._has_warned = False

    @contextlib.asynccontextmanager
    async def holding(
        self, after: int | None, version: int | None, abandoned: bool, timeout: float | None
    ) -> AsyncIterator[tuple[int, VersionReader]]:
        """Wait for a version, and give its number and a reader for as long as the block runs.

        The version counts as loaded if the block ends without an error.
        """
        wanted = _Wanted.of(_Call.LOAD, after, version, abandoned)
        operation = await self._reference.begin("loading", timeout)
        session, deadline = operation.session, operation.deadline()
        hold = session.new_hold()
        try:
            found = await self._find(operation, deadline, wanted, hold)
            self.returned.note(_Call.MENTION, found.number, found.serial)
            yield found.number, VersionReader(session, found, self._label, deadline)
        finally:
            session.unhold(hold)
        if version is None:
            self.returned.note(_Call.LOAD, found.number, found.serial)
        else:
            self.returned.note_chosen(found.number, found.serial)
        # Other ranks, who may not have begun to read, find an abandoned version only by its hold.
        if found.serial >= self._prefetched_serial and not found.is_abandoned:
            self._let_prefetched_go()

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
            reader = None
            try:
                async with self.holding(after, version, abandoned, timeout) as (number, reader):
                    return number, await read(reader)
            except ReleasedError:
                # A hold ends with its connection, and newer versions may come before the next.
                # A version that is lost before it is on disk gives way to an earlier one.
                if reader is None or version is not None:
                    raise

    async def prefetch(self, after: int | None, version: int | None, timeout: float | None) -> int:
        """Bring a version to this host, and hold it until the next load or prefetch has ended."""
        wanted = _Wanted.of(_Call.PREFETCH, after, version)
        operation = await self._reference.begin("prefetching", timeout)
        session, deadline = operation.session, operation.deadline()
        with session.taking_hold() as hold:
            while True:
                found = await self._find(operation, deadline, wanted, hold)
                try:
                    await self._bring(session, found, deadline)
                    break
                except ReleasedError:
                    if version is not None:
                        raise
        self._let_prefetched_go()
        self._let_prefetched_go = finalizer = weakref.finalize(self, session.unhold_soon, hold)
        finalizer.atexit = False
        self._prefetched_serial = found.serial
        self.returned.note(_Call.PREFETCH, found.number, found.serial)
        return found.number

    async def _bring(self, session: Session, version: w.LocatedVersion, deadline: Deadline) -> None:
        label, host_id = f"version {version.number} of {self._label}", session.options.host_id
        locate = functools.partial(Locator, session.registry)

        async def bring_each(outputs: Iterator[tuple[bytes, int]]) -> None:
            for collection, number in outputs:
                await (locator := locate(collection, label, only=number)).refresh(deadline)
                if not locator.loss():
                    await bring_near(session, locator, deadline)
                if locator.loss():
                    raise DataLostError(f"{label} is lost with a node")

        nodes = await session.placement.refresh(deadline)
        if any(node.info.host_id == host_id and node.state == "live" for node in nodes):
            outputs = _outputs(version)
            await together(bring_each(outputs) for _ in range(PREFETCHED_AT_ONCE))
        elif not self._has_warned:
            self._has_warned = True
            log.warning(
                "this host has no node to prefetch %s to, so each load will fetch it from other "
                "hosts: run `shuffled serve --join` here",
                self._label,
            )

    async def wait(self, after: int | None, timeout: float | None) -> int:
        wanted = _Wanted.of(_Call.WAIT, after)
        operation = await self._reference.begin("waiting for", timeout)
        found = await self._find(operation, operation.deadline(), wanted)
        self.returned.note(_Call.WAIT, found.number, found.serial)
        return found.number

    async def loadable(self) -> list[int]:
        operation = await self._reference.begin("listing the versions of")
        answer = await operation.call(w.FindVersion(self._id, w.MAX_VERSION))
        for number, serial in zip(answer.loadable, answer.serials, strict=True):
            self.returned.note(_Call.MENTION, number, serial)
        return answer.loadable

    async def _find(
        self, operation: Operation, deadline: Deadline, wanted: _Wanted, hold: int | None = None
    ) -> w.LocatedVersion:
        call, after, exactly, abandoned = wanted
        if exactly is None:
            serial, since = self.returned.serial_of(call, after), None
        else:
            serial, since = self.returned.meaning_of(exactly)
        while True:
            request = w.FindVersion(
                self._id, after, exactly, hold, serial, abandoned, since, wait_s=deadline.poll_s
            )
            answer = await operation.session.registry.call(request, deadline)
            if answer.found:
                if hold is not None:
                    operation.session.keep(hold, answer.found.collection)
                deadline.progress()
                return answer.found
            if not answer.is_awaited:
                choice = w.list_versions(answer.loadable, answer.abandoned)
                raise ReleasedError(f"{self._explain_absence(wanted, answer)}; {choice}")
            deadline.progress(answer.idle_s)
            deadline.check(_explain_wait(wanted, answer))

    def _explain_absence(self, wanted: _Wanted, answer: w.Versions) -> str:
        number = wanted.exactly
        if wanted.abandoned or number is None:
            which = "version" if number is None else f"version {number}"
            return f"{self._label} keeps no abandoned {which}"
        if answer.is_abandoned or number > (answer.newest or 0):
            return (
                f"version {number} of {self._label} is abandoned, as a new attempt has gone back: "
                "choose again with wait or prefetch"
            )
        return f"version {number} of {self._label} is not kept, or never appeared"


def _outputs(version: w.LocatedVersion) -> Iterator[tuple[bytes, int]]:
    """The ranks take turns, so that the pieces come from all of their hosts at once."""
    for number in range(max(version.pieces)):
        for tensors, pieces in zip(version.tensors, version.pieces, strict=True):
            if number < pieces:
                yield tensors, number
    for rank in range(len(version.tensors)):
        yield version.collection, rank


def _explain_wait(wanted: _Wanted, answer: w.Versions) -> str:
    newest, exactly = answer.newest, wanted.exactly
    facts = ["no version has appeared" if newest is None else f"its newest version is {newest}"]
    if answer.abandoned:
        facts.append(f"a new attempt has abandoned version {answer.abandoned[-1]}")
    state = ", and ".join(filter(None, [*facts, answer.unfinished]))
    if exactly is not None:
        return f"version {exactly} is wanted, but {state}"
    return state if wanted.after < 0 else f"a version above {wanted.after} is wanted, but {state}"
