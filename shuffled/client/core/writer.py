"""The write path of a map or a shard: convert, partition, encode, upload, commit.

The first three steps are one pipeline of generators, which runs on the caller's thread or on a
loading thread. The event loop uploads each run while the pipeline makes the next.
"""

import contextlib
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from shuffled.base.deadline import TICK_S
from shuffled.base.errors import OutOfSpaceError
from shuffled.base.tasks import in_thread
from shuffled.client.core.reference import Operation
from shuffled.client.core.user_thread import UserThread
from shuffled.protocol import registry as m
from shuffled.rows.partitioners import Partitioner, partition
from shuffled.rows.schemas.batches import Typed, can_replay, convert
from shuffled.rows.schemas.schema import Schema
from shuffled.rows.stored.formats import RunFormat
from shuffled.rows.stored.meta import OutputMeta, joint_schema
from shuffled.rows.stored.outputs import OutputBuffers
from shuffled.rows.stored.runs import encode
from shuffled.transfer.upload import UploadLostError

IfExists = Literal["check", "keep"]


@dataclass
class WriteContext:
    """This class holds what all writes through one handle share."""

    format: RunFormat
    declared: Schema | None
    checked_meta: bytes | None = None  # was found to fit the other outputs' schemas


class Writer:
    """This class writes one map or shard. It is the `Payload` of its own upload."""

    def __init__(
        self,
        operation: Operation,
        context: WriteContext,
        number: int,
        data: Any,
        partitioner: Partitioner,
        thread: UserThread,
        *,
        owns_batches: bool = False,
    ) -> None:
        """Unless it `owns_batches`, an iterator may fill the same memory for each of them."""
        self.can_replay = can_replay(data)
        self._is_volatile = not (self.can_replay or owns_batches)
        self._operation = operation
        self._context = context
        self._number = number
        self._data = data
        self._partitioner = partitioner
        self._thread = thread
        self._deadline = operation.deadline()
        self.report_progress: Callable[[], None] = lambda: None

    async def write(self, *, keep_existing: bool) -> None:
        """Returns once the output is committed and has its replicas."""
        collection = self._operation.collection
        destination = m.Destination(collection, self._number, keep_existing)
        upload = self._operation.session.upload(destination, self._number, self._deadline)
        self.report_progress = upload.report_progress
        if keep_existing and (await self._preview()).live_digest:
            with contextlib.suppress(UploadLostError):
                return await upload.wait_for_replicas(collection)
        try:
            await upload.run(self)
        except OutOfSpaceError:
            if not await self._is_stored_already():
                raise

    def _encode(self) -> Iterator[OutputBuffers]:
        batches = self._reporting(convert(self._data, self._context.declared))
        rows = partition(batches, self._partitioner)
        outputs = self._operation.spec.outputs
        return encode(rows, self._context.format, outputs, volatile=self._is_volatile)

    def _reporting(self, batches: Iterable[Typed]) -> Iterator[Typed]:
        for batch in batches:
            self.report_progress()
            yield batch

    async def pieces(self) -> AsyncGenerator[OutputBuffers]:
        encoded, look_at = self._encode(), time.monotonic() + TICK_S
        while (piece := await self._thread.run(encoded.__next__)).seal is None:
            self._deadline.progress()
            if time.monotonic() > look_at:
                await self._preview()  # so that a long write learns of an abort as it goes
                look_at = time.monotonic() + TICK_S
            yield piece
        await self._check_schema(piece.seal.meta)
        yield piece

    async def _preview(self) -> m.OutputPreview:
        request = m.Preview(self._operation.collection, self._number)
        return await self._operation.session.registry.call(request, self._deadline)

    async def _check_schema(self, meta: bytes) -> None:
        """Readers check all outputs. This catches most mismatches before they are committed."""
        if meta == self._context.checked_meta:
            return
        self._deadline.progress()
        known = (await self._preview()).metas
        if others := [each for each in known if each.output != self._number and each.meta != meta]:
            everyone = [*others, m.KnownMeta(self._number, meta)]
            metas = ((each.output, OutputMeta.unpack(each.meta)) for each in everyone)
            await in_thread(joint_schema, metas, self._context.format.noun)
        self._context.checked_meta = meta

    async def _is_stored_already(self) -> bool:
        digest = (await self._preview()).live_digest
        return bool(digest and self.can_replay and digest == await self._thread.run(self._digest))

    def _digest(self) -> bytes:
        return next(piece.seal.digest for piece in self._encode() if piece.seal)
