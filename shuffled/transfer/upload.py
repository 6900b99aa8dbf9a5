"""Sending an output to a node, a segment at a time, while the next is being made."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from typing import Protocol

from shuffled.base import early
from shuffled.base.deadline import FIRST_BACKOFF_S, Deadline
from shuffled.base.errors import (
    TRANSIENT,
    DataLostError,
    OutOfSpaceError,
    RegistrySpaceError,
    ReleasedError,
    ShuffledError,
    StaleError,
    drop_tracebacks,
)
from shuffled.base.tasks import cancel
from shuffled.base.units import MIB
from shuffled.protocol.common import NodeInfo
from shuffled.protocol.kinds.block import Publish
from shuffled.protocol.node import MAX_ROUND_BYTES, Finish
from shuffled.protocol.quotas import CheckQuota
from shuffled.protocol.registry import AwaitCopies, Committed, Destination
from shuffled.rows import ranges
from shuffled.rows.lanes import RUN_BYTES
from shuffled.rows.stored.outputs import OutputBuffers
from shuffled.transfer.partial_copy import PartialCopy
from shuffled.transfer.placement import Placement
from shuffled.transfer.routes import Routes, cause_of
from shuffled.transfer.shortcuts import Shortcuts

MAX_RESTARTS = 4  # of one write, after losing all that it had sent
CHECK_QUOTA_BYTES = 64 * MIB
MAX_SHORTCUT_BYTES = 4 * MIB  # of an output that the caller's own thread sends


class Payload(Protocol):
    """A payload makes the bytes of an output as they are asked for."""

    @property
    def can_replay(self) -> bool:
        """Whether `pieces` may be called again."""

    def pieces(self) -> AsyncGenerator[OutputBuffers]:
        """Yield the bytes in order. The last piece has the seal."""


class UploadLostError(Exception):
    """What was sent so far is gone with its node."""


class Upload:
    """An upload sends one output until it is committed and has its replicas.

    `turn` spreads writes over equally good nodes.
    """

    def __init__(
        self,
        routes: Routes,
        shortcuts: Shortcuts,
        placement: Placement,
        destination: Destination,
        turn: int,
        deadline: Deadline,
        report_progress: Callable[[], None],
    ) -> None:
        self.report_progress = report_progress
        self.must_last = False  # even if this client crashes, and its own node with it
        self.receipt = b""  # for the destination's attachment, once the output is committed
        self._routes = routes
        self._shortcuts = shortcuts
        self._placement = placement
        self._destination = destination
        self._turn = turn
        self._deadline = deadline
        self._copy: PartialCopy | None = None
        self._refusals: dict[str, OutOfSpaceError] = {}
        self._failed: set[str] = set()
        self._last_node = ""
        self._can_restart = False
        self._checked_bytes = 0

    async def run(self, payload: Payload) -> int:
        """Send the payload, have it committed, and wait for its replicas. Returns the version."""
        restarts, self._can_restart = 0, payload.can_replay
        while True:
            try:
                async with contextlib.aclosing(payload.pieces()) as pieces:
                    committed = await self._send_all(pieces)
                self.receipt = committed.receipt
                return await self._settle(committed)
            except OutOfSpaceError as error:
                await self._placement.registry.tell_of_no_room(error)
                raise
            except UploadLostError as lost:
                if not payload.can_replay or restarts == MAX_RESTARTS:
                    why = f"{restarts + 1} times" if restarts else "and can be read only once"
                    raise DataLostError(
                        f"while {self._deadline.doing}, the data was lost after it was sent "
                        f"({lost}) {why}: write it again",
                        [self._destination.output],
                    ) from lost.__cause__
                restarts += 1
                self._placement.registry.count_retry("lost")
                self._failed.add(self._last_node)
            finally:
                if self._copy is not None:
                    copy, self._copy = self._copy, None
                    await copy.discard()

    async def _send_all(self, pieces: AsyncIterator[OutputBuffers]) -> Committed:
        """The node commits the copy when it gets the seal, and answers once that is journaled."""
        piece = await anext(pieces)
        if early.loop() and (committed := await self._send_by_shortcut(piece)):
            return committed
        await early.on_loop()
        while piece.seal is None:
            following = asyncio.ensure_future(anext(pieces))
            try:
                await self._send_piece(piece)
                piece = await following
            except BaseException:
                await cancel([following])
                raise
        committed = await self._send_piece(piece)
        assert committed is not None
        assert self._copy is not None
        self._copy.release()
        self._copy = None
        return committed

    async def _send_by_shortcut(self, piece: OutputBuffers) -> Committed | None:
        """Make the first attempt at a small output without the event loop, if that can be done."""
        if piece.seal is None or piece.seal.size_bytes > MAX_SHORTCUT_BYTES:
            return None
        node = self._placement.usual(self._turn, self.must_last)
        if node is None or (shortcut := self._shortcuts.take(node)) is None:
            return None
        self._deadline.progress()
        self._last_node = node.incarnation
        copy = PartialCopy(self._routes, node, self._deadline, self.report_progress)
        try:
            with self._recording_failures(node):
                finish = Finish(self._destination, piece.seal)
                committed = await copy.write_whole(shortcut, piece.views, finish)
        except _RefusedError:
            return None
        except TRANSIENT as error:
            await early.on_loop()
            await self._recover(error)
            return None
        finally:
            self._shortcuts.give_back(shortcut)
        self._deadline.progress()
        return committed

    async def _send_piece(self, piece: OutputBuffers) -> Committed | None:
        self._deadline.progress()  # the time that the piece took to make was the caller's own
        *segments, last = list(ranges.recut(piece.views, MAX_ROUND_BYTES)) or [[]]
        for segment in segments:
            await self._send(segment, None)
        finish = Finish(self._destination, piece.seal) if piece.seal else None
        return await self._send(last, finish)

    async def _send(self, views: list[memoryview], finish: Finish | None) -> Committed | None:
        await self._check_quota(sum(map(len, views), self._copy.size_bytes if self._copy else 0))
        while True:
            try:
                if self._copy is None or self._copy.node.incarnation in self._refusals:
                    await self._move()
                assert self._copy is not None
                with self._recording_failures(self._copy.node):
                    committed = await self._copy.append(
                        views, finish, self._deadline.peer_timeout_s
                    )
            except _RefusedError:
                continue
            except TRANSIENT as error:
                await self._recover(error)
            else:
                self._deadline.progress()
                return committed

    async def _check_quota(self, size_bytes: int) -> None:
        """The commit decides, but a write that is far beyond a quota must not fill the nodes."""
        registry = self._placement.registry
        if size_bytes >= self._checked_bytes + CHECK_QUOTA_BYTES and registry.channel:
            self._checked_bytes = size_bytes
            await registry.call(CheckQuota(self._destination, size_bytes), self._deadline)

    async def _move(self) -> None:
        """Go on with another node, taking along what a full one has so far."""
        node = await self._placement.choose(
            self._turn,
            self._deadline,
            full=self._refusals,
            failed=self._failed,
            must_last=self.must_last,
        )
        if node is None:
            reasons = "; ".join(map(str, list(self._refusals.values())[:3]))
            raise OutOfSpaceError(
                f"no node has room for {self._deadline.doing} ({reasons}): release data that is "
                "no longer needed, add nodes, raise --memory or --disk, or run `shuffled doctor`"
            )
        old, new = self._copy, PartialCopy(self._routes, node, self._deadline, self.report_progress)
        try:
            while old is not None and (left_bytes := old.size_bytes - new.size_bytes):
                size_bytes = min(left_bytes, RUN_BYTES)
                data = await old.read(new.size_bytes, size_bytes, self._deadline.peer_timeout_s)
                with self._recording_failures(node):
                    await new.append([data], None, self._deadline.peer_timeout_s)
        except BaseException:
            await new.discard()
            raise
        self._copy, self._last_node = new, node.incarnation
        if old is not None:
            await old.discard()

    @contextlib.contextmanager
    def _recording_failures(self, node: NodeInfo) -> Iterator[None]:
        try:
            yield
        except RegistrySpaceError:
            raise
        except OutOfSpaceError as error:
            self._refusals[node.incarnation] = error
            raise _RefusedError from error
        except TRANSIENT:
            self._failed.add(node.incarnation)
            raise

    async def _recover(self, error: ShuffledError) -> None:
        """Prepare the next attempt: on the same node if it has part of the output, else anew."""
        drop_tracebacks(error)
        self._placement.registry.count_retry(cause_of(error))
        await self._deadline.back_off(error)
        nodes = await self._placement.refresh(self._deadline)
        if (copy := self._copy) is None:
            return
        if copy.size_bytes == 0:
            self._copy = None
            copy.release()
            return
        states = [node.state for node in nodes if node.info == copy.node]
        if (
            isinstance(error, StaleError)
            or not states
            or (self._can_restart and states == ["suspect"])
        ):
            raise UploadLostError(error) from error

    async def _settle(self, committed: Committed) -> int:
        try:
            if committed.replicas > 1 and not committed.receipt:  # which settles its fate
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
                    await asyncio.sleep(FIRST_BACKOFF_S)
                continue
            state = f"it has {copies.settled} of {copies.wanted} replicas: {copies.obstacle}"
            deadline.check(state)


class _RefusedError(Exception):
    """A node is full, and has been noted as such."""
