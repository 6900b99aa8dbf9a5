"""Named blocks: values and files that are put under a name, in versions."""

import contextlib
import ctypes
import functools
import io
import mmap
import os
import secrets
import stat
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np

from shuffled import config
from shuffled.client.caller import user_thread
from shuffled.client.session import Session
from shuffled.deadline import Deadline
from shuffled.errors import ConflictError, DeadlineError, ReleasedError, SchemaError
from shuffled.registry import messages as m
from shuffled.rows import ranges, values
from shuffled.rows.outputs import Piece
from shuffled.rows.ranges import Bytes, Extents
from shuffled.tasks import in_thread, together
from shuffled.transfer.fetch import Fetcher
from shuffled.transfer.locations import Locator
from shuffled.transfer.messages import ExtentList, Read
from shuffled.transfer.push import NextPiece, Push
from shuffled.transfer.routes import PASSING, Routes, cause_of

T = TypeVar("T")
Progress = Callable[[int, int], object]  # bytes done, bytes in all

_chance = secrets.SystemRandom()


def new_block(
    session: Session, name: str, overwrite: bool, replicas: int | None, ttl: float | None
) -> m.NewBlock:
    ttl_s = None if ttl is None else config.check_seconds(ttl, "ttl")
    if ttl_s == 0:
        raise ValueError("a block's ttl counts from its put, so it must be more than 0")
    spec = m.Spec("block", ttl_s=ttl_s, replicas=config.check_replicas(replicas))
    return m.NewBlock(session.name(name), spec, bool(overwrite))


async def put(
    session: Session,
    block: m.NewBlock,
    write: Callable[[], Iterator[Piece]],
    can_replay: bool = True,
) -> int:
    def start() -> NextPiece:
        pieces = write()
        return lambda: thread.run(pieces.__next__)

    deadline = session.deadline(f"putting block {block.name.name!r}")
    destination = m.Destination(secrets.token_bytes(16), 0, block=block)
    push = Push(session.routes, session.placement, destination, secrets.randbits(32), deadline)
    with user_thread() as thread:
        try:
            return await push.run(start, can_restart=can_replay)
        except BaseException:
            session.tell(m.Abandon(block.name, destination.collection))
            raise


async def put_file(
    session: Session, block: m.NewBlock, path: Path, progress: Progress | None
) -> int:
    with await in_thread(path.open, "rb") as file:
        status = os.fstat(file.fileno())
        is_regular = stat.S_ISREG(status.st_mode)

        def read() -> Iterator[memoryview]:
            if is_regular:
                file.seek(0)
            done_bytes = 0
            while data := file.read(config.RUN_BYTES):
                yield memoryview(data)
                done_bytes += len(data)
                if progress:
                    progress(done_bytes, max(done_bytes, status.st_size))
            if is_regular and status.st_size and done_bytes != status.st_size:
                raise OSError(f"{path} changed its size while it was being read")

        return await put(session, block, lambda: values.write_raw(read()), is_regular)


class Version(NamedTuple):
    """One version of a block, which no overwrite takes away while it is open."""

    session: Session
    locator: Locator
    deadline: Deadline
    number: int

    @property
    def size_bytes(self) -> int:
        return int(self.locator.locations.sizes[0])

    @property
    def is_raw(self) -> bool:
        return self.locator.locations.metas[0] == values.RAW

    async def read(self, offset: int, into: Bytes) -> None:
        self.deadline.progress()
        extents = Extents.of(0, offset, len(into))
        await Fetcher(self.session.routes, self.locator).fetch(extents, into, self.deadline)

    async def value(self) -> Any:
        if self.is_raw:
            # A BytesIO hands over its bytes without a copy, once no view of them is left.
            holder = io.BytesIO(bytes(self.size_bytes))
            await self.read(0, _with_huge_pages(np.frombuffer(holder.getbuffer(), np.uint8)))
            return holder.getvalue()
        await self.read(0, data := ranges.allocate(self.size_bytes))
        footer_bytes = int(self.locator.locations.footers[0])
        if self.size_bytes < config.CHUNK_BYTES:
            return values.read_value(data, footer_bytes)
        return await in_thread(values.read_value, data, footer_bytes)

    async def save(self, path: Path, progress: Progress | None) -> None:
        async with _replacing(path) as file:
            if not self.is_raw:
                raise SchemaError(f"{self.locator.label} is a Python value, not a file: use get")
            await self._copy_to(file, progress)

    async def _copy_to(self, file: BinaryIO, progress: Progress | None) -> None:
        size_bytes, step = self.size_bytes, config.READ_STEP_BYTES
        filling, full = ranges.allocate(min(step, size_bytes)), np.empty(0, np.uint8)
        spare = ranges.allocate(len(filling))
        with user_thread() as thread:

            def write() -> None:
                file.write(full.data)
                if progress and len(full):
                    progress(min(offset, size_bytes), size_bytes)

            for offset in range(0, size_bytes + step, step):  # the last round only writes
                into = filling[: max(0, size_bytes - offset)]
                await together([self.read(offset, into), thread.run(write)])
                full, filling, spare = into, spare, filling


async def get(
    session: Session, name: str, after: int | None, timeout: float | None
) -> tuple[int, Any]:
    """A small block gets one attempt without a hold, which saves a round trip."""
    key, deadline = session.name(name), session.deadline(f"getting block {name!r}", timeout)
    after = 0 if after is None else config.check_int(after, "after", 0, 2**63)
    if small := await session.registry.call(m.Peek(key, after), deadline):
        try:
            return small.version, await _read_small(session.routes, small, deadline)
        except PASSING as error:  # its node has failed, or an overwrite has taken the copy away
            session.registry.count_retry(cause_of(error))
    return await _read_newest(session, key, after, deadline, Version.value)


async def _read_small(routes: Routes, small: m.SmallBlock, deadline: Deadline) -> Any:
    # Chance decides among equals, which spreads the load.
    place = min(small.places, key=lambda each: (routes.distance(each.node), _chance.random()))
    data = memoryview(bytearray(small.size_bytes))
    if small.size_bytes:
        extents = ExtentList.one(place.copy_id, 0, small.size_bytes)
        async with routes.fetches, routes.connection(place.node, deadline.patience_s) as connection:
            await connection.request(Read(place.node.incarnation, extents, routes.compression))
            await connection.receive_chunk([data])
    if small.meta == values.RAW:
        return bytes(data)
    (aligned := ranges.allocate(len(data)))[:] = data
    return values.read_value(aligned, small.footer_bytes)


async def get_file(
    session: Session, name: str, path: Path, timeout: float | None, progress: Progress | None
) -> int:
    key, deadline = session.name(name), session.deadline(f"getting block {name!r}", timeout)
    save = functools.partial(Version.save, path=path, progress=progress)
    return (await _read_newest(session, key, 0, deadline, save))[0]


async def _read_newest(
    session: Session,
    key: m.Name,
    after: int,
    deadline: Deadline,
    read: Callable[[Version], Awaitable[T]],
) -> tuple[int, T]:
    """Wait for a version that is newer than `after`, and read it."""
    while True:
        async with _holding(session, key, after, deadline) as version:
            try:
                await _bring_near(session, version.locator, deadline)
                return version.number, await read(version)
            except ReleasedError:
                # A hold ends with its connection, and an overwrite may come before the next one.
                found = await session.registry.call(m.Lookup(key), deadline)
                if found is None or found.version <= version.number:
                    raise


@contextlib.asynccontextmanager
async def _holding(
    session: Session, key: m.Name, after: int, deadline: Deadline
) -> AsyncIterator[Version]:
    name, hold = key.name, session.new_hold()
    try:
        while True:
            found = await session.registry.call(m.Lookup(key, hold), deadline)
            if found and found.located is None:
                raise ConflictError(f"{name!r} is the name of a {found.kind}, not of a block")
            if found and found.located and found.version > after:
                break
            if found:
                session.unhold(hold)
                hold = session.new_hold()
            state = f"its newest version is {found.version}" if found else "it has not been put"
            state += f" in namespace {key.namespace!r}"
            if deadline.expired:
                raise DeadlineError(deadline.summary(state))
            deadline.report(state)
            await session.registry.call(m.AwaitName(key, after, wait_s=deadline.poll_s), deadline)
        session.keep(hold, found.collection)
        locator = Locator(session.registry, found.collection, f"block {name!r}")
        locator.learn(found.located)
        if loss := locator.loss():
            raise loss
        yield Version(session, locator, deadline, found.version)
    finally:
        session.unhold(hold)


async def _bring_near(session: Session, locator: Locator, deadline: Deadline) -> None:
    """Have a node on this host fetch the block, once for all of its readers, and pass it on."""
    host_id, locations = session.options.host_id, locator.locations
    is_here = any(n.info.host_id == host_id and n.state == "live" for n in locations.nodes)
    if is_here or locations.sizes[0] < config.MIN_BROADCAST_BYTES:
        return
    deadline.progress()
    request = m.Bring(locator.collection, host_id, is_first=True)
    while (located := await session.registry.call(request, deadline)) is None:
        if deadline.expired:
            return  # to read it directly, where progress can be seen
        deadline.report("a node on this host is fetching it, or waiting for its turn")
        request = m.Bring(locator.collection, host_id, is_first=False, wait_s=deadline.poll_s)
    locator.learn(located)


@contextlib.asynccontextmanager
async def _replacing(path: Path) -> AsyncIterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole, and else leaves no trace."""
    target = await in_thread(path.resolve)  # a link stays a link
    partial = target.with_name(f".shuffled-{secrets.token_hex(8)}.partial")

    def create() -> BinaryIO:
        if path.exists() and not path.is_file():
            raise FileExistsError(f"{path} is not a regular file: name a file to write")
        try:
            partial.touch(stat.S_IMODE(target.stat().st_mode) | 0o200 if target.exists() else 0o666)
            return partial.open("wb")
        except OSError as error:
            raise type(error)(error.errno, error.strerror, str(path)) from None

    def finish() -> None:
        file.flush()
        os.fsync(file.fileno())
        partial.replace(target)

    try:
        with create() as file:
            yield file
            await in_thread(finish)
    finally:
        partial.unlink(missing_ok=True)


def _with_huge_pages(data: Bytes) -> Bytes:
    """NumPy asks for them by itself; fresh `bytes` fill three times as fast with them too."""
    if len(data) >= 4 * config.MIB and hasattr(mmap, "MADV_HUGEPAGE"):
        skip = -data.ctypes.data % mmap.PAGESIZE
        start, size = ctypes.c_void_p(data.ctypes.data + skip), ctypes.c_size_t(len(data) - skip)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)
    return data
