"""One rank's part of a version: the bytes of its slices, cut into pieces, and its manifest.

The slices lie end to end, each aligned. All other values are in the manifest, so the bytes of one
version lie where those of the version before did, and a difference between the two is small.
"""

import bisect
import itertools
from collections.abc import Iterator
from typing import Any

import xxhash

from shuffled.base.errors import ConflictError
from shuffled.base.units import MIB
from shuffled.client.weights.boxes import Box
from shuffled.client.weights.slices import TensorSlice, is_tensor
from shuffled.rows.conversion import trees
from shuffled.rows.conversion.ndarrays import describe_dtype
from shuffled.rows.ranges import ALIGNMENT
from shuffled.rows.schemas.schema import pack
from shuffled.rows.stored import values

MANIFEST_FORMAT = 1
PIECE_BYTES = 32 * MIB  # each costs the registry and every node that fetches it several messages
_SLAB_BYTES = 4 * MIB  # A slice that must be copied to be sent goes in slabs of this size.


class RankState:
    """This lays out the state that one rank publishes, as pieces of bytes and a manifest."""

    def __init__(self, state: Any, *, is_alone: bool, has_all_ranks: bool) -> None:
        """With `has_all_ranks`, only the first of a DTensor's replicas sends its bytes."""
        if not isinstance(state, dict):
            raise TypeError(
                f"state must be a dict, such as model.state_dict(), not {type(state).__name__}"
            )
        self._is_alone = is_alone
        # Each slice comes with the number of its leaf, and with its offset if it is sent.
        self._listed: list[tuple[int, TensorSlice, int | None]] = []
        self._stored: list[tuple[int, TensorSlice]] = []
        self.size_bytes = 0
        offsets: dict[object, int] = {}
        for leaf, (path, value) in enumerate(trees.leaves(state)):
            if is_tensor(value):
                tensor_slice = TensorSlice.of(value, trees.name_of(path))
                if is_alone and tensor_slice.box.size < Box.whole(tensor_slice.shape).size:
                    raise ConflictError(
                        f"world_size is 1, but this process has only a shard of the DTensor "
                        f"{trees.name_of(path)}: publish on every rank, with rank and world_size"
                    )
                is_sent = tensor_slice.size_bytes and not (
                    tensor_slice.is_replica and has_all_ranks
                )
                if is_sent and (tie_key := tensor_slice.tie_key) not in offsets:
                    offsets[tie_key] = self.size_bytes + -self.size_bytes % ALIGNMENT
                    self._stored.append((offsets[tie_key], tensor_slice))
                    self.size_bytes = offsets[tie_key] + tensor_slice.size_bytes
                self._listed.append((leaf, tensor_slice, offsets[tie_key] if is_sent else None))
        tree = trees.rebuild(state, lambda _, value: None if is_tensor(value) else value)
        self._tree = values.to_bytes(tree)
        self.pieces = max(1, -(-self.size_bytes // PIECE_BYTES))

    @property
    def slices(self) -> list[TensorSlice]:
        return [tensor_slice for _, tensor_slice, _ in self._listed]

    def piece(self, number: int) -> Iterator[memoryview]:
        at, end = number * PIECE_BYTES, min((number + 1) * PIECE_BYTES, self.size_bytes)
        first = max(0, bisect.bisect_right(self._stored, at, key=lambda pair: pair[0]) - 1)
        for offset, tensor_slice in itertools.takewhile(
            lambda pair: pair[0] < end, self._stored[first:]
        ):
            if at < offset:
                yield memoryview(bytes(offset - at))
                at = offset
            for start, slab in _slabs(tensor_slice, at - offset, end - offset):
                yield (
                    data := tensor_slice.read(slab).data[at - offset - start : end - offset - start]
                )
                at += len(data)
        if at < end:
            yield memoryview(bytes(end - at))

    def manifest(self) -> bytes:
        listed = []
        for leaf, tensor_slice, offset in self._listed:
            digest = (
                _digest(tensor_slice) if tensor_slice.may_repeat and not self._is_alone else None
            )
            dtype = [describe_dtype(tensor_slice.dtype.carrier), tensor_slice.dtype.of_torch]
            listed.append([leaf, *dtype, tensor_slice.shape, *tensor_slice.box, offset, digest])
        return pack([MANIFEST_FORMAT, PIECE_BYTES, *self._tree, listed])


def _slabs(tensor_slice: TensorSlice, start_byte: int, stop_byte: int) -> Iterator[tuple[int, Box]]:
    """Yield the slabs that hold a range of the slice's bytes, each with its offset."""
    at, item_bytes = 0, tensor_slice.dtype.carrier.itemsize
    is_plain = (
        tensor_slice.dtype.carrier.names is None
        and tensor_slice.memory(tensor_slice.box, tensor_slice.dtype) is not None
    )
    for slab in [tensor_slice.box] if is_plain else tensor_slice.slabs(_SLAB_BYTES):
        if at >= stop_byte:
            return
        if at + slab.size * item_bytes > start_byte:
            yield at, slab
        at += slab.size * item_bytes


def _digest(tensor_slice: TensorSlice) -> bytes:
    state = xxhash.xxh3_128()
    for slab in tensor_slice.slabs(_SLAB_BYTES):
        state.update(tensor_slice.read(slab).data)
    return state.digest()
