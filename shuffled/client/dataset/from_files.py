"""Datasets that load their shards from files, at first and again after a loss."""

import contextlib
import functools
import pickle
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from shuffled.base.errors import DataLostError, ReleasedError, SchemaError
from shuffled.base.extras import need_arrow
from shuffled.base.tasks import in_thread
from shuffled.client.core.handle import Holder, make_spec, open_handle
from shuffled.client.core.reading import Reading
from shuffled.client.dataset.handle import Dataset
from shuffled.client.dataset.loading import Contents, Loading
from shuffled.client.dataset.reader import RowReader
from shuffled.protocol import registry as m
from shuffled.rows.schemas.schema import MismatchError, OutputName
from shuffled.rows.stored.shards import ShardIndex
from shuffled.transfer.locations import Repair

if TYPE_CHECKING:
    from shuffled.sources.loading.corpus import Corpus


async def find_corpus(paths: Any, **options: Any) -> "Corpus":
    need_arrow("loading files")
    from shuffled.sources.loading.corpus import Corpus

    return await in_thread(lambda: Corpus(paths, **options))


async def open_part(whole: Holder, part: m.Part, outputs: int) -> "LoadedDataset":
    """It ends with its last hold."""
    await whole._begin("loading")
    variant, replicas = whole._spec.variant, whole._spec.replicas
    spec = make_spec("dataset", None, replicas, 0, outputs=outputs, variant=variant, part=part)
    return await open_handle(whole._connector, LoadedDataset, whole._name, spec)


class Sample:
    """What one process reads of the first file for all, in parts that last while they are held.

    The types are a shard without rows. The bytes that they were inferred from are another, if they
    had to be downloaded, so that the process which loads them need not download them again.
    """

    def __init__(self) -> None:
        self._types: Dataset | None = None
        self._head: Dataset | None = None

    async def agree_on_types(self, whole: Holder, corpus: "Corpus", timeout: float | None) -> None:
        async def head(_: int) -> Iterable[Any]:
            return ({"byte": np.frombuffer(corpus.read_head(), np.uint8)[None]} for _ in range(1))

        async def types(_: int) -> Iterable[Any]:
            return map(corpus.sample, [await self.head(timeout)])

        async def share(key: str, batches: Callable[[int], Awaitable[Iterable[Any]]]) -> Dataset:
            part = await open_part(whole, m.Part(whole._id, key), 1)
            operation = await part._begin("loading", timeout)
            contents = Contents(batches, corpus.name_shard)
            await Loading(operation, part._write_context, contents).complete()
            return part

        if corpus.needs_types:
            self._head = await share("head", head) if corpus.has_head else None
            self._types = await share("types", types)
            corpus.types = await self._types.schema

    async def head(self, timeout: float | None) -> bytes:
        """Nothing if it is lost, and the file is then read from its start."""
        if self._head is not None:
            with contextlib.suppress(DataLostError, ReleasedError):
                row: Any = await self._head.take([0], timeout=timeout)
                return bytes(row["byte"])
        return b""

    def drop_head(self) -> None:
        self._head = None


class LoadedDataset(Dataset):
    """Or a window of a stream. A copy in another process that lacks `prepare` can only read."""

    _corpus: "Corpus | None" = None
    _numbers: Sequence[int] = ()  # of its shards, in the corpus

    @functools.cached_property
    def _sample(self) -> Sample:
        return Sample()

    def __reduce__(self) -> tuple[object, ...]:
        state = {"_corpus": self._corpus, "_numbers": self._numbers}
        try:
            pickle.dumps(self._corpus and self._corpus.prepare)
        except (pickle.PicklingError, AttributeError, TypeError):
            state = {}
        return *super().__reduce__(), state

    async def _load_from(
        self, corpus: "Corpus", numbers: Sequence[int], timeout: float | None
    ) -> None:
        async def batches(shard: int) -> Iterable[Any]:
            is_first = corpus.begins_in_head(number := numbers[shard])
            return corpus.batches(number, await self._sample.head(timeout) if is_first else b"")

        self._corpus, self._numbers = corpus, numbers
        operation = await self._begin("loading", timeout)
        if not (await operation.call(m.ClaimShard(self._id))).left:
            return
        await self._sample.agree_on_types(self, corpus, timeout)
        contents = Contents(batches, lambda shard: corpus.name_shard(numbers[shard]))
        with self._naming_files():
            await Loading(operation, self._write_context, contents).complete()
        if self._spec.part is None:  # a stream reads its files again in each epoch
            self._sample.drop_head()

    def _repair(self, timeout: float | None) -> Repair | None:
        if (corpus := self._corpus) is None:
            return None

        async def load_again(_: DataLostError) -> None:
            await self._load_from(corpus, self._numbers, timeout)

        return load_again

    async def _new_reader(self, reading: Reading) -> RowReader:
        with self._naming_files():
            reader = await super()._new_reader(reading)
        if self._corpus:
            naming = (
                self._corpus,
                self._numbers,
                reader.shards,
                None if self._spec.part else self._label,
            )
            reader.name_row = functools.partial(_name_row, *naming)
        return reader

    @contextlib.contextmanager
    def _naming_files(self) -> Iterator[None]:
        try:
            yield
        except MismatchError as mismatch:
            if (corpus := self._corpus) is None:
                raise
            raise SchemaError(
                mismatch.difference(
                    lambda at: (
                        corpus.name_shard(self._numbers[at.number])
                        if isinstance(at, OutputName)
                        else at
                    )
                )
                + ": pass schema or columns, or make prepare return the same types for all tables"
            ) from None


def _name_row(
    corpus: "Corpus", numbers: Sequence[int], shards: ShardIndex, dataset: str | None, row: int
) -> str:
    shard = shards.shard.item(shards.first_row.searchsorted(row, "right") - 1)
    in_files = f"row {row - shards.rows_of(shard).start} of {corpus.name_shard(numbers[shard])}"
    return f"row {row} of {dataset}, which is {in_files}" if dataset else in_files
