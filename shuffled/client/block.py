"""Named blocks: values and files that are put under a name, in versions."""

import contextlib
import ctypes
import functools
import io
import mmap
import os
import secrets
import stat
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np

from shuffled.base.checks import check_int
from shuffled.base.deadline import Deadline
from shuffled.base.early import on_loop
from shuffled.base.errors import (
    TRANSIENT,
    CorruptionError,
    ReleasedError,
    SchemaError,
)
from shuffled.base.files import sync
from shuffled.base.tasks import in_thread, together
from shuffled.base.units import MIB
from shuffled.client.core.payloads import EncodedValue
from shuffled.client.core.reading import bring_near
from shuffled.client.core.session import Session
from shuffled.client.core.user_thread import user_thread
from shuffled.protocol import registry as m
from shuffled.protocol.codec import Request
from shuffled.protocol.common import Name, check_replicas, check_ttl
from shuffled.protocol.frames import CHUNK_BYTES, Buffer
from shuffled.protocol.kinds.block import (
    Abandon,
    AskAbout,
    BlockSpec,
    CopyLocation,
    HoldBlock,
    NewBlock,
    NewestBlock,
    Peek,
    SmallBlock,
)
from shuffled.protocol.node import ExtentList, Read
from shuffled.rows import ranges
from shuffled.rows.lanes import RUN_BYTES
from shuffled.rows.ranges import Bytes, Extents
from shuffled.rows.stored import values
from shuffled.rows.stored.outputs import OutputBuffers, digest_of
from shuffled.transfer.download import Downloader, read_shared
from shuffled.transfer.locations import Locator
from shuffled.transfer.prefetch import READ_STEP_BYTES
from shuffled.transfer.routes import Routes, cause_of

T = TypeVar("T")
OnProgress = Callable[[int, int], object]  # bytes done, bytes in all

MAX_VERSIONS_SEEN = 1024  # names for which a client remembers the version that it last read
_chance = secrets.SystemRandom()


def new_block(
    session: Session, name: str, overwrite: bool, replicas: int | None, ttl: float | None
) -> NewBlock:
    ttl_s = check_ttl(ttl)
    if ttl_s == 0:
        raise ValueError("a block's ttl counts from its put, so it must be more than 0")
    spec = BlockSpec(ttl_s=ttl_s, replicas=check_replicas(replicas))
    return NewBlock(session.name(name), spec, bool(overwrite))


async def put(
    session: Session,
    block: NewBlock,
    encode: Callable[[], Iterator[OutputBuffers]],
    can_replay: bool = True,
) -> int:
    deadline = session.deadline(f"putting block {block.name.name!r}")
    destination = m.Destination(secrets.token_bytes(16), 0, block=block)
    # All versions go to one node, which can then send the difference between two.
    turn = zlib.crc32(block.name.name.encode(errors="surrogatepass"))
    upload = session.upload(destination, turn, deadline)
    with user_thread() as thread:
        try:
            return await upload.run(EncodedValue(encode, thread, can_replay))
        except BaseException:
            session.tell(Abandon(block.name, destination.collection))
            raise


async def put_file(
    session: Session, block: NewBlock, path: Path, progress: OnProgress | None
) -> int:
    with await in_thread(path.open, "rb") as file:
        status = os.fstat(file.fileno())
        is_regular = stat.S_ISREG(status.st_mode)
        report_progress = session.reporter(m.Destination(b"", 0, block=block))

        def read() -> Iterator[memoryview]:
            if is_regular:
                file.seek(0)
            done_bytes = 0
            while data := file.read(RUN_BYTES) if is_regular else _read_pipe(file, report_progress):
                yield memoryview(data)
                done_bytes += len(data)
                if progress:
                    progress(done_bytes, max(done_bytes, status.st_size))
            if is_regular and status.st_size and done_bytes != status.st_size:
                raise OSError(f"{path} changed its size while it was being read")

        return await put(session, block, lambda: values.write_raw(read()), is_regular)


def _read_pipe(pipe: io.BufferedReader, report_progress: Callable[[], None]) -> bytes:
    """Read a chunk, and count every byte that trickles in as progress."""
    data = bytearray()
    while more := pipe.read1(CHUNK_BYTES - len(data)):
        data += more
        report_progress()
    return bytes(data)


class HeldBlock(NamedTuple):
    """This class reads one version of a block, which no overwrite takes away while it is held."""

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
        await Downloader(self.session.routes, self.locator).fetch(extents, into, self.deadline)

    async def value(self) -> Any:
        if self.is_raw:
            # A BytesIO hands over its bytes without a copy, once no view of them is left.
            holder = io.BytesIO(bytes(self.size_bytes))
            await self.read(0, _with_huge_pages(np.frombuffer(holder.getbuffer(), np.uint8)))
            return holder.getvalue()
        await self.read(0, data := ranges.allocate(self.size_bytes))
        footer_bytes = int(self.locator.locations.footers[0])
        if self.size_bytes < CHUNK_BYTES:
            return values.read_value(data, footer_bytes)
        return await in_thread(values.read_value, data, footer_bytes)

    async def save(self, path: Path, progress: OnProgress | None) -> None:
        async with _replacing(path) as file:
            if not self.is_raw:
                raise SchemaError(f"{self.locator.label} is a Python value, not a file: use get")
            await self._copy_to(file, progress)

    async def _copy_to(self, file: BinaryIO, progress: OnProgress | None) -> None:
        size_bytes, step = self.size_bytes, READ_STEP_BYTES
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


class _Hold(NamedTuple):
    """This is a hold that the registry has granted, and that must be given to `_holding`."""

    number: int
    found: NewestBlock


async def get(
    session: Session, name: str, after: int | None, timeout: float | None
) -> tuple[int, Any]:
    """A small block gets one attempt without a hold, and mostly comes with the first answer."""
    key, deadline = session.name(name), session.deadline(f"getting block {name!r}", timeout)
    after = 0 if after is None else check_int(after, "after", 0, 2**63)
    newer: SmallBlock | _Hold
    if isinstance(peeked := await session.shortcuts.ask_registry(Peek(key, after)), SmallBlock):
        newer = peeked
    else:
        await on_loop()
        ask = functools.partial(Peek, key, after)
        newer = await _await_newer(session, key, after, deadline, ask)
    if isinstance(newer, _Hold):
        return await _read_newest(session, key, after, deadline, HeldBlock.value, newer)
    try:
        data = await _read_small(session, newer, deadline)
    except TRANSIENT as error:  # its node has failed, or the copy was taken away
        await on_loop()
        session.registry.count_retry(cause_of(error))
        if await session.registry.call(m.Lookup(key), deadline) is None:
            raise ReleasedError(f"block {name!r} was deleted, or has expired") from None
        return await _read_newest(session, key, after, deadline, HeldBlock.value)
    _remember(session, key, newer.version, newer.collection)
    if newer.meta == values.RAW:
        return newer.version, bytes(data)
    (aligned := ranges.allocate(len(data))).data[:] = data
    return newer.version, values.read_value(aligned, newer.footer_bytes)


async def _read_small(session: Session, small: SmallBlock, deadline: Deadline) -> Buffer:
    if small.content is None:
        await on_loop()
        return await _fetch_small(session.routes, small, deadline)
    if digest_of(small.content, [small.meta]) != small.digest:
        raise CorruptionError("the registry's copy of a block failed its digest")
    session.counters.bytes_received += small.size_bytes
    session.counters.wire_bytes_received += small.size_bytes
    return small.content


async def _fetch_small(routes: Routes, small: SmallBlock, deadline: Deadline) -> memoryview:
    # Chance decides among equals, which spreads the load.
    copy, *others = small.copies
    if others:
        copy = min(small.copies, key=lambda each: (routes.distance(each.node), _chance.random()))
    data = memoryview(bytearray(small.size_bytes))
    if small.size_bytes and not await _read_small_shared(routes, copy, data, deadline):
        extents = ExtentList.one(copy.copy_id, 0, small.size_bytes)
        async with (
            routes.fetches,
            routes.connection(copy.node, deadline.peer_timeout_s) as connection,
        ):
            await connection.request(Read(copy.node.incarnation, extents, routes.compression))
            await connection.receive_chunk([data])
    return data


async def _read_small_shared(
    routes: Routes, copy: CopyLocation, into: memoryview, deadline: Deadline
) -> bool:
    if not routes.is_near(copy.node):
        return False
    extents, target = Extents.of(copy.copy_id, 0, len(into)), np.frombuffer(into, np.uint8)
    if (arena := routes.arena_of(copy.node)) and (known := arena.places.get(copy.copy_id)):
        return await arena.read([known], extents, target)
    is_left = await read_shared(routes, copy.node, extents, target, deadline)
    return is_left is not None and not is_left[0]


async def get_file(
    session: Session, name: str, path: Path, timeout: float | None, progress: OnProgress | None
) -> int:
    key, deadline = session.name(name), session.deadline(f"getting block {name!r}", timeout)
    save = functools.partial(HeldBlock.save, path=path, progress=progress)
    return (await _read_newest(session, key, 0, deadline, save))[0]


async def _read_newest(
    session: Session,
    key: Name,
    after: int,
    deadline: Deadline,
    read: Callable[[HeldBlock], Awaitable[T]],
    first: _Hold | None = None,
) -> tuple[int, T]:
    """Read the version that is held `first`, or else wait for one that is newer than `after`."""
    ask = functools.partial(HoldBlock, key)
    while True:
        hold, first = first or await _await_newer(session, key, after, deadline, ask), None
        assert isinstance(hold, _Hold)
        with _holding(session, key, hold, deadline) as version:
            try:
                await bring_near(session, version.locator, deadline)
                value = await read(version)
                _remember(session, key, version.number, version.locator.collection)
                return version.number, value
            except ReleasedError:
                # A hold ends with its connection, and an overwrite may come before the next one.
                # A version that is lost before it is on disk gives way to an earlier one.
                found = await session.registry.call(m.Lookup(key), deadline)
                if found is None or found.version == version.number:
                    raise


async def _await_newer(
    session: Session,
    key: Name,
    after: int,
    deadline: Deadline,
    ask: Callable[[int], Request[Any]],
) -> SmallBlock | _Hold:
    """Wait for a version that is newer than `after`. `ask` makes the request for a hold."""
    while True:
        with session.taking_hold() as hold:
            found: SmallBlock | NewestBlock | None
            found = await session.registry.call(ask(hold), deadline)
        if isinstance(found, SmallBlock):
            return found
        if found and (found.version > after or _is_recount(session, key, after, found)):
            return _Hold(hold, found)
        if found:
            session.unhold(hold)
        newest = found.version if found else 0
        if deadline.expired or deadline.report_due:
            await _check_wait(session, key, after, newest, deadline)
        await session.registry.call(m.AwaitName(key, newest, wait_s=deadline.poll_s), deadline)


@contextlib.contextmanager
def _holding(session: Session, key: Name, hold: _Hold, deadline: Deadline) -> Iterator[HeldBlock]:
    try:
        session.keep(hold.number, hold.found.collection)
        locator = Locator(session.registry, hold.found.collection, f"block {key.name!r}")
        locator.learn(hold.found.located)
        if loss := locator.loss():
            raise loss
        yield HeldBlock(session, locator, deadline, hold.found.version)
    finally:
        session.unhold(hold.number)


def _remember(session: Session, key: Name, version: int, collection: bytes) -> None:
    session.versions_seen.pop(key, None)
    session.versions_seen[key] = version, collection
    if len(session.versions_seen) > MAX_VERSIONS_SEEN:
        session.versions_seen.popitem(last=False)


def _is_recount(session: Session, key: Name, after: int, found: NewestBlock) -> bool:
    """Tell whether the value is newer than `after`, though the registry has counted anew."""
    version, collection = session.versions_seen.get(key, (None, b""))
    return version == after and (found.version < after or collection != found.collection)


async def _check_wait(
    session: Session, key: Name, after: int, newest: int, deadline: Deadline
) -> None:
    """Report why there is no value to read, or give up. A put under way counts as progress."""
    news = await session.registry.call(AskAbout(key), deadline)
    if news.writer_idle_s is not None:
        deadline.progress(news.writer_idle_s)
    state = f"its newest version is {newest}" if newest else news.fate or "it has not been put"
    recount = (
        f"if you have read version {after} before, the registry has forgotten the name since, "
        "and counts from 1 again: leave out after"
    )
    deadline.check(f"{state} in namespace {key.namespace!r}", recount if newest < after else "")


@contextlib.asynccontextmanager
async def _replacing(path: Path) -> AsyncIterator[BinaryIO]:
    """Open a file that takes the place of `path` once it is whole, and else leaves no trace."""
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
        sync(file)
        partial.replace(target)

    try:
        with create() as file:
            yield file
            await in_thread(finish)
    finally:
        partial.unlink(missing_ok=True)


def _with_huge_pages(data: Bytes) -> Bytes:
    """NumPy asks for them by itself; fresh `bytes` fill three times as fast with them too."""
    if len(data) >= 4 * MIB and hasattr(mmap, "MADV_HUGEPAGE"):
        skip = -data.ctypes.data % mmap.PAGESIZE
        start, size = ctypes.c_void_p(data.ctypes.data + skip), ctypes.c_size_t(len(data) - skip)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)
    return data
