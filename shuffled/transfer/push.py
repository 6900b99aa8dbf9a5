"""Sending an output to a node, a segment at a time, while the next is being made."""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable, Iterator
from typing import cast

from shuffled import config
from shuffled.deadline import Deadline
from shuffled.errors import (
    DataLostError,
    DeadlineError,
    OutOfSpaceError,
    ReleasedError,
    ShuffledError,
    StaleError,
)
from shuffled.registry.messages import AwaitCopies, Committed, Destination, NodeInfo, Publish
from shuffled.rows import ranges
from shuffled.rows.outputs import Piece
from shuffled.rows.ranges import Extents
from shuffled.tasks import cancel
from shuffled.transfer import fetch
from shuffled.transfer.messages import Append, Discard, ExtentList, Finish, Read
from shuffled.transfer.placement import Placement
from shuffled.transfer.routes import PASSING, Routes, blaming, cause_of
from shuffled.wire.connection import Connection

NextPiece = Callable[[], Awaitable[Piece]]


class _Upload:
    """An unfinished copy on one node, which keeps it for as long as the connection is open."""

    def __init__(self, routes: Routes, node: NodeInfo) -> None:
        self.node = node
        self.size_bytes = 0
        self._routes = routes
        self._copy_id = secrets.randbits(63)
        self._connection: Connection | None = None

    async def _connected(self, patience_s: float) -> Connection:
        if self._connection is None or not self._connection.stream.is_open:
            self.release()
            self._connection = await self._routes.take(self.node, patience_s)
        self._connection.patience_s = patience_s
        return self._connection

    async def append(
        self, views: list[memoryview], finish: Finish | None, patience_s: float
    ) -> Committed | None:
        size_bytes = sum(map(len, views))
        request = Append(self.node.incarnation, self._copy_id, self.size_bytes, size_bytes, finish)
        with blaming(self.node), (connection := await self._connected(patience_s)).exchange():
            if size_bytes:
                connection.request_with_chunk(request)
            else:
                await connection.request(request)
            for chunk in ranges.recut(views, config.CHUNK_BYTES):
                await connection.send_chunk(chunk, self._routes.compression)
            answer = await connection.next_answer()
        with blaming(self.node):
            committed = cast(Committed | None, answer.result(request.reply_type))
        self.size_bytes += size_bytes
        return committed

    async def read(self, offset: int, size_bytes: int, patience_s: float) -> memoryview:
        extents, data = Extents.of(self._copy_id, offset, size_bytes), ranges.allocate(size_bytes)
        request = Read(self.node.incarnation, ExtentList.of(extents), self._routes.compression)
        with blaming(self.node), (connection := await self._connected(patience_s)).exchange():
            await connection.request(request)
            await fetch.receive(connection, extents, data, lambda _: None)
        return data.data

    async def discard(self) -> None:
        """Free the copy now if that is easy. Else the node does, a little later."""
        try:
            if self.size_bytes or (self._connection and not self._connection.stream.is_open):
                with (
                    contextlib.suppress(ShuffledError),
                    (connection := await self._connected(config.DISCARD_S)).exchange(),
                ):
                    await connection.call(Discard(self.node.incarnation, self._copy_id))
        finally:
            self.release()

    def release(self) -> None:
        if self._connection is not None:
            self._routes.give_back(self._connection, self.node)
            self._connection = None


class UploadLostError(Exception):
    """What was sent so far is gone with its node."""


class Push:
    """One write. `turn` spreads writes over equally good nodes."""

    def __init__(
        self,
        routes: Routes,
        placement: Placement,
        destination: Destination,
        turn: int,
        deadline: Deadline,
    ) -> None:
        self._routes = routes
        self._placement = placement
        self._destination = destination
        self._turn = turn
        self._deadline = deadline
        self._upload: _Upload | None = None
        self._refusals: dict[str, OutOfSpaceError] = {}
        self._failed: set[str] = set()
        self._last_node = ""

    async def run(self, start: Callable[[], NextPiece], *, can_restart: bool) -> int:
        """Returns the collection's version. Only with `can_restart` is `start` called again."""
        restarts = 0
        while True:
            try:
                return await self._settle(await self._send_all(start(), can_restart))
            except UploadLostError as lost:
                if not can_restart or restarts == config.MAX_RESTARTS:
                    why = f"{restarts + 1} times" if can_restart else "and can be read only once"
                    raise DataLostError(
                        f"while {self._deadline.doing}, the data was lost after it was sent "
                        f"({lost}) {why}: write it again",
                        [self._destination.output],
                    ) from lost.__cause__
                restarts += 1
                self._placement.registry.count_retry("lost")
                self._failed.add(self._last_node)
            finally:
                if self._upload is not None:
                    upload, self._upload = self._upload, None
                    await upload.discard()

    async def _settle(self, committed: Committed) -> int:
        try:
            if committed.replicas > 1:
                await self.wait_for_replicas(committed.collection)
        except ReleasedError:
            if self._destination.block is None or committed.staged:
                raise  # else it was put, and has been overwritten or deleted since
        if not committed.staged:
            return committed.version
        return await self._placement.registry.call(Publish(committed.collection), self._deadline)

    async def wait_for_replicas(self, collection: bytes) -> None:
        """The registry has other nodes fetch them."""
        deadline = self._deadline
        while True:
            request = AwaitCopies(collection, self._destination.output, wait_s=deadline.poll_s)
            copies = await self._placement.registry.call(request, deadline)
            if copies.settled >= copies.wanted:
                return
            if copies.lost:
                raise UploadLostError("its node failed before a replica was made")
            if copies.is_growing:
                deadline.progress()
                deadline.report(copies.obstacle)
                if not request.wait_s:
                    await asyncio.sleep(config.FIRST_BACKOFF_S)
                continue
            state = f"it has {copies.settled} of {copies.wanted} replicas: {copies.obstacle}"
            if deadline.expired:
                raise DeadlineError(deadline.summary(state))
            deadline.report(state)

    async def _send_all(self, next_piece: NextPiece, can_restart: bool) -> Committed:
        piece = await next_piece()
        while piece.seal is None:
            following = asyncio.ensure_future(next_piece())
            try:
                await self._send_piece(piece, can_restart)
                piece = await following
            except BaseException:
                await cancel([following])
                raise
        committed = await self._send_piece(piece, can_restart)
        assert committed is not None
        assert self._upload is not None
        self._upload.release()
        self._upload = None
        return committed

    async def _send_piece(self, piece: Piece, can_restart: bool) -> Committed | None:
        self._deadline.progress()  # the time that the piece took to make was the caller's own
        *segments, last = list(ranges.recut(piece.views, config.MAX_SEGMENT_BYTES)) or [[]]
        for segment in segments:
            await self._send(segment, None, can_restart)
        finish = Finish(self._destination, piece.seal) if piece.seal else None
        return await self._send(last, finish, can_restart)

    async def _send(
        self, views: list[memoryview], finish: Finish | None, can_restart: bool
    ) -> Committed | None:
        while True:
            try:
                if self._upload is None or self._upload.node.incarnation in self._refusals:
                    await self._move()
                assert self._upload is not None
                with self._noting(self._upload.node):
                    committed = await self._upload.append(views, finish, self._deadline.patience_s)
            except _RefusedError:
                continue
            except PASSING as error:
                await self._recover(error, can_restart)
            else:
                self._deadline.progress()
                return committed

    async def _move(self) -> None:
        """Go on with another node, taking along what a full one has so far."""
        node = await self._placement.choose(
            self._turn, self._deadline, full=self._refusals, failed=self._failed
        )
        if node is None:
            reasons = "; ".join(map(str, list(self._refusals.values())[:3]))
            raise OutOfSpaceError(
                f"no node has room for {self._deadline.doing} ({reasons}): release data that is "
                "no longer needed, add nodes, raise --memory or --disk, or run `shuffled doctor`"
            )
        old, new = self._upload, _Upload(self._routes, node)
        try:
            while old is not None and (left_bytes := old.size_bytes - new.size_bytes):
                size_bytes = min(left_bytes, config.RUN_BYTES)
                data = await old.read(new.size_bytes, size_bytes, self._deadline.patience_s)
                with self._noting(node):
                    await new.append([data], None, self._deadline.patience_s)
        except BaseException:
            await new.discard()
            raise
        self._upload, self._last_node = new, node.incarnation
        if old is not None:
            await old.discard()

    @contextlib.contextmanager
    def _noting(self, node: NodeInfo) -> Iterator[None]:
        try:
            yield
        except OutOfSpaceError as error:
            self._refusals[node.incarnation] = error
            raise _RefusedError from error
        except PASSING:
            self._failed.add(node.incarnation)
            raise

    async def _recover(self, error: ShuffledError, can_restart: bool) -> None:
        """Prepare the next attempt: on the same node if it has part of the output, else anew."""
        self._placement.registry.count_retry(cause_of(error))
        await self._deadline.back_off(error)
        nodes = await self._placement.refresh(self._deadline)
        if (upload := self._upload) is None:
            return
        if upload.size_bytes == 0:
            self._upload = None
            upload.release()
            return
        states = [node.state for node in nodes if node.info == upload.node]
        if isinstance(error, StaleError) or not states or (can_restart and states == ["suspect"]):
            raise UploadLostError(error) from error


class _RefusedError(Exception):
    """A node is full, and has been noted as such."""
