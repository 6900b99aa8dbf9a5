"""Mixtures of datasets and streams, for asyncio."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from shuffled.base.checks import check_name
from shuffled.client.core.recovery import Recompute
from shuffled.client.dataset.handle import Dataset
from shuffled.client.stream import Stream
from shuffled.loader.batching import check_batching
from shuffled.loader.loader import Item, Loader, check_transform
from shuffled.loader.sources import LoaderInput


def mix(sources: Mapping[Any, float], *, source_column: str | None = None) -> "Mixture":
    """Mix datasets and streams that have the same columns.

    Args:
        sources: Each dataset or stream with its weight. The weights need not add up to 1.
        source_column: The name of a further column, which holds each row's source as its index in
            `sources`.

    Returns:
        A mixture, which stores nothing of its own.

    Raises:
        ValueError: A weight is negative, all are 0, or two sources have the same name.
    """
    if not isinstance(sources, Mapping):
        raise TypeError(f"mix takes a dict of sources and weights, not {type(sources).__name__}")
    for source, weight in sources.items():
        if not isinstance(source, Dataset | Stream):
            raise TypeError(f"mix takes datasets and streams, not {source!r}")
        if not isinstance(weight, numbers.Real) or isinstance(weight, bool):
            raise TypeError(f"the weight of {_label(source)} must be a number, not {weight!r}")
        if not 0 <= float(weight) < math.inf:
            raise ValueError(f"the weight of {_label(source)} must be 0 or more, not {weight}")
    if not any(sources.values()):
        raise ValueError("a mixture needs a source with a weight above 0")
    if len(set(names := [source.name for source in sources])) < len(names):
        raise ValueError(f"checkpoints know the sources by name, so these must differ: {names}")
    if source_column is not None:
        check_name(source_column, "source_column")
    return Mixture({source: float(weight) for source, weight in sources.items()}, source_column)


def _label(source: Dataset | Stream) -> str:
    return f"{'stream' if isinstance(source, Stream) else 'dataset'} {source.name!r}"


class Mixture:
    """A mixture draws from its sources in fixed shares, without end. `shuffled.mix` makes one."""

    def __init__(self, weights: dict[Dataset | Stream, float], source_column: str | None) -> None:
        self._weights = weights
        self._source_column = source_column

    def __repr__(self) -> str:
        shares = (f"{_label(source)}: {weight:g}" for source, weight in self._weights.items())
        return f"<mixture of {', '.join(shares)}>"

    async def loader(
        self,
        batch_size: int,
        *,
        seed: int | None,
        rank: int | None = None,
        world_size: int | None = None,
        transform: Callable[[Any], Item] | None = None,
        workers: int = 0,
    ) -> Loader[Item]:
        """Make a loader of this rank's batches, which never ends.

        Each source runs through its own epochs, in the order that its own loader would have. After
        any number of rows, each source is within two rows of its share. A checkpoint may be loaded
        with other weights or other sources, and those that remain go on where they were.

        Args:
            batch_size: The rows in one batch of one rank.
            seed: The same on all ranks. With None, each source is in its stored order.
            rank: This process's number, from 0 to `world_size - 1`. A job of several ranks must
                pass both.
            world_size: The number of processes that share the rows.
            transform: A function of a batch, whose result is handed out in the batch's place.
            workers: The threads that run `transform` ahead of use. With 0, it runs as each batch is
                asked for.

        Returns:
            A loader at the first row.

        Raises:
            SchemaError: The columns of the datasets differ. For streams, the first batch says so.
        """
        workers = check_transform(transform, workers)
        batching = check_batching(batch_size, seed, rank, world_size, "drop")
        return Loader(await self._loader_input(None), batching, None, transform, workers)

    async def _loader_input(self, recompute: Recompute | None) -> LoaderInput:
        """Describe this mixture to a loader, once all shards of its datasets are written."""
        if recompute is not None:
            raise ValueError("recompute cannot tell the sources of a mixture apart")
        sources = [(await each._loader_input(None)).sources[0] for each in self._weights]
        return LoaderInput(sources, list(self._weights.values()), self._source_column)
