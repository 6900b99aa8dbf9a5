"""Reads all tensors of a version in their order, a few at a time, under names that are text."""

import asyncio
import collections
import contextlib
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any, Self

from numpy.typing import NDArray

from shuffled.base import collector
from shuffled.base.errors import SchemaError
from shuffled.base.tasks import cancel, in_thread, start_ahead
from shuffled.base.units import MIB
from shuffled.client.weights.boxes import Box
from shuffled.client.weights.copies import PieceKey, Region, grouped
from shuffled.client.weights.manifests import tensors_of
from shuffled.client.weights.reader import VersionReader
from shuffled.rows.conversion import trees

BATCH_BYTES = 8 * MIB
EARLY_BATCH_BYTES = 16 * MIB  # A larger tensor is only fetched once the caller asks for it.

Holding = contextlib.AbstractAsyncContextManager[tuple[int, VersionReader]]


async def named_regions(reader: VersionReader) -> dict[str, Region]:
    """Return each tensor under the keys that lead to it, joined by dots."""

    @collector.paused
    def name(version: Any) -> dict[str, Region]:
        regions, paths = {}, dict[str, trees.Path]()
        for tensor in tensors_of(version):
            text = ".".join(map(str, tensor.path))
            if (path := paths.setdefault(text, tensor.path)) is not tensor.path:
                raise SchemaError(
                    f"{trees.name_of(path)} and {trees.name_of(tensor.path)} in {reader.label} "
                    f"would both be named {text!r}: publish one of them under another key"
                )
            sources = tensor.sources(reader.label)
            regions[text] = Region(sources, tensor.dtype, Box.whole(tensor.shape))
        return regions

    return await in_thread(name, await reader.state())


async def read_in_order(
    reader: VersionReader, regions: list[Region], *, may_share: bool
) -> AsyncGenerator[list[NDArray[Any]]]:
    """Yield an array for each region, in batches.

    The next batch is fetched while the caller uses one, unless it is a single large region. This
    host's node fetches all pieces meanwhile.
    """
    batches, wanted = await in_thread(_plan, regions)
    async with reader.bringing(wanted):
        ahead: list[asyncio.Task[list[NDArray[Any]]]] = []
        try:
            for number, (batch, _) in enumerate(batches, 1):
                reader.note_progress()  # The caller's own time does not count against the timeout.
                ready = [await (ahead.pop() if ahead else reader.read(batch, may_share=may_share))]
                for following, size_bytes in batches[number : number + 1]:
                    if size_bytes <= EARLY_BATCH_BYTES:
                        ahead.append(start_ahead(reader.read(following, may_share=may_share)))
                yield ready.pop()
        finally:
            await cancel(ahead)


def _plan(regions: list[Region]) -> tuple[list[tuple[list[Region], int]], dict[PieceKey, int]]:
    """Return the batches with their sizes, and the pieces in the order of their first use."""
    batches = [(regions[group], size) for group, _, size in grouped(regions, BATCH_BYTES)]
    wanted = {}
    for region in regions:
        for source in region.sources:
            assert source.offset is not None
            last_byte = source.offset + source.box.size * region.dtype.carrier.itemsize - 1
            first, last = source.offset // source.piece_bytes, last_byte // source.piece_bytes
            for piece in range(first, last + 1):
                wanted[source.rank, piece] = source.piece_bytes
    return batches, wanted


class Tensors:
    """This iterator yields the `(name, tensor)` pairs of one version. `Weights.tensors` makes one.

    The version is held from the first pair until all are fetched, or this is closed or dropped.
    """

    def __init__(self, holding: Callable[[], Holding]) -> None:
        self._found: list[int] = []
        self._batches = _named_batches(holding, self._found)
        self._ready = collections.deque[tuple[str, Any]]()
        self._failure: str | None = None

    @property
    def version(self) -> int | None:
        """The number of the version, or None until the first pair has been asked for."""
        return self._found[0] if self._found else None

    async def close(self) -> None:
        """Stop early, and let the version go."""
        self._ready.clear()
        await self._batches.aclose()

    aclose = close  # `contextlib.aclosing` calls it by this name.

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[str, Any]:
        if not (self._ready or await self._refill()):
            raise StopAsyncIteration
        return self._ready.popleft()

    def _next_blocking(self, run: Callable[[Coroutine[Any, Any, bool]], bool]) -> tuple[str, Any]:
        """Go to the event loop only once for each batch."""
        if not (self._ready or run(self._refill())):
            raise StopIteration
        return self._ready.popleft()

    async def _refill(self) -> bool:
        if self._failure is not None:  # To end here would pass a part off as the whole version.
            raise RuntimeError(f"this read has ended with {self._failure}: call tensors() again")
        try:
            self._ready.extend(await anext(self._batches, []))
        except BaseException as error:
            self._failure = repr(error)
            raise
        return bool(self._ready)


async def _named_batches(
    holding: Callable[[], Holding], found: list[int]
) -> AsyncGenerator[list[tuple[str, Any]]]:
    async with holding() as (number, reader):
        found.append(number)
        regions = await named_regions(reader)
        named, left = iter(regions.items()), len(regions)

        def wrap(arrays: list[NDArray[Any]]) -> list[tuple[str, Any]]:
            nonlocal left
            left -= len(arrays)
            pairs = zip(arrays, named, strict=False)
            return [(name, region.dtype.wrap(array)) for array, (name, region) in pairs]

        # Each tensor has memory of its own, so one that the caller keeps holds no others. No
        # variable refers to a batch, so a tensor is freed as soon as the caller drops it.
        batches, ready = read_in_order(reader, list(regions.values()), may_share=False), []
        async with contextlib.aclosing(batches):
            while left:
                ready.append(await in_thread(wrap, await anext(batches)))
                if left:
                    yield ready.pop()
    # The version is read by now, even if the caller asks for nothing after the last tensor.
    if ready:
        yield ready.pop()
