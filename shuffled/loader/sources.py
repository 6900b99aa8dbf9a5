"""What a loader needs from the handles of datasets and streams."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple, Protocol, TypeVar

from shuffled.loader.checkpoints import Identity, Position
from shuffled.loader.cursor import Cursor
from shuffled.loader.schedule import Weights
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


class StreamSource(NamedTuple):
    """This is a stream, as a loader sees it.

    `load(shards, windows)` loads those shards, and returns once all their rows can be read. Its
    second argument is the number of windows in the epoch. `explain(shards, schema)` raises an
    error that names the line in which those shards do not fit a schema, if it finds one.
    """

    identity: Identity
    load: Callable[[Ints, int], Awaitable[StreamWindow]]
    explain: Callable[[Ints, Schema], Awaitable[None]]

    def windows_of(self, seed: int | None, position: Position) -> list[Ints]:
        """Return the shards of each window of the epoch that has this position."""
        assert self.identity.windows is not None
        return self.identity.windows.cut(seed, position.epoch, position.legacy_window).shards


class LoaderInput(NamedTuple):
    """This is what one loader reads: a single source, or a mixture of sources with weights."""

    sources: list[DatasetSource | StreamSource]
    weights: list[Weights] | None = None
    source_column: str | None = None

    @property
    def identities(self) -> list[Identity]:
        return [source.identity for source in self.sources]

    @property
    def label(self) -> str:
        return self.sources[0].identity.label if self.weights is None else "a mixture"

    def new_cursor(self, seed: int | None) -> Cursor:
        return Cursor(self.identities, seed, is_mixture=self.weights is not None)
