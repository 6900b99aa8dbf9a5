"""What a loader needs from the handles of datasets and streams."""

import functools
from collections.abc import Awaitable, Callable
from typing import NamedTuple, Protocol, TypeVar

from shuffled.loader.cursor import Cursor, Identity
from shuffled.loader.windows import cut_epoch
from shuffled.rows.ranges import Ints
from shuffled.rows.schemas.schema import Schema
from shuffled.rows.stored.shards import RowRequest, ShardIndex

T = TypeVar("T")


class Window(Protocol):
    """A window gives access to rows that are permuted together, and numbers them from 0."""

    shards: ShardIndex
    schema: Schema
    name_row: Callable[[int], str]  # Messages use this, also after the window is closed.

    async def gather(self, request: RowRequest[T]) -> T:
        """Fetch the rows that the request names, and return what it makes of them."""


class DatasetWindow(Window, Protocol):
    """A dataset is the one window of all its epochs. Its handle keeps the rows stored."""

    def with_recompute(self, waiting: Awaitable[T]) -> Awaitable[T]:
        """Await something, and meanwhile run the user's `recompute` if a `gather` needs it."""


class StreamWindow(Window, Protocol):
    """A window of a stream has some of its shards, and keeps them stored until it is closed."""

    def close(self) -> None:
        """Let the nodes free the rows."""


class DatasetSource(NamedTuple):
    """This is a complete dataset, as a loader sees it."""

    identity: Identity
    schema: Schema | None  # It is None if no shard has columns.
    open: Callable[[], Awaitable[DatasetWindow]]


class StreamSource:
    """This is a stream, as a loader sees it.

    `load(shards, windows)` loads those shards, and returns once all their rows can be read. Its
    second argument is the number of windows in the epoch. `explain(shards, schema)` raises an
    error that names the line in which those shards do not fit a schema, if it finds one.
    """

    def __init__(
        self,
        identity: Identity,
        shard_sizes: Ints,
        window_bytes: int,
        load: Callable[[Ints, int], Awaitable[StreamWindow]],
        explain: Callable[[Ints, Schema], Awaitable[None]],
    ) -> None:
        self._explain = explain
        self.identity = identity
        self._load = load
        self._cut = functools.lru_cache(2)(functools.partial(cut_epoch, shard_sizes, window_bytes))

    def count_windows(self, seed: int | None, epoch: int) -> int:
        return len(self._cut(seed, epoch))

    async def open(self, seed: int | None, epoch: int, number: int) -> StreamWindow:
        if number >= len(windows := self._cut(seed, epoch)):
            raise ValueError(f"the checkpoint is at window {number}, and there are {len(windows)}")
        return await self._load(windows[number], len(windows))

    async def explain(self, seed: int | None, epoch: int, number: int, so_far: Schema) -> None:
        await self._explain(self._cut(seed, epoch)[number], so_far)


class LoaderInput(NamedTuple):
    """This is what one loader reads: a single source, or a mixture of sources with weights."""

    sources: list[DatasetSource | StreamSource]
    weights: list[float] | None = None
    source_column: str | None = None

    @property
    def identities(self) -> list[Identity]:
        return [source.identity for source in self.sources]

    @property
    def label(self) -> str:
        return self.sources[0].identity.label if self.weights is None else "a mixture"

    def new_cursor(self, seed: int | None) -> Cursor:
        return Cursor(self.identities, seed, is_mixture=self.weights is not None)
