"""What handles share: opening, a hold, and the start of writes and reads."""

import abc
import contextlib
import functools
import secrets
import weakref
from collections.abc import AsyncGenerator, Callable
from typing import Any, Generic, TypeVar, get_args

from shuffled.base.checks import check_id, check_seconds
from shuffled.client.core.operation import Operation
from shuffled.client.core.reading import Reading
from shuffled.client.core.recovery import Recompute, check_recompute
from shuffled.client.core.session import Connector, Session
from shuffled.client.core.user_thread import from_any_thread, user_thread
from shuffled.client.core.writer import IfExists, WriteContext, Writer
from shuffled.protocol import registry as m
from shuffled.protocol.registry import MAX_REASON_CHARS, check_replicas
from shuffled.rows.partitioners import Partitioner
from shuffled.rows.schemas import batches
from shuffled.rows.schemas.batches import unpack_schema
from shuffled.rows.schemas.schema import Schema
from shuffled.rows.stored.formats import RunFormat
from shuffled.transfer.locations import Locator, Repair

T = TypeVar("T")
Part = TypeVar("Part")
Reader = TypeVar("Reader")
H = TypeVar("H", bound="Holder")


def make_spec(
    kind: m.CollectionKind, schema: Any, replicas: Any, ttl: Any, **particular: Any
) -> m.Spec:
    return m.Spec(
        kind,
        schema=None if schema is None else batches.declare_schema(schema).pack(),
        ttl_s=None if ttl is None else check_seconds(ttl, "ttl"),
        replicas=check_replicas(replicas),
        **particular,
    )


async def open_handle(
    connector: Connector,
    kind: Callable[[Connector, str, m.Opened], H],
    name: str,
    spec: m.Spec,
    timeout: float | None = None,
    *,
    may_create: bool = True,
) -> H:
    session = connector.session()
    key, deadline = session.name(name), session.deadline(f"opening {name!r}", timeout)
    nonce = secrets.token_bytes(16) if may_create else None
    request = m.Open(key, spec, nonce, session.new_hold())
    try:
        while (opened := await session.registry.call(request, deadline)) is None:
            state = f"nobody has created it in namespace {key.namespace!r}"
            deadline.check(state, "to create it, pass shards")
            await session.registry.call(m.AwaitName(key, 0, wait_s=deadline.poll_s), deadline)
        handle = kind(connector, name, opened)
    except BaseException:
        session.unhold(request.hold)
        raise
    handle._bind(session, request.hold)
    return handle


class Holder:
    """Keeps a collection from expiring, in each process that has used it."""

    def __init__(
        self, connector: Connector, name: str, opened: m.Opened, located: m.Located | None = None
    ) -> None:
        self._connector = connector
        self._name = name
        self._id, self._spec = opened.collection, opened.spec
        self._label = f"{self._spec.title} {name!r}"
        self._bound: tuple[Session, Locator] | None = None
        self._inherited = located  # from the process that pickled this handle
        self._let_go: Callable[[], object] = lambda: None

    def __reduce__(self) -> tuple[object, ...]:
        opened = m.Opened(self._id, self._spec)
        return type(self), (self._connector, self._name, opened, self._located())

    def _located(self) -> m.Located | None:
        return self._bound[1].snapshot() if self._bound else self._inherited

    def _bind(self, session: Session, hold: int) -> tuple[Session, Locator]:
        session.keep(hold, self._id)
        self._let_go = finalizer = weakref.finalize(self, session.unhold_soon, hold)
        finalizer.atexit = False
        locator = Locator(session.registry, self._id, self._label, self._spec)
        session.locators.add(locator)
        if located := self._located():
            locator.learn(located)
        self._bound, self._inherited = (session, locator), None
        return self._bound

    async def _begin(self, verb: str, timeout: float | None = None) -> Operation:
        """The first call in a process takes a hold for this handle."""
        session, bound, doing = self._connector.session(), self._bound, f"{verb} {self._label}"
        deadline = session.deadline(doing, timeout)
        if bound is None or bound[0] is not session:
            is_located = self._located() is not None
            bound = self._bind(session, hold := session.new_hold())
            if is_located:  # then a read needs no registry
                session.tell(m.Hold(self._id, hold))
            else:
                await session.registry.call(m.Hold(self._id, hold), deadline)
        return Operation(*bound, self._id, self._spec, doing, timeout)

    @property
    def name(self) -> str:
        """The name under which it was created."""
        return self._name

    async def release(self) -> None:
        """Free the data on all nodes, and free the name for another use.

        Later reads and writes through any handle to this data raise `ReleasedError`.
        """
        await self._end("releasing", m.Release(self._id))

    async def _end(self, verb: str, request: m.Release | m.Abort) -> None:
        await (operation := await self._begin(verb)).call(request)
        operation.session.note_end(self._id)


class Handle(Holder, abc.ABC, Generic[Reader]):
    """Of a shuffle or a dataset."""

    @functools.cached_property
    def _declared(self) -> Schema | None:
        return unpack_schema(self._spec.schema) if self._spec.schema else None

    @functools.cached_property
    def _write_context(self) -> WriteContext:
        return WriteContext(self._format, self._declared)

    @property
    @abc.abstractmethod
    def _format(self) -> RunFormat: ...

    @abc.abstractmethod
    async def _new_reader(self, reading: Reading) -> Reader:
        """Called once the collection is complete."""

    def _repair(self, timeout: float | None) -> Repair | None:
        """What restores lost outputs for a read that has no `recompute`."""
        return None

    def _check_output(self, number: int) -> int:
        return check_id(number, f"{self._spec.noun} id", self._spec.outputs)

    async def _write(
        self, number: int, data: Any, partitioner: Partitioner, if_exists: str
    ) -> None:
        if if_exists not in get_args(IfExists):
            raise ValueError(f"if_exists must be 'check' or 'keep', not {if_exists!r}")
        operation = await self._begin(f"writing {self._spec.noun} {number} of")
        with from_any_thread(data) as batches, user_thread() as thread:
            writer = Writer(operation, self._write_context, number, batches, partitioner, thread)
            await writer.write(keep_existing=if_exists == "keep")

    async def _open_reader(
        self, timeout: float | None, recompute: Recompute | None, verb: str = "reading"
    ) -> Reader:
        operation = await self._begin(verb, timeout)
        reading = Reading(operation, check_recompute(recompute), self._repair(timeout))
        await reading.wait_until_complete()
        return await self._new_reader(reading)

    async def _stream(
        self,
        read: Callable[[Reader, Part], AsyncGenerator[T]],
        part: Part,
        timeout: float | None,
        recompute: Recompute | None,
    ) -> AsyncGenerator[T]:
        """Calls the reader's method `read` once the first item is asked for."""
        reader = await self._open_reader(timeout, recompute)
        async with contextlib.aclosing(read(reader, part)) as items:
            async for item in items:
                yield item

    async def missing(self) -> list[int]:
        """Find the maps or shards that must be written before a read can succeed.

        Returns:
            The ids of those that are not yet written or have no live copy, in order.

        Raises:
            ReleasedError: The data was released or has expired.
            AbortedError: Someone has called `abort`.
        """
        gaps = await (await self._begin("looking at")).call(m.FindGaps(self._id))
        return sorted(gaps.unwritten + gaps.without_live_copy)

    async def abort(self, reason: object) -> None:
        """Free the data, and make every waiting and later call fail with `AbortedError`.

        The name stays taken until it is released or expires.

        Args:
            reason: Text or an exception, which the other processes see in their errors.
        """
        text = repr(reason) if isinstance(reason, BaseException) else str(reason)
        await self._end("aborting", m.Abort(self._id, text[:MAX_REASON_CHARS]))
