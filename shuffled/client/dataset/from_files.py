"""Datasets that load their shards from files, at first and again after a loss."""

import asyncio
import contextlib
import contextvars
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shuffled.base.checks import check_int
from shuffled.base.errors import (
    AbortedError,
    MisfitError,
    OutOfSpaceError,
    ReleasedError,
    RetypeError,
    SchemaError,
    ShuffledError,
)
from shuffled.base.extras import need_arrow
from shuffled.base.tasks import in_thread
from shuffled.client.core.reading import Reading
from shuffled.client.core.recovery import Recompute
from shuffled.client.core.reference import Reference, open_name
from shuffled.client.core.session import Connector
from shuffled.client.core.user_thread import user_thread
from shuffled.client.dataset.handle import Dataset
from shuffled.client.dataset.reader import RowReader
from shuffled.loader.sources import LoaderInput
from shuffled.protocol.claims import Claim, MissingOutputs
from shuffled.protocol.codec import Failure, replace
from shuffled.protocol.kinds.dataset import DatasetSpec, DropBases
from shuffled.protocol.kinds.stream import StreamSpec, WindowSpec
from shuffled.protocol.registry import HEARTBEAT_S, MAX_REASON_CHARS, Abort, AskSecret, Release
from shuffled.rows.schemas.schema import MismatchError, OutputName
from shuffled.rows.stored.shards import ShardIndex
from shuffled.transfer.locations import Repair

if TYPE_CHECKING:
    from shuffled.sources.loading.corpus import Corpus

log = logging.getLogger("shuffled")

MAX_PREPARE_WORKERS = 1024


async def find_corpus(
    connector: Connector, paths: Any, prepare: Any, workers: int | None, **options: Any
) -> "Corpus":
    """List the files. All else that needs pyarrow, which is optional, is imported after this."""
    need_arrow("loading files")
    if workers is not None:
        workers = check_int(workers, "prepare_workers", 0, MAX_PREPARE_WORKERS)
    if prepare is not None and (pool := connector.session().pool(workers)):
        await in_thread(pool.start_ahead)
    from shuffled.sources.loading.corpus import Corpus

    context = contextvars.Context()
    if prepare is not None:  # It takes the caller's settings for decimals, which lie in a context.
        with user_thread() as thread:
            context = await thread.run(contextvars.copy_context)
    corpus = await in_thread(
        context.run, lambda: Corpus(paths, prepare=prepare, workers=workers, **options)
    )
    if corpus.has_credentials:
        corpus.secret = await _ask_secret(connector)
    return corpus


async def decrypt(connector: Connector, corpus: "Corpus") -> None:
    """Make a corpus that has come from a pickle usable. Only a client of its cluster can."""
    if corpus.is_encrypted:
        await in_thread(corpus.decrypt, await _ask_secret(connector))


async def _ask_secret(connector: Connector) -> str:
    session = connector.session()
    return await session.registry.call(AskSecret(), session.deadline("opening files"))


async def open_stream(
    connector: Connector,
    name: str,
    corpus: "Corpus",
    storage: dict[str, Any],
    timeout: float | None,
) -> Reference[StreamSpec]:
    """`storage` has the fields of the spec that all kinds of data have."""
    from shuffled.client.dataset.identifying import identify, log_replacement

    await identify(connector, name, corpus, timeout)
    spec = StreamSpec(outputs=len(corpus.sizes), origin=corpus.origin, **storage)
    log_replacement(reference := await open_name(connector, name, spec, timeout))
    return reference


async def load_dataset(
    connector: Connector,
    name: str,
    corpus: "Corpus",
    storage: dict[str, Any],
    timeout: float | None,
) -> Dataset:
    """Load a dataset with the types of its first rows, and again if later rows need others.

    The process that finds out aborts the dataset, so all who wait for it begin again. A note spares
    later loads the first attempt, in which `prepare` would be given tables that no cache has.
    """
    from shuffled.client.dataset.identifying import identify, log_replacement
    from shuffled.sources.cache import NOTES

    memo, key = await identify(connector, name, corpus, timeout), corpus.survey_key
    surveys = bool(corpus.prepare and await memo.get(key, NOTES))
    spec = DatasetSpec(outputs=len(corpus.sizes), origin=corpus.origin, surveys=surveys, **storage)
    while True:
        log_replacement(reference := await open_name(connector, name, spec, timeout))
        try:
            async with releasing_if_unloadable(reference):
                return await _load(reference, corpus, timeout)
        except RetypeError as error:
            log.info("inferring the types of %s from all rows, as %s", reference.label, error)
            with contextlib.suppress(ShuffledError):  # The process that aborted it may have died.
                await reference.end("releasing", Release(reference.id))
            await memo.put({key: b"yes"}, NOTES)
            spec = replace(spec, surveys=True)


async def _load(
    reference: Reference[DatasetSpec], corpus: "Corpus", timeout: float | None
) -> Dataset:
    corpus.types.inferred = None
    files = FileShards(reference, corpus, range(reference.spec.outputs), reference.id)
    operation = await reference.begin("loading", timeout)
    try:
        await files.load(timeout)
    except OutOfSpaceError:
        if not reference.replaced:
            raise
        await operation.call(DropBases(reference.id))  # The earlier version may take the room.
        await asyncio.sleep(HEARTBEAT_S)
        await files.load(timeout)
    if reference.replaced:
        await operation.call(DropBases(reference.id))
    dataset = LoadedDataset(reference, files)
    await dataset.count(timeout=timeout)  # which checks that the shards' types agree
    if corpus.types.may_lack_columns:
        await in_thread(corpus.types.check_loaded, await dataset.take([], timeout=timeout))
    return dataset


@contextlib.asynccontextmanager
async def releasing_if_unloadable(
    reference: Reference[DatasetSpec] | Reference[StreamSpec],
) -> AsyncIterator[None]:
    """Free the name of a dataset or a stream whose arguments do not fit its files.

    No process could ever load it, and the call with the right arguments would be a conflict. The
    other processes that wait for it raise the same error.
    """
    from shuffled.sources.loading.shard_load import IN_PREPARE

    try:
        yield
    except (AbortedError, ReleasedError) as error:
        if error.cause:
            raise error.cause from None
        raise
    except (SchemaError, ValueError) as error:
        # `prepare` may fail in one process alone, and the others then take over its shards.
        if not any(note.startswith(IN_PREPARE) for note in getattr(error, "__notes__", ())):
            cause = Failure.of(error, MAX_REASON_CHARS)
            reason = f"a process could not load it: {cause.message}"
            with contextlib.suppress(ShuffledError):
                await reference.end("aborting", Abort(reference.id, reason, cause))
                await reference.end("releasing", Release(reference.id))
        raise


@dataclass(frozen=True)
class FileShards:
    """This class ties the shards of a dataset, or of a stream's window, to the files that they come
    from.
    """

    reference: Reference[DatasetSpec] | Reference[WindowSpec]
    corpus: "Corpus"
    numbers: Sequence[int]  # of its shards, in the corpus
    owner: bytes  # the id of the dataset or the stream, which has the inferred types

    @property
    def _surveys(self) -> bool:
        return isinstance(spec := self.reference.spec, DatasetSpec) and bool(spec.surveys)

    @property
    def _has_base(self) -> bool:
        """Whether the name's earlier version was prepared in the same way."""
        old = getattr(self.reference.replaced, "origin", None)
        return old is not None and old.recipe == self.corpus.origin.recipe

    async def load(self, timeout: float | None) -> None:
        """Return once all shards are there, and meanwhile share in the loading."""
        from shuffled.client.dataset.loading import ShardLoading, TypeInference

        operation = await self.reference.begin("loading", timeout)
        if not (await operation.call(Claim(MissingOutputs(operation.collection)))).left:
            return
        await decrypt(self.reference.connector, self.corpus)
        loading = ShardLoading(operation, self.corpus, self.numbers, has_base=self._has_base)
        try:
            if self.corpus.types.needs_inference(of_all_rows=self._surveys):
                inference = TypeInference(operation, self.corpus, self.owner, self._surveys)
                self.corpus.types.inferred = await inference.types()
            with self._naming_files():
                await loading.run()
        finally:
            self.corpus.types.forget_sample()

    def repair(self, timeout: float | None) -> Repair:
        return lambda _: self.load(timeout)

    async def naming(self, opening: Awaitable[RowReader]) -> RowReader:
        """Wait for a reader, and have its errors name files in place of shards."""
        with self._naming_files():
            reader = await opening
        reader.name_row = functools.partial(self._name_row, reader.shards)
        return reader

    def _name_row(self, shards: ShardIndex, row: int) -> str:
        shard = shards.shard.item(shards.first_row.searchsorted(row, "right") - 1)
        in_files = f"row {row - shards.rows_of(shard).start} of {self._name_shard(shard)}"
        if self.owner != self.reference.id:  # the number in a window would mean nothing to a user
            return in_files
        return f"row {row} of {self.reference.label}, which is {in_files}"

    def _name_shard(self, shard: int) -> str:
        return self.corpus.name_shard(self.numbers[shard])

    @contextlib.contextmanager
    def _naming_files(self) -> Iterator[None]:
        try:
            yield
        except MismatchError as mismatch:
            difference = mismatch.difference(
                lambda at: self._name_shard(at.number) if isinstance(at, OutputName) else at
            )
            if self.corpus.types.may_change and not self._surveys:
                raise RetypeError(difference) from None
            raise MisfitError(
                f"{difference}: pass schema or columns, or make prepare return the same types for "
                "all tables"
            ) from None


class LoadedDataset(Dataset):
    """This is a dataset whose shards are loaded from files, and are loaded again if they are lost.

    If `prepare` cannot be pickled, a pickled copy is a plain dataset, which can only read.
    """

    def __init__(self, reference: Reference[DatasetSpec], files: FileShards) -> None:
        super().__init__(reference)
        self._files = files

    def __reduce__(self) -> tuple[object, ...]:
        corpus = self._files.corpus
        if not corpus.is_encrypted and corpus.prepare and not corpus.prepare.can_be_pickled:
            return Dataset, (self._reference,)
        return LoadedDataset, (self._reference, self._files)

    async def _loader_input(self, recompute: Recompute | None) -> LoaderInput:
        await decrypt(self._reference.connector, self._files.corpus)
        return await super()._loader_input(recompute)

    def _former_files(self) -> Iterable[str]:
        return self._files.corpus.former_digests()

    def _repair(self, timeout: float | None) -> Repair | None:
        return self._files.repair(timeout)

    async def _new_reader(self, reading: Reading) -> RowReader:
        await decrypt(self._reference.connector, self._files.corpus)
        return await self._files.naming(super()._new_reader(reading))
