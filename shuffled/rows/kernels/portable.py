"""The kernels in NumPy. Each fills its first argument.

Rows are two-dimensional arrays of bytes, with any distance from one row to the next. The caller
keeps positions in range.
"""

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


def _as_items(rows: Bytes) -> NDArray[np.void]:
    """NumPy copies a row much faster as one item than as bytes."""
    return rows.view(f"V{rows.shape[1]}")[:, 0]
