"""The kernels in NumPy. Each fills its first argument.

Rows are two-dimensional arrays of bytes, with any distance from one row to the next. The caller
keeps positions in range.
"""

import bisect
import codecs
import errno
import io
import itertools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Ints = NDArray[np.int64]
Words = NDArray[np.uint64]
PartitionIds = NDArray[np.unsignedinteger[Any]]

GAMMA = np.uint64(0x9E37_79B9_7F4A_7C15)

_CACHED_ROWS = 1 << 15
_LONG_BYTES = 2048  # from here on, the copy costs more than the Python around it
_WORTH_A_GROUP = 24
_LINES_BYTES = 1 << 20  # bounds the Python objects that short lines make

PAGE_BYTES = 512
_PAGES_AT_ONCE = 512
_IN_PLACE_BYTES = 256 << 10  # a range this long is worth calls of its own, which copy nothing


def mix(words: Words, scratch: Words | None = None) -> Words:
    """SplitMix64's finaliser, in place. No two words give the same result."""
    words ^= np.right_shift(words, np.uint64(30), out=scratch)
    words *= np.uint64(0xBF58_476D_1CE4_E5B9)
    words ^= np.right_shift(words, np.uint64(27), out=scratch)
    words *= np.uint64(0x94D0_49BB_1331_11EB)
    words ^= np.right_shift(words, np.uint64(31), out=scratch)
    return words


def _windows(data: Bytes, width: int) -> Bytes:
    """Rows that overlap: one begins at every byte."""
    return np.ndarray((max(len(data) - width + 1, 0), width), np.uint8, data, strides=(1, 1))


def hash_words(ids: PartitionIds, words: Words, partitions: int) -> None:
    # Made once: under MALLOC_TRIM_THRESHOLD_, which Dask sets, each new array is faulted in.
    buffers = np.empty((2, min(len(ids), _CACHED_ROWS)), np.uint64)
    for start in range(0, len(ids), _CACHED_ROWS):  # each pass over a slice finds it in the cache
        rows = slice(start, start + _CACHED_ROWS)
        hashed, scratch = buffers[:, : len(ids) - start]
        mix(np.add(words[rows], GAMMA, out=hashed), scratch)
        hashed >>= np.uint64(32)
        hashed *= np.uint64(partitions)
        hashed >>= np.uint64(32)
        ids[rows] = hashed


def hash_strings(words: Words, data: Bytes, offsets: Ints) -> None:
    """A sum over each string's words, so that NumPy can hash all strings at once."""
    lengths = np.diff(offsets)
    counts = (lengths + 7) // 8
    ends = counts.cumsum()
    numbers = np.arange(counts.sum()) - np.repeat(ends - counts, counts)
    padded = np.concatenate([data, np.zeros(8, np.uint8)])
    at = np.repeat(offsets[:-1], counts) + 8 * numbers
    parts = _windows(padded, 8).view("<u8")[at, 0].astype(np.uint64, copy=False)
    spare_bits = (8 * (-lengths % 8)).view(np.uint64)
    parts[ends[counts > 0] - 1] &= ~np.uint64(0) >> spare_bits[counts > 0]
    parts += (numbers + 1).view(np.uint64) * GAMMA
    sums = np.append(np.uint64(0), mix(parts).cumsum())
    words[:] = mix(sums[ends] - sums[ends - counts] + lengths.view(np.uint64))


def add_up(offsets: Ints, lengths: Ints | NDArray[np.uint32]) -> None:
    offsets[0], offsets[1:] = 0, lengths
    offsets.cumsum(out=offsets)


def rank(places: Ints, firsts: Ints, ids: PartitionIds) -> None:
    """Each row's place after a stable sort by id. Also fills `firsts`, where each id begins."""
    places[np.argsort(ids, kind="stable")] = np.arange(len(ids))
    firsts[0], firsts[1:] = 0, np.bincount(ids, minlength=len(firsts) - 1).cumsum()


def take(target: Bytes, source: Bytes, at: Ints) -> None:
    """`target[:] = source[at]`"""
    source.take(at, axis=0, out=target, mode="clip")  # faster than the checked mode


def scatter(target: Bytes, source: Bytes, to: Ints) -> None:
    """`target[to] = source`"""
    if source.size:
        _as_items(target)[to] = _as_items(source)


def copy_ranges(target: Bytes, to: Ints, source: Bytes, at: Ints, lengths: Ints) -> None:
    """`target[to:to + length] = source[at:at + length]`, for each range."""

    def copy_together(which: slice | Ints, length: int) -> None:
        taken = _as_items(_windows(source, length))[at[which]]
        _as_items(_windows(target, length))[to[which]] = taken

    if len(lengths) >= _WORTH_A_GROUP:
        if 0 < lengths[0] < _LONG_BYTES and (lengths == lengths[0]).all():
            copy_together(slice(None), int(lengths[0]))
            return
        keys = np.minimum(lengths, _LONG_BYTES).astype(np.uint16)
        order = np.argsort(keys, kind="stable")
        counts = np.bincount(keys, minlength=_LONG_BYTES + 1)
        ends = counts.cumsum()
        grouped = counts >= _WORTH_A_GROUP
        grouped[_LONG_BYTES] = False
        for length in np.flatnonzero(grouped).tolist():
            if length:
                copy_together(order[ends[length] - counts[length] : ends[length]], length)
        rest = np.flatnonzero(~grouped[keys])
        to, at, lengths = to[rest], at[rest], lengths[rest]
    into, out_of = target.data, source.data
    for t, a, length in zip(to.tolist(), at.tolist(), lengths.tolist(), strict=True):
        into[t : t + length] = out_of[a : a + length]


def deal(
    target: Bytes,
    firsts: Ints,
    scratch: Ints,
    source: Bytes,
    offsets: Ints,
    ids: PartitionIds,
    width: int,
) -> None:
    """Ranges of items of `width` bytes, which lie end to end, in a stable order by their ids.

    Also fills `firsts`, the item at which each id begins. `scratch` is as long as `firsts`.
    """
    order, lengths = np.argsort(ids, kind="stable"), np.diff(offsets)
    add_up(to := np.empty_like(offsets), lengths[order])
    firsts[0], firsts[1:] = 0, to[np.bincount(ids, minlength=len(firsts) - 1).cumsum()]
    copy_ranges(target, to[:-1] * width, source, offsets[order] * width, lengths[order] * width)


def _as_items(rows: Bytes) -> NDArray[np.void]:
    """NumPy copies a row much faster as one item than as bytes."""
    return rows.view(f"V{rows.shape[1]}")[:, 0]


# Checksums. `rows/checksums.py` explains them. `totals` are two words for the results.

_WORD_FACTORS = mix(np.arange(1, PAGE_BYTES // 4 + 1, dtype=np.uint64) * GAMMA) >> np.uint64(32)
_WORD_FACTORS |= np.uint64(1)


def _page_sums(pages: Bytes, numbers: Ints) -> Words:
    sums: Words = np.einsum("pw,w->p", pages.view("<u4"), _WORD_FACTORS)  # faster than `@`
    return sums * (mix(numbers.view(np.uint64) + GAMMA) | np.uint64(1))


def _sums_in_place(data: Bytes, position: int) -> Words:
    """For each page that `data` touches. Only the two pages at its ends are copied."""
    head = min(-position % PAGE_BYTES, len(data))
    count, tail = divmod(len(data) - head, PAGE_BYTES)
    edges = np.zeros((2, PAGE_BYTES), np.uint8)
    edges[0, position % PAGE_BYTES :][:head] = data[:head]
    edges[1, :tail] = data[len(data) - tail :]
    numbers = np.arange(-1, count + 1) + (position + PAGE_BYTES - 1) // PAGE_BYTES
    body = _page_sums(data[head : len(data) - tail].reshape(-1, PAGE_BYTES), numbers[1:-1])
    ends = _page_sums(edges, numbers[[0, -1]])
    return np.concatenate([ends[: bool(head)], body, ends[1 : 1 + bool(tail)]])


def _count_up(counts: Ints) -> tuple[Ints, Ints]:
    """For each of `sum(counts)` items, the count that it belongs to and its number within that."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def _page_counts(positions: Ints, lengths: Ints) -> Ints:
    return np.where(lengths > 0, (positions % PAGE_BYTES + lengths - 1) // PAGE_BYTES + 1, 0)


def _sums_by_page(data: Bytes, at: Ints, positions: Ints, lengths: Ints) -> Iterator[Words]:
    """For each page that each range touches. The ranges are copied into pages of zeros."""
    counts = _page_counts(positions, lengths)
    owners, numbers = _count_up(counts)
    numbers += positions[owners] // PAGE_BYTES
    for first in range(0, len(owners), _PAGES_AT_ONCE):
        some = slice(first, first + _PAGES_AT_ONCE)
        slots = np.flatnonzero(np.diff(owners[some], prepend=-1))
        ranges, page_starts = owners[some][slots], numbers[some][slots] * PAGE_BYTES
        pages = np.zeros((len(owners[some]), PAGE_BYTES), np.uint8)
        starts = np.maximum(positions[ranges], page_starts)
        to = slots * PAGE_BYTES + starts - page_starts
        sizes = np.minimum(positions[ranges] + lengths[ranges] - starts, pages.size - to)
        copy_ranges(pages.reshape(-1), to, data, at[ranges] + starts - positions[ranges], sizes)
        yield _page_sums(pages, numbers[some])


def sum_pages(totals: Words, data: Bytes, sums: Words, copy: Bytes, position: int) -> None:
    """Sum `data`, which lies at `position` in its output, and add each page's share to `sums`.

    Unless `copy` is empty, it is filled with the data.
    """
    if len(copy):
        copy[:] = data
    shares = _sums_in_place(data, position)
    sums[: len(shares)] += shares
    totals[0] = shares.sum()


def sum_ranges(totals: Words, data: Bytes, at: Ints, positions: Ints, lengths: Ints) -> None:
    """Sum the ranges of `data` that begin at `at`, and at `positions` in their outputs."""
    long = lengths >= _IN_PLACE_BYTES
    ranges = zip(at[long].tolist(), positions[long].tolist(), lengths[long].tolist(), strict=True)
    parts = itertools.chain(
        (_sums_in_place(data[a : a + length], position) for a, position, length in ranges),
        _sums_by_page(data, at[~long], positions[~long], lengths[~long]),
    )
    totals[0] = sum(int(part.sum()) for part in parts) % 2**64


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
) -> None:
    """Copy ranges out of segments, unless `target` is empty.

    The totals are the sum of what was copied, and the sum that the segments have stored for it.
    A row of `segments` is four words: a copy's id, a position in it, a size, and a place in
    `memory`. A negative place is the complement of the number that names a file in `folder`. The
    rows are sorted.
    """
    ids, starts, sizes, bases = segments.view(np.int64).T
    # On one line for all copies, a search finds the segment of any position.
    distinct, ranks = np.unique(ids, return_inverse=True)
    span = int((starts + sizes).max(initial=0)) + 1
    on_line, wanted = ranks * span + starts, distinct.searchsorted(copies) * span + positions
    first = on_line.searchsorted(wanted, "right") - 1
    counts = np.where(lengths > 0, on_line.searchsorted(wanted + lengths) - first, 0)
    owners, steps = _count_up(counts)
    segment = first[owners] + steps
    begins = np.maximum(positions[owners], starts[segment])
    ends = np.minimum((positions + lengths)[owners], (starts + sizes)[segment])
    if (ids[segment] != copies[owners]).any() or (ends - begins).sum() != lengths.sum():
        raise IndexError("a position lies outside its array")
    skips, into = begins - starts[segment], to[owners] + begins - positions[owners]
    bases, sizes, lengths = bases[segment], sizes[segment], ends - begins
    before = np.minimum(begins % PAGE_BYTES, skips)
    after = np.minimum(-ends % PAGE_BYTES, sizes - skips - lengths)
    sums_at = (sizes + 7) // 8 * 8 + 8 * (begins // PAGE_BYTES - starts[segment] // PAGE_BYTES)
    pieces = np.stack([skips, sums_at, before, after, begins, lengths, into, ids[segment]])
    pieces[:2] += bases * (bases >= 0)
    totals[:] = _read_pieces(target, memory, pieces[:, bases >= 0])
    if (bases < 0).any():
        totals += _read_pieces(target, *_load(folder, ~bases[bases < 0], pieces[:, bases < 0]))


def _read_pieces(target: Bytes, memory: Bytes, pieces: Ints) -> Words:
    """A piece lies in one segment, and shares its pages with some bytes before and after it."""
    at, sums_at, before, after, begins, lengths, into, copies = pieces
    edges = [[at - before, begins - before, before], [at + lengths, begins + lengths, after]]
    sum_ranges((totals := np.zeros(2, np.uint64))[1:], memory, *np.concatenate(edges, 1))
    owners, pages = _count_up(_page_counts(begins, lengths))
    sums = _windows(memory, 8)[sums_at[owners] + 8 * pages].view("<u8")[:, 0]
    totals[1:] = (sums - copies[owners].view(np.uint64)).sum() - totals[1:]
    if len(target):
        copy_ranges(target, into, memory, at, lengths)
        sum_ranges(totals, target, into, begins, lengths)
    return totals


def _load(folder: bytes, files: Ints, pieces: Ints) -> tuple[Bytes, Ints]:
    """The pages of pieces in files and their sums, and the pieces with their places in those."""
    at, sums_at, before, after, begins, lengths = pieces[:6]
    sizes = np.stack([before + lengths + after, 8 * _page_counts(begins, lengths)])
    places, offsets = sizes.cumsum().reshape(2, -1) - sizes, np.stack([at - before, sums_at])
    memory = np.empty(sizes.sum(), np.uint8)
    for number in np.unique(files).tolist():
        reads = (each[:, files == number].ravel().tolist() for each in (places, sizes, offsets))
        with io.FileIO(b"%s/%d" % (folder, number)) as file:
            for place, size, offset in zip(*reads, strict=True):
                if os.preadv(file.fileno(), [memory.data[place : place + size]], offset) < size:
                    raise OSError(errno.ENODATA, "the file ends early")
    return memory, np.vstack([places[0] + before, places[1], pieces[2:]])


def draw(words: Words, seeds: Words, first: int) -> None:
    """Random words from number `first` on: a count from the first seed, mixed with each other."""
    np.multiply(np.arange(first, first + len(words), dtype=np.uint64), GAMMA, out=words)
    words += seeds[0]
    for seed in seeds[1:]:
        mix(words)
        words ^= seed


def permute(order: Ints, scratch: Ints, seeds: Words) -> None:
    """The `argsort` of the first words that `draw` gives. `scratch` is as long as `order`."""
    draw(words := order.view(np.uint64), seeds, 0)
    order[:] = np.argsort(words)  # there are no ties, so every algorithm gives the same order


def tidy_lines(data: Bytes, found: Ints) -> None:
    """Moves the lines to the start of `data`, without a BOM before or a CR before their LF.

    Lines of white space, and bytes after the last LF, are left out. `found` gets the number of
    lines and then their lengths with the LF, and has room for one line in every two bytes.
    """
    text, at, size_bytes, count = data.tobytes(), 0, 0, 0
    while stop := (text.find(b"\n", at + _LINES_BYTES) + 1 or text.rfind(b"\n", at) + 1):
        block, at = text[at:stop], stop
        lines = (block.replace(b"\r\n", b"\n") if b"\r" in block else block).split(b"\n")
        if codecs.BOM_UTF8 in block:  # also where `cat` has joined files that each had one
            lines = [line.removeprefix(codecs.BOM_UTF8) for line in lines]
        lines = list(filter(bytes.strip, lines))
        joined = b"\n".join([*lines, b""])
        data[size_bytes : size_bytes + len(joined)] = np.frombuffer(joined, np.uint8)
        found[1 + count : 1 + count + len(lines)] = np.fromiter(map(len, lines), np.int64) + 1
        size_bytes, count = size_bytes + len(joined), count + len(lines)
    found[0] = count


def sort_strings(order: Ints, scratch: Ints, data: Bytes, offsets: Ints) -> None:
    """A stable `argsort` of strings of which none begins with another, unless they are equal.

    `scratch` is as long as `order`.
    """
    strings = _separate(data, offsets)
    order[:] = sorted(range(len(strings)), key=strings.__getitem__)


def bisect_strings(
    ids: NDArray[np.unsignedinteger[Any]],
    data: Bytes,
    offsets: Ints,
    bounds: Bytes,
    bound_offsets: Ints,
    first: int,
) -> None:
    """For each string, how many of the sorted `bounds` are not above it.

    Each string counts as followed by its number, from `first` on, in eight big-endian bytes.
    """
    known = _separate(bounds, bound_offsets)
    numbered = enumerate(_separate(data, offsets), first)
    ids[:] = [bisect.bisect_right(known, each + number.to_bytes(8)) for number, each in numbered]


def _separate(data: Bytes, offsets: Ints) -> list[bytes]:
    text = data.tobytes()
    return [text[start:stop] for start, stop in itertools.pairwise(offsets.tolist())]


# A patch is entries of three bytes: a step forward, counted in pairs of bytes from just before the
# first pair, and the new value of the pair that the step leads to.

_ENTRY = np.dtype([("step", "u1"), ("value", "<u2")])


def make_patch(totals: Words, patch: Bytes, new: Bytes, old: Bytes) -> None:
    """The first total is its size, or one more than the size of `patch` if it does not fit."""
    pairs, totals[0] = new.view("<u2"), len(patch) + 1
    gaps = np.diff(np.flatnonzero(pairs != old.view("<u2")), prepend=-1)
    ends = (-(-gaps // 255)).cumsum()
    if (size_bytes := _ENTRY.itemsize * int(ends[-1:].sum())) <= len(patch):
        entries, totals[0] = patch[:size_bytes].view(_ENTRY), size_bytes
        entries["step"] = 255
        entries["step"][ends - 1] = (gaps - 1) % 255 + 1
        entries["value"] = pairs[entries["step"].cumsum(dtype=np.int64) - 1]


def apply_patch(data: Bytes, patch: Bytes) -> None:
    entries = patch.view(_ENTRY)
    data.view("<u2")[entries["step"].cumsum(dtype=np.int64) - 1] = entries["value"]
