"""Taking the answer to a `Read` off its connection, into the places where it belongs."""

from collections.abc import Callable, Sequence

import numpy as np

from shuffled.base.units import KIB
from shuffled.net.connection import Connection
from shuffled.protocol import frames
from shuffled.protocol.frames import Buffer
from shuffled.protocol.node import MAX_EXTENTS, ExtentList, Read
from shuffled.rows import checksums, ranges
from shuffled.rows.checksums import PageSums
from shuffled.rows.ranges import Bytes, Extents
from shuffled.rows.scatter import Scatter, Target

MIN_RECEIVE_BYTES = 32 * KIB  # for shorter pieces, a copy of the chunk is cheaper than a read each


def extent_list(extents: Extents) -> ExtentList:
    """Pack extents for a request. `extents.output` has copy ids.

    Extents that follow each other become one, unless few do: rows of one size gather faster.
    """
    firsts = extents.range_starts() if len(extents) > 2 else None
    if firsts is None or len(extents) <= min(2 * len(firsts), MAX_EXTENTS):
        return ExtentList.of(extents.output, extents.offset, extents.length)
    lengths = np.add.reduceat(extents.length, firsts)
    return ExtentList.of(extents.output[firsts], extents.offset[firsts], lengths)


async def receive(
    connection: Connection,
    request: Read,
    extents: Extents,
    into: Target,
    done: Callable[[int], None],
    sums: PageSums | None = None,
) -> None:
    """Put each byte in its place. One pass over a chunk verifies it, and copies or sums it too."""
    buffer, scratch = None if isinstance(into, Scatter) else into, np.empty(0, np.uint8)

    def take_in(_: Sequence[Buffer]) -> int:
        if page_sums:
            return page_sums.add(0, views)
        if buffer is not None and direct:
            return checksums.of_extents(buffer, chunk.target, chunk)
        return checksums.of_extents(scratch, ranges.offsets_of(chunk.length)[:-1], chunk, into)

    for chunk in extents.cut(request.chunk_bytes):
        size_bytes, direct = chunk.size_bytes, None if buffer is None else _views(chunk, buffer)
        if not direct and len(scratch) < size_bytes:
            scratch = ranges.allocate(size_bytes)
        views = direct or [scratch.data[:size_bytes]]
        # A chunk that fails must leave no trace in the sums.
        page_sums = sums and PageSums.blank(chunk.offset.item(), size_bytes)
        await connection.receive_chunk(views, take_in if request.end_to_end else frames.xxh3)
        if not request.end_to_end:
            take_in(views)
        if sums and page_sums:
            sums.include(page_sums)
        done(size_bytes)


def _views(chunk: Extents, buffer: Bytes) -> list[memoryview] | None:
    """Return the places of a chunk's bytes, if they are long enough to receive them there."""
    (to, lengths), memory = chunk.places(), buffer.data
    if len(to) > 4 + chunk.size_bytes // MIN_RECEIVE_BYTES:
        return None
    return [memory[at : at + size] for at, size in zip(to.tolist(), lengths.tolist(), strict=True)]
