"""Verified reads of a node's segments, which lie in its memory or in files.

A segment is a range of a copy's bytes, followed by the stored sum of each page that it touches.
"""

import os
from typing import Any

import cython
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import INT64_MAX, int64_t, uint8_t, uint64_t
from cython.cimports.libc.stdio import snprintf
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.posix import fcntl, uio, unistd
from cython.cimports.shuffled.rows.kernels import machine

from shuffled.rows.kernels.arrays import (
    CACHE_LINE_BYTES,
    READ,
    Array,
    as_bytes,
    as_rows,
    as_totals,
    as_words,
    begin_loop,
    end_loop,
    holds,
    load_word,
    row_at,
    set_word,
    word_at,
)
from shuffled.rows.kernels.checksums import PAGE_BYTES, page_count, sum_bytes
from shuffled.rows.kernels.targets import Target, as_target, copy_and_sum
from shuffled.rows.kernels.types import Bytes, Ints, Words

# This many pages are read from a file at once, and summed while they are still in the cache.
_PAGES_PER_READ = cython.declare(cython.const[uint64_t], 512)

# A `SegmentRow` is a row of the table of segments. `start` is a position in the copy. `base` is a
# place in the memory, or if it is negative the complement of the number that names a file.
SegmentRow: Any = cython.struct(copy=uint64_t, start=uint64_t, size=uint64_t, base=int64_t)

# A `SegmentRange` is a range of one segment. It begins at `position` in the copy, and at `skip` in
# the segment. `before` and `after` count the other bytes of the segment that share its pages. The
# sums of those pages begin at `sums_at` in the segment.
SegmentRange: Any = cython.struct(
    position=uint64_t,
    skip=uint64_t,
    length=uint64_t,
    before=uint64_t,
    after=uint64_t,
    pages=uint64_t,
    sums_at=uint64_t,
)

# A `SegmentReader` is the state of one call. `segment` is the current segment, and `file` is its
# open file or -1. `error` is the errno of a failed read. `copied` and `stored` are the two totals.
# Ranges in memory that follow each other form a run, whose stored sums are added all at once.
SegmentReader: Any = cython.struct(
    memory=Array,
    segments=Array,
    folder=cython.p_const_char,
    segment=SegmentRow,
    file=cython.int,
    error=cython.int,
    verifies=cython.bint,
    copied=uint64_t,
    stored=uint64_t,
    run_start=uint64_t,
    run_end=uint64_t,
)

# `WantedRanges` holds the ranges that a call asks for, and their places `to` in its target.
WantedRanges: Any = cython.struct(copies=Array, positions=Array, lengths=Array, to=Array)


def read_stored(
    totals: Words,
    target: Bytes,
    to: Ints,
    memory: Bytes,
    folder: bytes,
    segments: Bytes,
    copies: Ints,
    positions: Ints,
    lengths: Ints,
    verify: cython.bint,
    *scatter: Ints | Bytes,
) -> None:
    """Copy ranges out of segments, to the `scatter` or else to `target` unless that is empty.

    The totals are the checksum of what was copied, which is 0 without `verify`, and the checksum
    that the segments have stored for it. Each row of `segments` is a `SegmentRow`, and the rows are
    sorted. The files are in `folder`, which is empty if there are none. A scatter needs `verify`,
    and cannot be read from files.
    """
    results = as_totals(totals)
    into = cython.declare(Target)
    _lanes = as_target(cython.address(into), target, scatter)
    wanted = cython.declare(WantedRanges)
    wanted.copies, wanted.positions = as_words(copies, READ), as_words(positions, READ)
    wanted.lengths, wanted.to = as_words(lengths, READ), as_words(to, READ)
    reader = cython.declare(SegmentReader)
    memset(cython.address(reader), 0, cython.sizeof(reader))
    reader.memory, reader.segments = as_bytes(memory, READ), as_rows(segments, READ)
    reader.folder, reader.file, reader.verifies = folder, -1, verify

    # Even a short read can wait for the disk.
    thread = machine.PyEval_SaveThread() if reader.folder[0] else begin_loop(into.buffer)
    is_sound = _read_stored(cython.address(reader), cython.address(into), wanted)
    end_loop(thread, is_sound or reader.error != 0)
    if reader.error:
        raise OSError(reader.error, os.strerror(reader.error))
    set_word(results, 0, reader.copied)
    set_word(results, 1, reader.stored)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _read_stored(
    reader: cython.pointer[SegmentReader], target: cython.pointer[Target], wanted: WantedRanges
) -> cython.bint:
    count = wanted.lengths.rows
    if wanted.copies.rows != count or wanted.positions.rows != count or wanted.to.rows != count:
        return False
    if reader.segments.width != cython.sizeof(SegmentRow):
        return False
    if target.lane_count and (reader.folder[0] or not reader.verifies):
        return False
    is_sound: cython.bint = True
    if reader.folder[0] and count > 1:
        is_sound = _visit_ranges(reader, target, wanted, True)
    if is_sound:
        is_sound = _visit_ranges(reader, target, wanted, False)
    _leave_segment(reader)
    machine.finish_streaming()
    return is_sound


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _visit_ranges(
    reader: cython.pointer[SegmentReader],
    target: cython.pointer[Target],
    wanted: WantedRanges,
    only_announce: cython.bint,
) -> cython.bint:
    """Cut the wanted ranges at the ends of segments, and read or only announce each result."""
    for i in range(wanted.lengths.rows):
        copy, position = word_at(wanted.copies, i), word_at(wanted.positions, i)
        left, place = word_at(wanted.lengths, i), word_at(wanted.to, i)

        # The processor cannot foresee a jump to a distant range.
        ahead = min(i + 2, wanted.lengths.rows - 1)
        later = word_at(wanted.positions, ahead)
        is_distant: cython.bint = reader.file < 0 and later - position > 4 * PAGE_BYTES
        if is_distant and _covers(reader.segment, word_at(wanted.copies, ahead), later):
            _announce(reader, _range_of(reader.segment, later, word_at(wanted.lengths, ahead)))

        while left:
            is_covered: cython.bint = _covers(reader.segment, copy, position)
            if not is_covered and not _find_segment(reader, copy, position):
                return False
            found = _range_of(reader.segment, position, left)
            if target.buffer.rows and not holds(target.buffer, place, found.length):
                return False
            if only_announce:
                _announce(reader, found)
            elif reader.file < 0:
                if not _read_memory(reader, found, target, place):
                    return False
            else:
                into = target.buffer.data + place if target.buffer.rows else cython.NULL
                if not _read_file(reader, found, into):
                    return False
            position += found.length
            place += found.length
            left -= found.length
    return True


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _covers(segment: SegmentRow, copy: uint64_t, position: uint64_t) -> cython.bint:
    return segment.copy == copy and position - segment.start < segment.size


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _sums_offset(segment: SegmentRow) -> uint64_t:
    return (segment.size + 7) // 8 * 8


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _range_of(segment: SegmentRow, position: uint64_t, most: uint64_t) -> SegmentRange:
    """Return as many bytes from `position` on as one read can take, up to `most`."""
    if segment.base < 0:
        most = min(most, _PAGES_PER_READ * PAGE_BYTES - position % PAGE_BYTES)
    skip = position - segment.start
    length = min(most, segment.size - skip)
    return SegmentRange(
        position=position,
        skip=skip,
        length=length,
        before=min(position % PAGE_BYTES, skip),
        after=min(-(position + length) % PAGE_BYTES, segment.size - skip - length),
        pages=page_count(position, length),
        sums_at=_sums_offset(segment) + 8 * (position // PAGE_BYTES - segment.start // PAGE_BYTES),
    )


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _find_segment(
    reader: cython.pointer[SegmentReader], copy: uint64_t, position: uint64_t
) -> cython.bint:
    """Search for the segment that covers this position, and make it the current one."""
    segment = cython.declare(SegmentRow)
    low: uint64_t = 0
    high = reader.segments.rows
    while low < high:
        middle = (low + high) // 2
        memcpy(cython.address(segment), row_at(reader.segments, middle), cython.sizeof(segment))
        if _covers(segment, copy, position):
            _leave_segment(reader)
            return _enter_segment(reader, segment)
        if segment.copy < copy or (segment.copy == copy and segment.start < position):
            low = middle + 1
        else:
            high = middle
    return False


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _enter_segment(reader: cython.pointer[SegmentReader], segment: SegmentRow) -> cython.bint:
    """Check that the segment and its sums lie within the memory, or else open its file."""
    if segment.start | segment.size > cython.cast(uint64_t, INT64_MAX):
        return False  # Its positions would wrap around.
    reader.segment = segment
    if segment.base >= 0:
        sums_bytes = 8 * page_count(segment.start, segment.size)
        return holds(reader.memory, segment.base, _sums_offset(segment) + sums_bytes)
    if not reader.folder[0]:
        return False
    path = cython.declare(cython.char[4096])
    number: cython.longlong = ~segment.base
    if snprintf(path, 4096, b"%s/%lld", reader.folder, number) >= 4096:
        reader.error = errno.ENAMETOOLONG
        return False
    reader.file = fcntl.open(path, fcntl.O_RDONLY | fcntl.O_CLOEXEC)
    if reader.file < 0:
        reader.error = errno.errno
    return reader.file >= 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _leave_segment(reader: cython.pointer[SegmentReader]) -> cython.void:
    _end_run(reader)
    if reader.file >= 0:
        unistd.close(reader.file)
        reader.file = -1


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _announce(reader: cython.pointer[SegmentReader], found: SegmentRange) -> cython.void:
    """Have the processor or the disk begin on a range, as both do many reads at once faster."""
    if reader.segment.base >= 0:
        start = reader.memory.data + reader.segment.base
        first_page = start + found.skip - found.before
        for line in range(min(found.pages * PAGE_BYTES, 4 * PAGE_BYTES) // CACHE_LINE_BYTES):
            machine.prefetch(first_page + line * CACHE_LINE_BYTES)
        machine.prefetch(start + found.sums_at)
    else:
        machine.read_ahead(reader.file, found.skip, found.length)
        machine.read_ahead(reader.file, found.sums_at, 8 * found.pages)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _read_memory(
    reader: cython.pointer[SegmentReader],
    found: SegmentRange,
    target: cython.pointer[Target],
    place: uint64_t,
) -> cython.bint:
    if found.position != reader.run_end:
        _end_run(reader)
        reader.run_start = found.position
    reader.run_end = found.position + found.length
    data = reader.memory.data + reader.segment.base + found.skip
    if target.buffer.rows and reader.verifies:
        total = cython.address(reader.copied)
        return copy_and_sum(target, place, data, found.position, found.length, total)
    if target.buffer.rows:
        memcpy(target.buffer.data + place, data, found.length)
    return True


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _end_run(reader: cython.pointer[SegmentReader]) -> cython.void:
    if reader.run_start == reader.run_end:
        return
    run = _range_of(reader.segment, reader.run_start, reader.run_end - reader.run_start)
    start = reader.memory.data + reader.segment.base
    data = start + run.skip
    _add_stored(reader, run, start + run.sums_at, data - run.before, data + run.length)
    reader.run_start = reader.run_end


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _read_file(
    reader: cython.pointer[SegmentReader], found: SegmentRange, into: cython.p_uchar
) -> cython.bint:
    before = cython.declare(uint8_t[512])  # These two have room for a page.
    after = cython.declare(uint8_t[512])
    sums = cython.declare(uint8_t[4096])  # This has room for the sums of `_PAGES_PER_READ`.
    buffers = cython.declare(uio.iovec[4])
    buffers[0].iov_base, buffers[0].iov_len = before, found.before
    buffers[1].iov_base, buffers[1].iov_len = into, found.length
    buffers[2].iov_base, buffers[2].iov_len = after, found.after
    buffers[3].iov_base, buffers[3].iov_len = sums, 8 * found.pages
    size, start = found.before + found.length + found.after, found.skip - found.before
    if into:
        if not _read_exactly(reader, buffers, 3, size, start):
            return False
    else:
        if found.before and not _read_exactly(reader, buffers, 1, found.before, start):
            return False
        end = found.skip + found.length
        if found.after and not _read_exactly(reader, buffers + 2, 1, found.after, end):
            return False
    if not _read_exactly(reader, buffers + 3, 1, 8 * found.pages, found.sums_at):
        return False
    if into and reader.verifies:
        reader.copied += sum_bytes(into, found.position, found.length, cython.NULL, cython.NULL)
    _add_stored(reader, found, sums, before, after)
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _read_exactly(
    reader: cython.pointer[SegmentReader],
    buffers: cython.pointer[uio.iovec],
    count: cython.int,
    size: uint64_t,
    at: uint64_t,
) -> cython.bint:
    """Fill `count` buffers, which have `size` bytes in all, from the place `at` in the file."""
    done = uio.preadv(reader.file, buffers, count, at)
    while done < 0 and errno.errno == errno.EINTR:
        done = uio.preadv(reader.file, buffers, count, at)
    if done < 0:
        reader.error = errno.errno
    elif cython.cast(uint64_t, done) != size:
        reader.error = errno.ENODATA
    return reader.error == 0


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _add_stored(
    reader: cython.pointer[SegmentReader],
    found: SegmentRange,
    sums: cython.p_uchar,
    before: cython.p_uchar,
    after: cython.p_uchar,
) -> cython.void:
    """Add the stored sums of a range's pages, less the bytes before and after the range."""
    total: uint64_t = 0
    for page in range(found.pages):
        total += load_word(sums + 8 * page) - reader.segment.copy  # Each has the copy's id added.
    start, end = found.position, found.position + found.length
    total -= sum_bytes(before, start - found.before, found.before, cython.NULL, cython.NULL)
    total -= sum_bytes(after, end, found.after, cython.NULL, cython.NULL)
    reader.stored += total
