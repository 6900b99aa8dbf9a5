"""The windows of a stream that a feed holds, and the types that they have had so far."""

import asyncio
import base64
import contextlib

from shuffled.base.errors import CorruptionError, SchemaError
from shuffled.base.tasks import start_ahead
from shuffled.loader.checkpoints import Position
from shuffled.loader.source_order import SourceOrder
from shuffled.loader.sources import StreamSource, StreamWindow, Window
from shuffled.rows.schemas.batches import unpack_schema
from shuffled.rows.schemas.schema import MismatchError, Schema


class HeldWindows:
    """This holds the windows of one stream that a feed is reading, and loads the next meanwhile.

    It reports each loaded window to the stream's order. If the feed `repeats`, it also loads the
    first window of the next epoch ahead. A window that is not yet due loads only while it holds
    one of the `turns`, which all streams of a feed share.
    """

    def __init__(
        self,
        source: StreamSource,
        seed: int | None,
        repeats: bool,
        saved_types: str,
        turns: asyncio.Semaphore,
    ) -> None:
        self._source = source
        self._seed = seed
        self._repeats = repeats
        self._held: dict[tuple[int, int], StreamWindow] = {}  # The keys are epoch and window.
        self._recurring: StreamWindow | None = None  # This is the one window of all later epochs.
        self._turns = turns
        self._loading: asyncio.Task[StreamWindow] | None = None
        self._awaits_turn = False
        self._has_begun = False  # A window has been added.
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
        window = self._held.get(position[:2], self._recurring)
        assert window is not None
        return window

    def poll(self, order: SourceOrder) -> None:
        """Add the next window if it has loaded, and begin to load another if there is room.

        The first, and one that changes the types, waits until it is due. Otherwise the time that it
        took to load would decide which batches have the new types.
        """
        task = self._loading
        if task and task.done() and self._has_begun and not (order.has_ended or task.exception()):
            with contextlib.suppress(MismatchError):
                joint = self._joined(task.result())
                if self.so_far is None or _saved(joint) == self.saved_types:
                    self._add(task.result(), joint, order)
        wants_more = self._repeats if order.has_ended else not order.is_complete
        if self._loading is None and wants_more and len(self._held) < 2:
            self._loading = start_ahead(self._load_in_turn(order.following))
            self._awaits_turn = True

    async def add_next(self, order: SourceOrder) -> None:
        """Wait for the next window. Only this raises an error of loading, as the window is due."""
        if self._loading is None or self._awaits_turn:
            self._stop_loading()
            self._loading = start_ahead(self._load(order.following))
        window = await self._loading
        try:
            joint = self._joined(window)
        except MismatchError as mismatch:
            assert self._joint is not None
            windows = self._source.windows_of(self._seed, order.following)
            await self._source.explain(windows[order.following.window], self._joint)
            raise SchemaError(
                f"{mismatch.between(self._first_row, window.name_row(0)).difference()}: pass "
                "schema or columns, or make prepare return the same types for all tables"
            ) from None
        self._add(window, joint, order)
        self.poll(order)

    async def _load_in_turn(self, position: Position) -> StreamWindow:
        async with self._turns:
            self._awaits_turn = False
            return await self._load(position)

    async def _load(self, position: Position) -> StreamWindow:
        windows = self._source.windows_of(self._seed, position)
        return await self._source.load(windows[position.window], len(windows))

    def _joined(self, window: Window) -> Schema | None:
        if not window.shards.count:
            return self._joint
        return self._joint.merge(window.schema) if self._joint else window.schema

    def _add(self, window: StreamWindow, joint: Schema | None, order: SourceOrder) -> None:
        at, rows = order.following, window.shards.count
        self._held[at[:2]], self._loading, self._has_begun = window, None, True
        count = len(self._source.windows_of(self._seed, at))
        recurs = count == 1 == len(self._source.windows_of(self._seed, Position(at.epoch + 1)))
        order.add_window(rows, at.window + 1 == count, window.shards.digest, recurs)
        if rows and self._joint is None:
            self._joint, self._first_row = joint, window.name_row(0)
        if joint and joint.is_inferred:
            self._joint, self.saved_types = joint, _saved(joint)
        if order.known.cycles:
            self._recurring = self._held.pop(at[:2])
        elif rows == at.row:
            self._held.pop(at[:2]).close()

    def close_before(self, position: Position) -> None:
        for key in [key for key in self._held if key < position[:2]]:
            self._held.pop(key).close()

    def close(self) -> None:
        while self._held:
            self._held.popitem()[1].close()
        if recurring := self._recurring:
            self._recurring = None
            recurring.close()
        self._stop_loading()

    def _stop_loading(self) -> None:
        self._awaits_turn = False
        if loading := self._loading:
            loading.cancel()
            loading.add_done_callback(_close_if_loaded)
            self._loading = None


def _saved(schema: Schema | None) -> str:
    return base64.b64encode(schema.pack()).decode() if schema else ""


def _close_if_loaded(loading: asyncio.Task[StreamWindow]) -> None:
    if not (loading.cancelled() or loading.exception()):
        loading.result().close()
