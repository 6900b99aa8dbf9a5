"""One rank's part of a version: the bytes of its slices, cut into pieces, and its manifest.

The slices lie end to end, each aligned. All other values are in the manifest, so the bytes of one
version lie where those of the version before did, and a difference between the two is small.

`RankState` has a whole state, and makes any piece of it at any time. `StreamedState` sees each
tensor only once, and makes the pieces in order. Both have the same layout.
"""

import bisect
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import numpy as np
import xxhash

from shuffled.base import collector
from shuffled.base.errors import ConflictError, SchemaError
from shuffled.base.units import KIB, MIB
from shuffled.client.weights import narrowing
from shuffled.client.weights.modules import is_module, state_of
from shuffled.client.weights.narrowing import Narrowing
from shuffled.client.weights.slices import Dtype, TensorSlice, is_tensor, wait_for_devices
from shuffled.rows import ranges
from shuffled.rows.conversion import trees
from shuffled.rows.conversion.ndarrays import describe_dtype
from shuffled.rows.kernels import kernels
from shuffled.rows.ranges import ALIGNMENT, Bytes
from shuffled.rows.schemas.schema import pack
from shuffled.rows.stored import values

MANIFEST_FORMAT = 1
PIECE_BYTES = 32 * MIB  # each costs the registry and every node that fetches it several messages
_SLAB_BYTES = 4 * MIB  # A slice that must be copied to be sent goes in slabs of this size.
_SMALL_BYTES = 128 * KIB  # Copying a smaller slice costs less than sending it on its own.


class _Entry(msgspec.Struct, gc=False):
    """This is a slice as it is published."""

    path: trees.Path
    leaf: int  # its number among the leaves of the state
    source: TensorSlice
    dtype: Dtype  # after the cast, if there is one
    size_bytes: int
    address: int | None  # of its elements, if they lie in C order in the CPU's memory
    offset: int | None = None  # in the rank's bytes, unless a replica sends it

    @property
    def is_cast(self) -> bool:
        return self.dtype is not self.source.dtype

    def read(self, start: int, stop: int) -> Iterator[Bytes]:
        """Yield a range of its bytes. The offsets may lie beyond either end."""
        source, start, stop = self.source, max(start, 0), min(stop, self.size_bytes)
        at, is_cast = 0, self.is_cast
        if self.address is not None and not is_cast:
            yield ranges.at_address(self.address + start, max(0, stop - start), source)
            return
        is_one_slab = 0 < source.size_bytes <= _SLAB_BYTES
        for slab in [source.box] if is_one_slab else source.slabs(_SLAB_BYTES):
            if at >= stop:
                return
            if (end := at + slab.size * self.dtype.carrier.itemsize) > start:
                data = (
                    narrowing.read_as(source, slab, self.dtype, self.path)
                    if is_cast
                    else source.read(slab)
                )
                yield data[max(0, start - at) : stop - at]
            at = end


class _Layout:
    """This class gives each slice of a state its place, and lists the slices for the manifest."""

    def __init__(self, is_alone: bool, has_all_ranks: bool, casts: Narrowing | None) -> None:
        """With `has_all_ranks`, only the first of a DTensor's replicas sends its bytes."""
        self.size_bytes = 0
        self._is_alone = is_alone
        self._has_all_ranks = has_all_ranks
        self._casts = casts
        self._leaves = 0
        self._taken: list[_Entry] = []
        self._listed: list[list[Any]] = []

    def take(self, tree: Any, path: trees.Path) -> tuple[Any, list[_Entry]]:
        """Return a tree with None in the places of its tensors, and those tensors."""
        rest = trees.rebuild(tree, self._replace, path)
        taken, self._taken = self._taken, []
        return rest, taken

    def _replace(self, path: trees.Path, value: Any) -> Any:
        if is_tensor(value):
            self._taken.append(self._entry(path, value))
            value = None
        elif is_module(value):
            return trees.rebuild(state_of(value), self._replace, path)
        self._leaves += 1
        return value

    def _entry(self, path: trees.Path, tensor: Any) -> _Entry:
        source = TensorSlice.of(tensor, name := trees.name_of(path))
        if self._is_alone and source.box.shape != source.shape and all(source.shape):
            raise ConflictError(
                f"world_size is 1, but this process has only a shard of the DTensor {name}: "
                "publish on every rank, with rank and world_size"
            )
        cast = self._casts and self._casts.choose(path, tensor, source.dtype)
        dtype = cast or source.dtype
        size_bytes = (count := source.box.size) * dtype.carrier.itemsize
        # Gaps between fields must be cleared.
        address = source.address if dtype.carrier.names is None else None
        end = source.span[1] if address is None else address + count * source.dtype.carrier.itemsize
        if size_bytes and not source.has_storage_up_to(end):
            raise TypeError(f"{name} is a tensor whose storage was freed, as by offloading")
        return _Entry(path, self._leaves, source, dtype, size_bytes, address)

    def is_sent(self, entry: _Entry) -> bool:
        return bool(entry.size_bytes) and not (entry.source.is_replica and self._has_all_ranks)

    def needs_digest(self, entry: _Entry) -> bool:
        """Digests show whether the ranks that have the same elements agree on them."""
        return entry.source.may_repeat and not self._is_alone

    def place(self, entry: _Entry) -> int:
        entry.offset = self.size_bytes + -self.size_bytes % ALIGNMENT
        self.size_bytes = entry.offset + entry.size_bytes
        return entry.offset

    def describe(self, entry: _Entry, digest: bytes | None) -> None:
        source, dtype = entry.source, entry.dtype
        kind = _describe(dtype.carrier), dtype.of_torch
        self._listed.append([entry.leaf, *kind, source.shape, *source.box, entry.offset, digest])

    def manifest(self, tree: tuple[bytes, int]) -> bytes:
        return pack([MANIFEST_FORMAT, PIECE_BYTES, *tree, self._listed])


_describe = functools.lru_cache(maxsize=64)(describe_dtype)


class RankState:
    """This lays out the state that one rank publishes, as pieces of bytes and a manifest."""

    @collector.paused
    def __init__(
        self, state: Any, *, is_alone: bool, has_all_ranks: bool, casts: Narrowing | None = None
    ) -> None:
        self._layout = layout = _Layout(is_alone, has_all_ranks, casts)
        tree, self._entries = layout.take(state, ())
        self._tree = values.to_bytes(tree)
        self._stored: list[tuple[int, _Entry]] = []  # Each comes with its offset.
        self._manifest: bytes | None = None
        firsts: dict[object, _Entry] = {}  # Tied tensors are stored once.
        for entry in self._entries:
            if layout.is_sent(entry):
                source = entry.source
                key = entry.address or source.tie_key, source.box, source.dtype, entry.dtype
                if (first := firsts.setdefault(key, entry)) is entry:
                    self._stored.append((layout.place(entry), entry))
                entry.offset = first.offset
        self.pieces = max(1, -(-layout.size_bytes // PIECE_BYTES))
        wait_for_devices(entry.source for entry in self._entries if entry.address is None)

    def piece(self, number: int) -> Iterator[memoryview]:
        at, end = number * PIECE_BYTES, min((number + 1) * PIECE_BYTES, self._layout.size_bytes)
        first = max(0, bisect.bisect_right(self._stored, at, key=operator.itemgetter(0)) - 1)
        stop = bisect.bisect_left(self._stored, end, key=operator.itemgetter(0))
        for together, run in itertools.groupby(self._stored[first:stop], _gathered_with):
            for offset, data in _gather(list(run), at, end) if together else _read(run, at, end):
                if at < offset:
                    yield memoryview(bytes(offset - at))
                yield data.data
                at = offset + len(data)
        if at < end:
            yield memoryview(bytes(end - at))

    @collector.paused
    def manifest(self) -> bytes:
        if self._manifest is None:
            layout = self._layout
            for entry in self._entries:
                layout.describe(entry, _digest(entry) if layout.needs_digest(entry) else None)
            self._manifest = layout.manifest(self._tree)
        return self._manifest


def _gathered_with(stored: tuple[int, _Entry]) -> object:
    """Return a key that is equal for neighbours that `_gather` can take, and else None."""
    offset, entry = stored
    if entry.address is None or entry.size_bytes >= _SMALL_BYTES:
        return None
    return offset // _SLAB_BYTES, entry.is_cast and (entry.source.dtype, entry.dtype)


def _read(run: Iterable[tuple[int, _Entry]], start: int, stop: int) -> Iterator[tuple[int, Bytes]]:
    """Yield what some slices have of a range of the rank's bytes, each part with its offset."""
    for offset, entry in run:
        at = max(start, offset)
        for data in entry.read(start - offset, stop - offset):
            yield at, data
            at += len(data)


def _gather(run: list[tuple[int, _Entry]], start: int, stop: int) -> Iterator[tuple[int, Bytes]]:
    """Do as `_read`, but copy and cast the slices in one call each, wherever in memory they lie."""
    first, like = run[0]
    places = np.array([offset for offset, _ in run], np.int64) - first
    addresses = np.array([entry.address for _, entry in run], np.int64)
    sizes = np.array([entry.size_bytes for _, entry in run], np.int64)
    given = like.source.dtype
    if like.is_cast:
        places, sizes = np.stack([places, sizes]) * given.carrier.itemsize
        places, sizes = places // (item_bytes := like.dtype.carrier.itemsize), sizes // item_bytes
    data = ranges.allocate(int(places[-1] + sizes[-1]))
    if sizes.sum() < len(data):
        data.fill(0)
    kernels.copy_ranges(data, places, *ranges.spanning(addresses, sizes, run), sizes)
    if like.is_cast:
        joined = TensorSlice.of(given.wrap(data.view(given.carrier)), "a slab")
        try:
            data = narrowing.read_as(joined, joined.box, like.dtype, like.path)
        except SchemaError:
            yield from _read(run, start, stop)  # This names the tensor that is at fault.
            return
    yield max(first, start), data[max(0, start - first) : stop - first]


def _digest(entry: _Entry) -> bytes:
    digest = xxhash.xxh3_128()
    for data in entry.read(0, entry.size_bytes):
        digest.update(data.data)
    return digest.digest()


class StreamedState:
    """This lays out pairs of a name and a tensor as they come.

    Each tensor is copied before the next is asked for, because the two may share a buffer. For the
    same reason, no two count as tied.
    """

    def __init__(
        self, pairs: Iterable[Any], *, is_alone: bool, has_all_ranks: bool, casts: Narrowing | None
    ) -> None:
        """The first piece is made at once, so that most mistakes show before anything is begun."""
        self._layout = _Layout(is_alone, has_all_ranks, casts)
        self._tree: dict[str, Any] = {}
        self._pieces = _cut(itertools.chain.from_iterable(map(self._add, pairs)))
        self._ahead = [next(self._pieces)]

    def next_piece(self) -> Bytes | None:
        return self._ahead.pop() if self._ahead else next(self._pieces, None)

    def manifest(self) -> bytes:
        return self._layout.manifest(values.to_bytes(self._tree))

    def _add(self, pair: Any) -> Iterator[Bytes]:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise TypeError(
                "state must yield pairs of a name and a tensor, as model.named_parameters() does, "
                f"not {type(pair).__name__} {pair!r:.60}"
            )
        layout, (name, value) = self._layout, pair
        if name in self._tree:
            raise ValueError(f"state has yielded {name!r} twice: give each tensor its own name")
        self._tree[name], entries = layout.take(value, (name,))
        wait_for_devices(entry.source for entry in entries if entry.address is None)
        for entry in entries:
            digest = xxhash.xxh3_128() if layout.needs_digest(entry) else None
            if is_sent := layout.is_sent(entry):
                end = layout.size_bytes
                if gap := layout.place(entry) - end:
                    yield np.zeros(gap, np.uint8)
            for data in entry.read(0, entry.size_bytes) if is_sent or digest else ():
                if digest:
                    digest.update(data.data)
                if is_sent:
                    yield data
            layout.describe(entry, digest.digest() if digest else None)


def _cut(parts: Iterable[Bytes]) -> Iterator[Bytes]:
    """Copy bytes into pieces. There is at least one, and only the last is not full."""
    piece: list[Bytes] = []  # Nothing here may keep a piece or a tensor that is done with.
    at, has_yielded = 0, False
    for data in parts:
        while len(data):
            piece = piece or [ranges.allocate(PIECE_BYTES)]
            count = min(len(data), PIECE_BYTES - at)
            piece[0][at : at + count] = data[:count]
            at, data = at + count, data[count:]
            if at == PIECE_BYTES:
                at, has_yielded = 0, True
                yield piece.pop()
        del data
    if piece or not has_yielded:
        yield piece.pop()[:at] if piece else np.empty(0, np.uint8)
