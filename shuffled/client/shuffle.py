"""The handle of a shuffle, for asyncio."""

import contextlib
import functools
import weakref
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
)
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from shuffled import config
from shuffled.client.caller import from_any_thread, user_thread
from shuffled.client.reader import PartitionSize, Reader, Source
from shuffled.client.recovery import Recompute, Recovery
from shuffled.client.session import Session
from shuffled.deadline import Deadline
from shuffled.errors import OutOfSpaceError
from shuffled.registry import messages as m
from shuffled.rows import batches, routing
from shuffled.rows.catalog import Catalog
from shuffled.rows.outputs import Piece
from shuffled.rows.routing import Routed
from shuffled.rows.runs import MapMeta, joint_schema, write_map
from shuffled.rows.schema import Batch
from shuffled.tasks import in_thread
from shuffled.transfer.fetch import Fetcher
from shuffled.transfer.locations import Locator
from shuffled.transfer.push import NextPiece, Push, UploadLostError
from shuffled.wire.messages import Reply, Request

if TYPE_CHECKING:
    from shuffled.client.client import Client

T = TypeVar("T")
U = TypeVar("U")
IfExists = Literal["check", "keep"]


def make_spec(
    maps: int, partitions: int, by: Any, seed: Any, schema: Any, replicas: Any, ttl: Any
) -> m.Spec:
    if by is not None and seed is not None:
        raise ValueError("rows go to partitions either by key or by seed: pass one of by and seed")
    if by is not None:
        columns = by if isinstance(by, list | tuple) else [by]
        if not (by := [config.check_name(column, "a column in by", 0) for column in columns]):
            raise ValueError("by must name at least one column")
    return m.Spec(
        "shuffle",
        outputs=config.check_int(maps, "maps", 1, config.MAX_MAPS),
        partitions=config.check_int(partitions, "partitions", 1, config.MAX_PARTITIONS),
        by=by,
        seed=None if seed is None else config.check_int(seed, "seed", 0, 2**64 - 1),
        schema=None if schema is None else batches.declare_schema(schema).pack(),
        ttl_s=None if ttl is None else config.check_seconds(ttl, "ttl"),
        replicas=config.check_replicas(replicas),
    )


class Shuffle:
    """Made by `Client.shuffle`. The data stays for as long as a connected client has a handle."""

    def __init__(self, client: "Client", name: str, opened: m.Opened) -> None:
        self._client = client
        self._name = name
        self._opened = opened
        self._id, self._spec = opened.collection, opened.spec
        self._label = f"shuffle {name!r}"
        self._declared = batches.unpack_schema(self._spec.schema) if self._spec.schema else None
        self._bound: tuple[Session, Locator] | None = None
        self._catalog: Catalog | None = None
        self._checked_meta: bytes | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return Shuffle, (self._client, self._name, self._opened)

    def __repr__(self) -> str:
        return f"<{self._label}: {self.maps} maps, {self.partitions} partitions>"

    @property
    def name(self) -> str:
        return self._name

    @property
    def maps(self) -> int:
        return self._spec.outputs

    @property
    def partitions(self) -> int:
        return self._spec.partitions

    def _bind(self, session: Session, hold: int) -> tuple[Session, Locator]:
        session.keep(hold, self._id)
        weakref.finalize(self, session.unhold_soon, hold).atexit = False
        locator = Locator(session.registry, self._id, self._label, self.maps)
        self._bound = session, locator
        return self._bound

    async def _enter(
        self, verb: str, timeout: float | None = None
    ) -> tuple[Session, Locator, Callable[[], Deadline]]:
        """Begin a call. The first one in a process takes a hold for this handle."""
        session = self._client._session()
        new_deadline = functools.partial(session.deadline, f"{verb} {self._label}", timeout)
        deadline, bound = new_deadline(), self._bound
        if bound is None or bound[0] is not session:
            bound = self._bind(session, hold := session.new_hold())
            await session.registry.call(m.Hold(self._id, hold), deadline)
        return *bound, new_deadline

    async def write(
        self, map_id: int, data: Any, *, partition_ids: Any = None, if_exists: IfExists = "check"
    ) -> None:
        """Write one map: a batch, or an iterable or async iterable of batches.

        On return the map is committed and the arrays may be reused. Writing the same rows again
        changes nothing, or restores a lost map; other rows are a `ConflictError`, unless
        `if_exists="keep"` and the earlier attempt is still there.
        """
        map_id, spec = config.check_id(map_id, "map id", self.maps), self._spec
        has_rule = spec.by is not None or spec.seed is not None
        if has_rule and partition_ids is not None:
            raise ValueError(f"{self._label} places rows by key or seed: leave out partition_ids")

        def route(source: Any) -> Iterator[Routed]:
            typed = batches.typed_batches(source, self._declared)
            if spec.by is not None:
                return routing.by_key(typed, spec.by, self.partitions)
            if spec.seed is not None:
                return routing.by_seed(typed, spec.seed, map_id, self.partitions)
            return routing.by_ids(typed, partition_ids, self.partitions)

        if isinstance(data, AsyncIterable):
            with from_any_thread(data) as pulled:
                await self._write(map_id, lambda: route(pulled), if_exists, can_replay=False)
        else:
            await self._write(map_id, lambda: route(data), if_exists, batches.can_replay(data))

    async def write_blocks(
        self, map_id: int, blocks: Mapping[int, Any], *, if_exists: IfExists = "check"
    ) -> None:
        """Write one map as opaque bytes, a block for each partition that gets one."""
        map_id = config.check_id(map_id, "map id", self.maps)
        route = functools.partial(routing.of_blocks, blocks, self.partitions)
        await self._write(map_id, route, if_exists, can_replay=True)

    async def _write(
        self, map_id: int, route: Callable[[], Iterator[Routed]], if_exists: str, can_replay: bool
    ) -> None:
        if if_exists not in ("check", "keep"):
            raise ValueError(f"if_exists must be 'check' or 'keep', not {if_exists!r}")
        session, _, new_deadline = await self._enter(f"writing map {map_id} of")
        deadline, preview = new_deadline(), m.Preview(self._id, map_id)
        destination = m.Destination(self._id, map_id, keep_existing=if_exists == "keep")
        push = Push(session.routes, session.placement, destination, map_id, deadline)
        if if_exists == "keep" and (await session.registry.call(preview, deadline)).live_digest:
            with contextlib.suppress(UploadLostError):
                return await push.wait_for_replicas(self._id)

        def own_digest() -> bytes:
            pieces = write_map(route(), self.partitions, self.maps, volatile=False)
            return next(piece.seal.digest for piece in pieces if piece.seal)

        def start() -> NextPiece:
            pieces = write_map(route(), self.partitions, self.maps, volatile=not can_replay)

            async def next_piece() -> Piece:
                piece = await thread.run(pieces.__next__)
                # A long write learns of an abort as it goes, and a bad schema is never committed.
                if piece.seal is None or piece.seal.meta != self._checked_meta:
                    deadline.progress()
                    samples = (await session.registry.call(preview, deadline)).samples
                    if piece.seal is not None:
                        await in_thread(_check_schema, map_id, piece.seal.meta, samples)
                        self._checked_meta = piece.seal.meta
                return piece

            return next_piece

        with user_thread() as thread:
            try:
                await push.run(start, can_restart=can_replay)
            except OutOfSpaceError:
                # It needs no room if it is there already.
                digest = (await session.registry.call(preview, deadline)).live_digest
                if not (digest and can_replay and digest == await thread.run(own_digest)):
                    raise

    async def _reader(self, fetcher: Fetcher, new_deadline: Callable[[], Deadline]) -> Reader:
        source = Source(fetcher, new_deadline)
        await fetcher.locator.wait_until_complete(new_deadline(), fetcher.mend)
        if self._catalog is None:
            self._catalog = await source.catalog(self.partitions)
        return Reader(source, self._catalog, self._declared, self._spec.seed)

    def _check_partition(self, partition: int) -> int:
        return config.check_id(partition, "partition", self.partitions)

    async def _iterate(
        self,
        items: Callable[[Reader], AsyncGenerator[T]],
        timeout: float | None,
        recompute: Recompute | None,
    ) -> AsyncGenerator[T]:
        session, locator, new_deadline = await self._enter("reading", timeout)
        recovery = None
        if recompute is not None:
            if not callable(recompute):
                raise TypeError(f"recompute must be a function of a map id, not {recompute!r}")
            recovery = Recovery(session, self._id, recompute, new_deadline)

        def attend(step: Awaitable[U]) -> Awaitable[U]:
            return recovery.attend(step) if recovery else step

        fetcher = Fetcher(session.routes, locator, recovery.mend if recovery else None)
        reader = await attend(self._reader(fetcher, new_deadline))
        async with contextlib.aclosing(items(reader)) as iterator:
            with contextlib.suppress(StopAsyncIteration):
                while True:
                    yield await attend(anext(iterator))

    def read(
        self, partition: int, *, timeout: float | None = None, recompute: Recompute | None = None
    ) -> AsyncGenerator[Batch]:
        """A partition's batches, in bounded memory unless there is a seed. Waits for all maps.

        `recompute(map_id)` is called to write a lost map again, and the read then carries on.
        """
        partition = self._check_partition(partition)
        return self._iterate(lambda r: r.of_rows().stream(partition), timeout, recompute)

    async def read_all(
        self, partition: int, *, timeout: float | None = None, recompute: Recompute | None = None
    ) -> Batch:
        """A partition as one batch. Waits for all maps."""
        pairs = self.read_many([partition], timeout=timeout, recompute=recompute)
        [(_, batch)] = [pair async for pair in pairs]
        return batch

    def read_many(
        self,
        partitions: Iterable[int],
        *,
        timeout: float | None = None,
        recompute: Recompute | None = None,
    ) -> AsyncGenerator[tuple[int, Batch]]:
        """`(partition, batch)` pairs in the order asked, fetched together and ahead."""
        listed = [self._check_partition(partition) for partition in partitions]
        return self._iterate(lambda reader: reader.of_rows().whole(listed), timeout, recompute)

    def read_blocks(
        self, partition: int, *, timeout: float | None = None, recompute: Recompute | None = None
    ) -> AsyncGenerator[tuple[int, bytes]]:
        """`(map_id, block)` for each block that was written to a partition, in map order."""
        partition = self._check_partition(partition)
        return self._iterate(lambda reader: reader.blocks(partition), timeout, recompute)

    async def sizes(self, *, timeout: float | None = None) -> list[PartitionSize]:
        """The rows and bytes of each partition. Waits for all maps."""
        session, locator, new_deadline = await self._enter("measuring", timeout)
        reader = await self._reader(Fetcher(session.routes, locator), new_deadline)
        return await reader.sizes(self.partitions)

    async def _call(self, verb: str, request: Request[Reply]) -> Reply:
        session, _, new_deadline = await self._enter(verb)
        return await session.registry.call(request, new_deadline())

    async def missing(self) -> list[int]:
        """The ids of the maps that have no live copy: not yet written, or lost."""
        gaps = await self._call("looking at", m.FindGaps(self._id))
        return sorted(gaps.unwritten + gaps.without_live_copy)

    async def abort(self, reason: object) -> None:
        """Free the data, and fail every waiting and later call with `AbortedError`."""
        text = repr(reason) if isinstance(reason, BaseException) else str(reason)
        await self._call("aborting", m.Abort(self._id, text[: config.MAX_REASON_CHARS]))

    async def release(self) -> None:
        """Free the data everywhere, and the name for another use."""
        await self._call("releasing", m.Release(self._id))


def _check_schema(map_id: int, meta: bytes, samples: list[m.Sample]) -> None:
    """Readers check all maps. This catches most mismatches while the map can still be mended."""
    if others := [each for each in samples if each.output != map_id and each.meta != meta]:
        metas = [*((each.output, each.meta) for each in others), (map_id, meta)]
        joint_schema((number, MapMeta.unpack(packed)) for number, packed in metas)
