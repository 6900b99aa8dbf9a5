"""The windows of a stream that a feed holds, and the types that they have had so far."""

import asyncio
import base64
import contextlib

from shuffled.base.errors import CorruptionError, SchemaError
from shuffled.loader.cursor import Position
from shuffled.loader.order import SourceOrder
from shuffled.loader.sources import StreamSource, StreamWindow, Window
from shuffled.rows.schemas.batches import unpack_schema
from shuffled.rows.schemas.schema import MismatchError, Schema


class HeldWindows:
    """This holds the windows of one stream that a feed is reading, and loads the next meanwhile.

    It reports each loaded window to the stream's order. If the feed `repeats`, it also loads the
    first window of the next epoch ahead.
    """

    def __init__(
        self, source: StreamSource, seed: int | None, repeats: bool, saved_types: str
    ) -> None:
        self._source = source
        self._seed = seed
        self._repeats = repeats
        self._held: dict[tuple[int, int], StreamWindow] = {}  # The keys are epoch and window.
        self._loading: asyncio.Task[StreamWindow] | None = None
        # All windows must fit these columns, and a message names a row that has those.
        self._joint: Schema | None = None
        self._first_row = "the rows before the checkpoint"
        self.saved_types = saved_types  # This is `so_far` as a checkpoint has it.
        if saved_types:
            try:
                self._joint = unpack_schema(base64.b64decode(saved_types))
            except (ValueError, CorruptionError):
                raise ValueError("the types in the checkpoint are damaged") from None

    @property
    def so_far(self) -> Schema | None:
        """If the stream infers its types, these hold all rows up to the last window that was added.

        Batches get them, so a column never narrows again.
        """
        return self._joint if self.saved_types else None

    def window_at(self, position: Position) -> StreamWindow:
        return self._held[position[:2]]

    def poll(self, order: SourceOrder) -> None:
        """Add the next window if it has loaded, and begin to load another if there is room.

        One that changes the types waits until it is due. Otherwise the time that it took to load
        would decide which batches have the new ones.
        """
        task = self._loading
        if task and task.done() and not (order.has_ended or task.exception()):
            with contextlib.suppress(MismatchError):
                joint = self._joined(task.result())
                if self.so_far is None or _saved(joint) == self.saved_types:
                    self._add(task.result(), joint, order)
        if len(self._held) < 2 and (self._repeats or not order.has_ended):
            self._load_next(order)

    async def add_next(self, order: SourceOrder) -> None:
        """Wait for the next window. Only this raises an error of loading, as the window is due."""
        window = await self._load_next(order)
        try:
            joint = self._joined(window)
        except MismatchError as mismatch:
            assert self._joint is not None
            await self._source.explain(self._seed, *order.following[:2], self._joint)
            raise SchemaError(
                f"{mismatch.between(self._first_row, window.name_row(0)).difference()}: pass "
                "schema or columns, or make prepare return the same types for all tables"
            ) from None
        self._add(window, joint, order)
        self.poll(order)

    def _load_next(self, order: SourceOrder) -> asyncio.Task[StreamWindow]:
        if self._loading is None:
            self._loading = asyncio.create_task(self._source.open(self._seed, *order.following[:2]))
        return self._loading

    def _joined(self, window: Window) -> Schema | None:
        if not window.shards.count:
            return self._joint
        return self._joint.merge(window.schema) if self._joint else window.schema

    def _add(self, window: StreamWindow, joint: Schema | None, order: SourceOrder) -> None:
        (epoch, number, skipped, _), rows = order.following, window.shards.count
        self._held[epoch, number], self._loading = window, None
        order.add_window(rows, number + 1 == self._source.count_windows(self._seed, epoch))
        if rows and self._joint is None:
            self._joint, self._first_row = joint, window.name_row(0)
        if joint and joint.is_inferred:
            self._joint, self.saved_types = joint, _saved(joint)
        if rows == skipped:
            self._held.pop((epoch, number)).close()

    def close_before(self, position: Position) -> None:
        for key in [key for key in self._held if key < position[:2]]:
            self._held.pop(key).close()

    def close(self) -> None:
        while self._held:
            self._held.popitem()[1].close()
        if loading := self._loading:
            loading.cancel()
            loading.add_done_callback(_close_if_loaded)
            self._loading = None


def _saved(schema: Schema | None) -> str:
    return base64.b64encode(schema.pack()).decode() if schema else ""


def _close_if_loaded(loading: asyncio.Task[StreamWindow]) -> None:
    if not (loading.cancelled() or loading.exception()):
        loading.result().close()
