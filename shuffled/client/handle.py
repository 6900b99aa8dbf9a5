"""What the handles of shuffles and datasets share: a hold, writing an output, and reading on."""

import abc
import contextlib
import functools
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from shuffled import config
from shuffled.client.caller import from_any_thread, user_thread
from shuffled.client.reader import Source
from shuffled.client.recovery import Recompute, Recovery, check_recompute
from shuffled.client.session import Session
from shuffled.deadline import Deadline
from shuffled.errors import OutOfSpaceError
from shuffled.registry import messages as m
from shuffled.rows import batches
from shuffled.rows.outputs import Piece
from shuffled.rows.routing import Routed
from shuffled.rows.runs import MapMeta, joint_schema, write_map
from shuffled.tasks import in_thread
from shuffled.transfer.fetch import Fetcher
from shuffled.transfer.locations import Locator
from shuffled.transfer.push import NextPiece, Push, UploadLostError
from shuffled.wire.messages import Reply, Request

if TYPE_CHECKING:
    from shuffled.client.client import Client

T = TypeVar("T")
U = TypeVar("U")
R = TypeVar("R")
IfExists = Literal["check", "keep"]


def make_spec(kind: m.Kind, schema: Any, replicas: Any, ttl: Any, **particular: Any) -> m.Spec:
    return m.Spec(
        kind,
        schema=None if schema is None else batches.declare_schema(schema).pack(),
        ttl_s=None if ttl is None else config.check_seconds(ttl, "ttl"),
        replicas=config.check_replicas(replicas),
        **particular,
    )


class Handle(abc.ABC, Generic[R]):
    """`R` is what reads this kind of collection."""

    def __init__(self, client: "Client", name: str, opened: m.Opened) -> None:
        self._client = client
        self._name = name
        self._opened = opened
        self._id, self._spec = opened.collection, opened.spec
        self._label = f"{self._spec.kind} {name!r}"
        self._declared = batches.unpack_schema(self._spec.schema) if self._spec.schema else None
        self._bound: tuple[Session, Locator] | None = None
        self._checked_meta: bytes | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._client, self._name, self._opened)

    @property
    def name(self) -> str:
        return self._name

    def _bind(self, session: Session, hold: int) -> tuple[Session, Locator]:
        session.keep(hold, self._id)
        weakref.finalize(self, session.unhold_soon, hold).atexit = False
        self._bound = session, Locator(session.registry, self._id, self._label, self._spec)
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

    def _check_output(self, number: int) -> int:
        return config.check_id(number, f"{self._spec.noun} id", self._spec.outputs)

    async def _write_batches(
        self,
        number: int,
        data: Any,
        route: Callable[[Iterator[batches.Typed]], Iterator[Routed]],
        if_exists: str,
    ) -> None:
        def routed(source: Any) -> Iterator[Routed]:
            return route(batches.typed_batches(source, self._declared))

        if isinstance(data, AsyncIterable):
            with from_any_thread(data) as pulled:
                await self._write(number, lambda: routed(pulled), if_exists, can_replay=False)
        else:
            await self._write(number, lambda: routed(data), if_exists, batches.can_replay(data))

    async def _write(
        self, number: int, route: Callable[[], Iterator[Routed]], if_exists: str, can_replay: bool
    ) -> None:
        if if_exists not in ("check", "keep"):
            raise ValueError(f"if_exists must be 'check' or 'keep', not {if_exists!r}")
        spec = self._spec
        partitions = None if spec.kind == "dataset" else spec.partitions
        session, _, new_deadline = await self._enter(f"writing {spec.noun} {number} of")
        deadline, preview = new_deadline(), m.Preview(self._id, number)
        destination = m.Destination(self._id, number, keep_existing=if_exists == "keep")
        push = Push(session.routes, session.placement, destination, number, deadline)
        if if_exists == "keep" and (await session.registry.call(preview, deadline)).live_digest:
            with contextlib.suppress(UploadLostError):
                return await push.wait_for_replicas(self._id)

        def own_digest() -> bytes:
            pieces = write_map(route(), partitions, spec.outputs, volatile=False)
            return next(piece.seal.digest for piece in pieces if piece.seal)

        def start() -> NextPiece:
            pieces = write_map(route(), partitions, spec.outputs, volatile=not can_replay)

            async def next_piece() -> Piece:
                piece = await thread.run(pieces.__next__)
                # A long write learns of an abort as it goes, and a bad schema is never committed.
                if piece.seal is None or piece.seal.meta != self._checked_meta:
                    deadline.progress()
                    samples = (await session.registry.call(preview, deadline)).samples
                    if piece.seal is not None:
                        await in_thread(self._check_schema, number, piece.seal.meta, samples)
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

    def _check_schema(self, number: int, meta: bytes, samples: list[m.Sample]) -> None:
        """Readers check all outputs. This catches most mismatches while they can be mended."""
        if others := [each for each in samples if each.output != number and each.meta != meta]:
            metas = [*((each.output, each.meta) for each in others), (number, meta)]
            joint_schema(((n, MapMeta.unpack(packed)) for n, packed in metas), self._spec.noun)

    @abc.abstractmethod
    async def _new_reader(self, source: Source) -> R:
        """Called once the collection is complete."""

    async def _iterate(
        self,
        items: Callable[[R], AsyncGenerator[T]],
        timeout: float | None,
        recompute: Recompute | None,
        verb: str = "reading",
    ) -> AsyncGenerator[T]:
        session, locator, new_deadline = await self._enter(verb, timeout)
        recovery = None
        if recompute := check_recompute(recompute):
            recovery = Recovery(session, self._id, self._spec.noun, recompute, new_deadline)

        def attend(step: Awaitable[U]) -> Awaitable[U]:
            return recovery.attend(step) if recovery else step

        async def begin() -> R:
            fetcher = Fetcher(session.routes, locator, recovery.mend if recovery else None)
            await locator.wait_until_complete(new_deadline(), fetcher.mend)
            return await self._new_reader(Source(fetcher, new_deadline))

        async with contextlib.aclosing(items(await attend(begin()))) as iterator:
            with contextlib.suppress(StopAsyncIteration):
                while True:
                    yield await attend(anext(iterator))

    async def _read(
        self,
        read: Callable[[R], Awaitable[T]],
        timeout: float | None,
        recompute: Recompute | None,
        verb: str = "reading",
    ) -> T:
        async def items(reader: R) -> AsyncGenerator[T]:
            yield await read(reader)

        [result] = [item async for item in self._iterate(items, timeout, recompute, verb)]
        return result

    async def _call(self, verb: str, request: Request[Reply]) -> Reply:
        session, _, new_deadline = await self._enter(verb)
        return await session.registry.call(request, new_deadline())

    async def missing(self) -> list[int]:
        """The ids of the maps or shards that have no live copy: not yet written, or lost."""
        gaps = await self._call("looking at", m.FindGaps(self._id))
        return sorted(gaps.unwritten + gaps.without_live_copy)

    async def abort(self, reason: object) -> None:
        """Free the data, and fail every waiting and later call with `AbortedError`."""
        text = repr(reason) if isinstance(reason, BaseException) else str(reason)
        await self._call("aborting", m.Abort(self._id, text[: config.MAX_REASON_CHARS]))

    async def release(self) -> None:
        """Free the data everywhere, and the name for another use."""
        await self._call("releasing", m.Release(self._id))
