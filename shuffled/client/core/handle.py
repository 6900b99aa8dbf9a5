"""The bases of the handles that users get."""

import abc
import contextlib
import functools
from collections.abc import AsyncGenerator, AsyncIterable, Callable
from typing import Any, Generic, TypeVar, get_args

from shuffled.base.checks import check_id
from shuffled.base.early import on_loop
from shuffled.client.core.reading import Reading
from shuffled.client.core.recovery import Recompute
from shuffled.client.core.reference import Reference, S
from shuffled.client.core.user_thread import from_any_thread, user_thread
from shuffled.client.core.writer import IfExists, WriteContext, Writer
from shuffled.protocol import registry as m
from shuffled.protocol.kinds.dataset import DatasetSpec
from shuffled.protocol.kinds.shuffle import ShuffleSpec
from shuffled.protocol.registry import MAX_REASON_CHARS
from shuffled.rows.partitioners import Partitioner
from shuffled.rows.schemas.batches import declare_schema, unpack_schema
from shuffled.rows.schemas.schema import Schema
from shuffled.rows.stored.formats import RunFormat
from shuffled.transfer.locations import Repair

T = TypeVar("T")
Which = TypeVar("Which")
Reader = TypeVar("Reader")
RowsSpec = TypeVar("RowsSpec", bound=ShuffleSpec | DatasetSpec)


def pack_schema(schema: Any) -> bytes | None:
    return None if schema is None else declare_schema(schema).pack()


def reason_of(reason: object) -> str:
    """A long text keeps both ends, as some engines put the cause of an error last."""
    text, half = (
        repr(reason) if isinstance(reason, BaseException) else str(reason),
        MAX_REASON_CHARS // 2,
    )
    return text if len(text) <= MAX_REASON_CHARS else f"{text[:half]} ... {text[5 - half :]}"


class Handle(Generic[S]):
    """This is the base of all handles. It has the reference to the handle's collection."""

    def __init__(self, reference: Reference[S]) -> None:
        self._reference = reference
        self._id, self._label, self._spec = reference.id, reference.label, reference.spec

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._reference,)

    @property
    def name(self) -> str:
        """The name under which it was created."""
        return self._reference.name

    async def release(self) -> None:
        """Free the data on all nodes, and free the name for another use.

        Later reads and writes through any handle to this data raise `ReleasedError`.
        """
        await self._reference.end("releasing", m.Release(self._id))


class RowsHandle(Handle[RowsSpec], abc.ABC, Generic[RowsSpec, Reader]):
    """This is the base of the handles through which users write numbered outputs of rows."""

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
        """Make the reader of one call, once the collection is complete."""

    def _repair(self, timeout: float | None) -> Repair | None:
        """Return what restores lost outputs for a read that has no `recompute`."""
        return None

    def _check_output(self, number: int) -> int:
        return check_id(number, f"{self._spec.noun} id", self._spec.outputs)

    async def _write(
        self, number: int, data: Any, partitioner: Partitioner, if_exists: str
    ) -> None:
        if if_exists not in get_args(IfExists):
            raise ValueError(f"if_exists must be 'check' or 'keep', not {if_exists!r}")
        operation = await self._reference.begin(f"writing {self._spec.noun} {number} of")
        if isinstance(data, AsyncIterable):
            await on_loop()
        with from_any_thread(data) as batches, user_thread() as thread:
            writer = Writer(operation, self._write_context, number, batches, partitioner, thread)
            await writer.write(keep_existing=if_exists == "keep")

    async def _open_reader(
        self, timeout: float | None, recompute: Recompute | None, verb: str = "reading"
    ) -> Reader:
        operation = await self._reference.begin(verb, timeout)
        reading = Reading(operation, recompute, self._repair(timeout))
        await reading.wait_until_complete()
        return await self._new_reader(reading)

    async def _iterate(
        self,
        read: Callable[[Reader, Which], AsyncGenerator[T]],
        which: Which,
        timeout: float | None,
        recompute: Recompute | None,
    ) -> AsyncGenerator[T]:
        """Call the reader's method `read` once the first item is asked for."""
        reader = await self._open_reader(timeout, recompute)
        async with contextlib.aclosing(read(reader, which)) as items:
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
        gaps = await (await self._reference.begin("looking at")).call(m.FindGaps(self._id))
        return sorted(gaps.unwritten + gaps.without_live_copy)

    async def abort(self, reason: object) -> None:
        """Free the data, and make every waiting and later call fail with `AbortedError`.

        The name stays taken until it is released or expires.

        Args:
            reason: Text or an exception, which the other processes see in their errors.
        """
        await self._reference.end("aborting", m.Abort(self._id, reason_of(reason)))
