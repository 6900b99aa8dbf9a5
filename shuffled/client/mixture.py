"""Mixtures of datasets and streams, for asyncio."""

import itertools
import math
import numbers
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from shuffled.base.checks import check_int, check_name
from shuffled.client.core.recovery import Recompute
from shuffled.client.dataset.handle import Dataset
from shuffled.client.stream import Stream
from shuffled.loader.batching import check_batching
from shuffled.loader.checkpoints import MAX_POSITION
from shuffled.loader.loader import Item, Loader, check_transform
from shuffled.loader.schedule import Weights
from shuffled.loader.sources import LoaderInput


def mix(
    sources: Mapping[Any, float | Mapping[int, float]], *, source_column: str | None = None
) -> "Mixture":
    """Mix datasets and streams that have the same columns.

    Args:
        sources: Each dataset or stream with its weight. The weights need not add up to 1. A weight
            may be a schedule such as `{0: 0.9, 1_000_000: 0.5}`, in which each weight holds from
            that row of the mixture on. The keys count the rows of all ranks.
        source_column: The name of a further column, which holds each row's source as its index in
            `sources`.

    Returns:
        A mixture, which stores nothing of its own.

    Raises:
        ValueError: A weight is negative, all are 0 at some row, a schedule has no key 0, or two
            sources have the same name.
    """
    if not isinstance(sources, Mapping):
        raise TypeError(f"mix takes a dict of sources and weights, not {type(sources).__name__}")
    for source in sources:
        if not isinstance(source, Dataset | Stream):
            raise TypeError(f"mix takes datasets and streams, not {source!r}")
    weights = {source: _check_weights(each, _label(source)) for source, each in sources.items()}
    _check_some_have_weight(weights.values())
    if len(set(names := [source.name for source in sources])) < len(names):
        raise ValueError(f"checkpoints know the sources by name, so these must differ: {names}")
    if source_column is not None:
        check_name(source_column, "source_column")
    return Mixture(weights, source_column)


def _check_weights(given: Any, label: str) -> Weights:
    """Return a weight or a schedule as a schedule whose keys rise."""
    weights = {}
    for key, weight in (given if isinstance(given, Mapping) else {0: given}).items():
        row = check_int(key, f"a row in the schedule of {label}", 0, MAX_POSITION)
        if not isinstance(weight, numbers.Real) or isinstance(weight, bool):
            raise TypeError(
                f"the weight of {label} must be a number, or a dict of rows and numbers, not "
                f"{given!r}"
            )
        if not 0 <= float(weight) < math.inf:
            raise ValueError(f"the weight of {label} must be 0 or more, not {weight}")
        weights[row] = float(weight)
    if 0 not in weights:
        raise ValueError(
            f"the schedule of {label} has no weight for row 0: add the key 0, with a weight of 0 "
            "if the source begins later"
        )
    return dict(sorted(weights.items()))


def _check_some_have_weight(schedules: Iterable[Weights]) -> None:
    changes = Counter({0: 0})  # At each of these rows, so many more sources have a weight.
    for weights in schedules:
        for (row, weight), before in zip(weights.items(), [0, *weights.values()], strict=False):
            changes[row] += bool(weight) - bool(before)
    rows = sorted(changes)
    for row, count in zip(rows, itertools.accumulate(map(changes.__getitem__, rows)), strict=True):
        if not count:
            raise ValueError(f"a mixture needs a source with a weight above 0 from row {row} on")


def _label(source: Dataset | Stream) -> str:
    return f"{'stream' if isinstance(source, Stream) else 'dataset'} {source.name!r}"


class Mixture:
    """A mixture draws from its sources by their weights, without end. `shuffled.mix` makes one."""

    def __init__(self, weights: dict[Dataset | Stream, Weights], source_column: str | None) -> None:
        self._weights = weights
        self._source_column = source_column

    def __repr__(self) -> str:
        shares = (
            f"{_label(source)}: {weights if len(weights) > 1 else format(weights[0], 'g')}"
            for source, weights in self._weights.items()
        )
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
        any number of rows with the same weights, each source is within two rows of its share. The
        rows of a step are dealt to the ranks at random. A checkpoint may be loaded with other
        weights or other sources, and those that remain go on where they were.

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
