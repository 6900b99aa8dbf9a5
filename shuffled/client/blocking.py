"""The blocking API. Each call runs the asyncio one on the event loop in the background.

The stretches between "Generated from" and "End of generated code" are written by `make generate`.
To change one, change the asyncio class that it names.
"""

import builtins
from collections.abc import (
    AsyncIterable,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from typing import Any, Generic, Self, TypeVar

from shuffled.base.checks import FilePath
from shuffled.base.deadline import DEFAULT_TIMEOUT_S
from shuffled.client import client, event_loop, mixture, stream
from shuffled.client.block import OnProgress
from shuffled.client.client import DEFAULT_CAPACITY, DEFAULT_KEEP, DEFAULT_REPLICAS, Node
from shuffled.client.core.reading import Size
from shuffled.client.core.recovery import Recompute
from shuffled.client.core.writer import IfExists
from shuffled.client.dataset import handle as dataset
from shuffled.client.queue import handle as queue
from shuffled.client.queue import loader as queue_loader
from shuffled.client.queue.encoding import encode
from shuffled.client.queue.handle import K
from shuffled.client.queue.keys import Key
from shuffled.client.queue.loader import QueueItem
from shuffled.client.shuffle import handle as shuffle
from shuffled.client.weights import handle as weights
from shuffled.client.weights import streaming
from shuffled.loader import loader
from shuffled.loader.batching import Tail
from shuffled.loader.loader import Item
from shuffled.protocol.frames import Compression
from shuffled.rows.schemas.schema import Batch

Async = TypeVar("Async")


class _Wrapper(Generic[Async]):
    """This is the base of the blocking classes, each of which calls its asyncio twin."""

    def __init__(self, aio: Async) -> None:
        self._aio = aio

    def __repr__(self) -> str:
        return repr(self._aio)


def _unwrapped(sources: Any) -> Any:
    if not isinstance(sources, Mapping):
        return sources
    return {getattr(source, "_aio", source): weight for source, weight in sources.items()}


class Shuffle(_Wrapper[shuffle.Shuffle]):
    # Generated from shuffle.Shuffle.
    """A shuffle takes rows as maps, and gives them as partitions. `Client.shuffle` makes one.

    The data stays for as long as a connected client has a handle to it. A handle can be pickled.
    Once the shuffle is released or aborted, reads and writes raise `ReleasedError` or
    `AbortedError`.
    """

    @property
    def maps(self) -> int:
        """The number of maps that must be written before a read."""
        return self._aio.maps

    @property
    def partitions(self) -> int:
        """The number of partitions that the rows are divided into."""
        return self._aio.partitions

    def write(
        self, map_id: int, data: Any, *, partition_ids: Any = None, if_exists: IfExists = "check"
    ) -> None:
        """Write all rows of one map.

        On return the map is committed and has its replicas, and its arrays may be reused. A write
        never waits for readers.

        Args:
            map_id: From 0 to `maps - 1`.
            data: A batch, or an iterable or async iterable of batches. A batch is a dict of NumPy
                arrays or tensors, or a table from pyarrow, pandas or Polars.
            partition_ids: The partition of each row of the whole map. It is needed if the shuffle
                has neither `by` nor `seed`, and refused otherwise.
            if_exists: What to do if the map was written before. With "check", the same rows change
                nothing or restore a lost map, and other rows are an error. With "keep", an
                earlier attempt that is still stored stays, whatever its rows.

        Raises:
            ConflictError: The map was committed before with other rows, types or order.
            SchemaError: The columns do not fit the declared schema, or those of other maps.
            OutOfSpaceError: No node has room for the map.
            DataLostError: A node failed after it had part of an iterator, which cannot be repeated.
        """
        event_loop.run(
            self._aio.write(map_id, data, partition_ids=partition_ids, if_exists=if_exists),
            begins_early=True,
        )

    def write_blocks(
        self, map_id: int, blocks: Mapping[int, Any], *, if_exists: IfExists = "check"
    ) -> None:
        """Write one map as raw bytes, for programs that encode their rows themselves.

        Args:
            map_id: From 0 to `maps - 1`.
            blocks: The bytes for each partition that gets some from this map.
            if_exists: As for `write`.

        Raises:
            ConflictError: The map was committed before with other bytes.
            SchemaError: Another map of the shuffle holds rows.
            OutOfSpaceError: No node has room for the map.
        """
        event_loop.run(
            self._aio.write_blocks(map_id, blocks, if_exists=if_exists), begins_early=True
        )

    def read(
        self, partition: int, *, timeout: float | None = None, recompute: Recompute | None = None
    ) -> Generator[Batch]:
        """Read one partition a batch at a time, once all maps are written.

        Memory stays bounded, unless the shuffle has a seed: then the whole partition is fetched
        first, so that it can be permuted.

        Args:
            partition: From 0 to `partitions - 1`.
            timeout: Seconds without progress after which to give up. By default the client's.
            recompute: A function that is given the id of a lost map, and writes that map again.
                The read then goes on. Under asyncio it may be a coroutine function.

        Returns:
            An iterator over batches of about 16 MiB. An empty partition gives one without rows.

        Raises:
            DeadlineError: Some maps were not written in time. Its `missing` lists them.
            DataLostError: Some maps have no copy left, and `recompute` did not restore them.
            SchemaError: The maps have columns that cannot be joined, or hold raw bytes.
        """
        return event_loop.iterate(self._aio.read(partition, timeout=timeout, recompute=recompute))

    def read_all(
        self, partition: int, *, timeout: float | None = None, recompute: Recompute | None = None
    ) -> Batch:
        """Read one partition as a single batch, once all maps are written.

        Args:
            partition: From 0 to `partitions - 1`.
            timeout: Seconds without progress after which to give up. By default the client's.
            recompute: A function that is given the id of a lost map, and writes that map again.
                The read then goes on. Under asyncio it may be a coroutine function.

        Returns:
            All rows of the partition.

        Raises:
            DeadlineError: Some maps were not written in time. Its `missing` lists them.
            DataLostError: Some maps have no copy left, and `recompute` did not restore them.
            SchemaError: The maps have columns that cannot be joined, or hold raw bytes.
        """
        return event_loop.run(self._aio.read_all(partition, timeout=timeout, recompute=recompute))

    def read_many(
        self,
        partitions: Iterable[int],
        *,
        timeout: float | None = None,
        recompute: Recompute | None = None,
    ) -> Generator[tuple[int, Batch]]:
        """Read several partitions, once all maps are written.

        This is the fastest way to read many, because they are fetched together and ahead of use.

        Args:
            partitions: The numbers of the partitions.
            timeout: Seconds without progress after which to give up. By default the client's.
            recompute: A function that is given the id of a lost map, and writes that map again.
                The read then goes on. Under asyncio it may be a coroutine function.

        Returns:
            An iterator over `(partition, batch)` pairs, in the order asked.

        Raises:
            DeadlineError: Some maps were not written in time. Its `missing` lists them.
            DataLostError: Some maps have no copy left, and `recompute` did not restore them.
            SchemaError: The maps have columns that cannot be joined, or hold raw bytes.
        """
        return event_loop.iterate(
            self._aio.read_many(partitions, timeout=timeout, recompute=recompute)
        )

    def read_blocks(
        self, partition: int, *, timeout: float | None = None, recompute: Recompute | None = None
    ) -> Generator[tuple[int, bytes]]:
        """Read the raw bytes that `write_blocks` gave to a partition, once all maps are written.

        Args:
            partition: From 0 to `partitions - 1`.
            timeout: Seconds without progress after which to give up. By default the client's.
            recompute: A function that is given the id of a lost map, and writes that map again.
                The read then goes on. Under asyncio it may be a coroutine function.

        Returns:
            An iterator over `(map_id, bytes)` pairs, in the order of the maps.

        Raises:
            DeadlineError: Some maps were not written in time. Its `missing` lists them.
            DataLostError: Some maps have no copy left, and `recompute` did not restore them.
            SchemaError: The shuffle holds rows.
        """
        return event_loop.iterate(
            self._aio.read_blocks(partition, timeout=timeout, recompute=recompute)
        )

    def sizes(self, *, timeout: float | None = None) -> list[Size]:
        """Measure each partition without reading its rows, once all maps are written.

        Args:
            timeout: Seconds without progress after which to give up. By default the client's.

        Returns:
            A named tuple `(rows, bytes)` for each partition.

        Raises:
            DeadlineError: Some maps were not written in time.
            DataLostError: Some maps have no copy left.
        """
        return event_loop.run(self._aio.sizes(timeout=timeout))

    def missing(self) -> list[int]:
        """Find the maps or shards that must be written before a read can succeed.

        Returns:
            The ids of those that are not yet written or have no live copy, in order.

        Raises:
            ReleasedError: The data was released or has expired.
            AbortedError: Someone has called `abort`.
        """
        return event_loop.run(self._aio.missing())

    def abort(self, reason: object) -> None:
        """Free the data, and make every waiting and later call fail with `AbortedError`.

        The name stays taken until it is released or expires.

        Args:
            reason: Text or an exception, which the other processes see in their errors.
        """
        event_loop.run(self._aio.abort(reason))

    @property
    def name(self) -> str:
        """The name under which it was created."""
        return self._aio.name

    def release(self) -> None:
        """Free the data on all nodes, and free the name for another use.

        Later reads and writes through any handle to this data raise `ReleasedError`.
        """
        event_loop.run(self._aio.release())

    # End of generated code.


class Epoch(_Wrapper[loader.Epoch[Item]]):
    # Generated from loader.Epoch.
    """This iterates over one rank's batches of an epoch. For a dataset, `len` is the steps left.

    After an error or Ctrl-C it can be asked again, and goes on with the batch that was due.
    """

    # End of generated code.

    def __len__(self) -> int:
        return len(self._aio)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        return self._aio._next_blocking(event_loop.run)


class Loader(_Wrapper[loader.Loader[Item]]):
    # Generated from loader.Loader.
    """A loader gives one rank's batches, in a new order each epoch. The method `loader` makes one.

    A loop over the loader goes on from the position in `state_dict` to the end of that epoch, also
    after a `break`. For a mixture it never ends. For a dataset, `len` is an epoch's steps.
    """

    @property
    def current_epoch(self) -> int:
        """The epoch of the next batch. For a mixture, it is the lowest among the sources."""
        return self._aio.current_epoch

    @property
    def repeated(self) -> bool:
        """Whether the batch that was last handed out only repeats a row of its epoch.

        With `tail="even"`, that happens only where the last step has fewer rows than ranks and
        cannot borrow any, as with batches of 1. Leave such a batch out of an evaluation.
        """
        return self._aio.repeated

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop over the loader. For a mixture, this does nothing.

        Args:
            epoch: If this is the current epoch, the position stays. Otherwise it moves to the start
                of this epoch.
        """
        self._aio.set_epoch(epoch)

    def epoch(self, epoch: int) -> Epoch[Item]:
        """Iterate over this rank's batches of one epoch.

        The epoch of a loaded checkpoint begins at the checkpoint's position, however often this is
        called. Any other epoch begins at its start.

        Args:
            epoch: The number of the epoch, which decides the order together with the seed.

        Returns:
            An iterator over the batches, or over what `transform` makes of them.

        Raises:
            ShuffledError: This is a worker of torch's `DataLoader`, where rows would be repeated.
            TypeError: The loader is that of a mixture, which has no epochs.
        """
        return Epoch(self._aio.epoch(epoch))

    def state_dict(self) -> dict[str, Any]:
        """Make a checkpoint of the position after the last batch that was handed out.

        Returns:
            A small dict that JSON can hold. It is the same on all ranks after the same step.
        """
        return self._aio.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a checkpoint, which may come from another batch size or number of ranks.

        Args:
            state: The `state_dict` of a loader, or of a class of `shuffled.torch`.

        Raises:
            ValueError: The checkpoint was made with another seed or fingerprint, or with other
                rows. If a stream's window has other rows, the first batch raises this.
        """
        self._aio.load_state_dict(state)

    # End of generated code.

    def __iter__(self) -> Iterator[Item]:
        yield from Epoch(self._aio._rest())

    def __len__(self) -> int:
        return len(self._aio)

    def __bool__(self) -> bool:
        return True  # with or without a length


class Stream(_Wrapper[stream.Stream]):
    # Generated from stream.Stream.
    """A stream gives loaders its files a window at a time. `Client.stream_from_files` makes one.

    Each epoch deals the shards to windows at random, so that each draws evenly from the files. The
    rows of one window are permuted across all ranks, while the next window loads.
    """

    def loader(
        self,
        batch_size: int,
        *,
        seed: int | None,
        rank: int | None = None,
        world_size: int | None = None,
        tail: Tail = "even",
        transform: Callable[[Any], Item] | None = None,
        workers: int = 0,
        columns: Sequence[str] | None = None,
    ) -> Loader[Item]:
        """Make a loader of this rank's batches. Nothing is loaded before its first batch.

        The order depends only on the seed, the epoch, the rows and the size of the windows. Each
        row comes once in an epoch, and batches run on from one window into the next.

        Args:
            batch_size: The rows in one batch of one rank.
            seed: The same on all ranks. With None, every epoch is in the order of the files.
            rank: This process's number, from 0 to `world_size - 1`. A job of several ranks must
                pass both.
            world_size: The number of processes that share each epoch.
            tail: What happens to the last, short step of an epoch, as for `Dataset.loader`.
            transform: A function of a batch, whose result is handed out in the batch's place.
            workers: The threads that run `transform` ahead of use. With 0, it runs as each batch is
                asked for.
            columns: The columns of the batches, in this order. By default all.

        Returns:
            A loader at the start of epoch 0.
        """
        return Loader(
            event_loop.run(
                self._aio.loader(
                    batch_size,
                    seed=seed,
                    rank=rank,
                    world_size=world_size,
                    tail=tail,
                    transform=transform,
                    workers=workers,
                    columns=columns,
                )
            )
        )

    @property
    def name(self) -> str:
        """The name under which it was created."""
        return self._aio.name

    def release(self) -> None:
        """Free the data on all nodes, and free the name for another use.

        Later reads and writes through any handle to this data raise `ReleasedError`.
        """
        event_loop.run(self._aio.release())

    # End of generated code.


class Tensors(_Wrapper[streaming.Tensors]):
    # Generated from streaming.Tensors.
    """This iterator yields the `(name, tensor)` pairs of one version. `Weights.tensors` makes one.

    The version is held from the first pair until all are fetched, or this is closed or dropped.
    """

    @property
    def version(self) -> int | None:
        """The number of the version, or None until the first pair has been asked for."""
        return self._aio.version

    def close(self) -> None:
        """Stop early, and let the version go."""
        event_loop.run(self._aio.close())

    # End of generated code.

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[str, Any]:
        return self._aio._next_blocking(event_loop.run)


class Weights(_Wrapper[weights.Weights]):
    # Generated from weights.Weights.
    """A series of weights keeps versions of a model's state. `Client.weights` makes one.

    A version that has appeared never changes. The series stays for as long as a connected client
    has a handle to it.
    """

    def publish(
        self,
        version: int,
        state: Any,
        *,
        dtype: Any = None,
        rank: int = 0,
        world_size: int = 1,
        attempt: str | None = None,
    ) -> bool:
        """Send this rank's part of a version, without waiting for any other rank.

        The version is the union of all ranks' keys, and appears once all of them have sent theirs.
        On return, the tensors may be changed.

        Args:
            version: A number that grows from one version to the next, such as the step.
            state: A dict that `put` would take, and that may also hold DTensors and modules. A
                plain tensor counts as a whole one, so all ranks that send it must send the same
                values. It may also be a module, or an iterator or async iterator of
                `(name, tensor)`, of which each tensor is copied before the next is asked for.
            dtype: The type in which tensors of float32 or float64 are sent, such as
                `torch.bfloat16`. Or a function that is given the name and the tensor of each of
                those, and returns a type, or None to keep the tensor's own.
            rank: This process's number, from 0 to `world_size - 1`.
            world_size: The number of processes that send a part of this version.
            attempt: Text that all ranks of one run share, and that differs after a restart. When a
                new attempt completes a version, all with that number or a higher one are abandoned.
                A client from `shuffled.torch.init` supplies it. Any other must pass it if
                `world_size` is above 1. A publisher without one is an attempt of its own.

        Returns:
            True, or False if the version has appeared already with just this part from this rank.

        Raises:
            ConflictError: The number is not above the newest of this attempt, and the version is
                not the same again. Or a later attempt has begun. Or this part would complete the
                version, and the ranks disagree on a value, a shape or a dtype, or have left
                elements out.
            SchemaError: `dtype` would make a finite value infinite.
            ValueError: The state has float8 tensors, and `dtype` is not a function.
            DataLostError: The part of another rank was lost before this one came.
            OutOfSpaceError: No node has room for the part.
        """
        return event_loop.run(
            self._aio.publish(
                version, state, dtype=dtype, rank=rank, world_size=world_size, attempt=attempt
            )
        )

    def load(
        self,
        into: Any = None,
        *,
        after: int | None = None,
        version: int | None = None,
        abandoned: bool = False,
        cast: bool = False,
        strict: bool = True,
        timeout: float | None = None,
    ) -> tuple[int, Any]:
        """Read a version, and wait for it if it has not appeared.

        A load never mixes versions. Once begun, it finishes whatever is published meanwhile.

        Args:
            into: A module, or a state, whose tensors are filled in place, on any device. It may
                leave tensors out. A DTensor fetches only its own part. Without `into`, the tensors
                come back whole and on the CPU.
            after: Read the newest version, once there is a later one than this. If this handle has
                returned the number, that is also a lower or equal one of a new attempt.
            version: Read exactly this version.
            abandoned: Read a version that a new attempt has abandoned, by default the highest such.
            cast: Convert between floats of 16 bits or more, where `into` has another type than was
                published. A tensor that gets a narrower range is read twice, first to check it.
            strict: With False, a tensor of `into` that the version lacks stays as it is, and is
                left out of the result.
            timeout: Seconds without progress after which to give up. By default the client's.

        Returns:
            The version's number and its state. With `into`, the state has the tensors of `into`
                and all values that are not tensors.

        Raises:
            SchemaError: `into` has a tensor that the version lacks, or one with another shape or
                dtype, or an empty dict or a plain value in place of tensors. Or it ties two names
                whose tensors differ, or a cast would make a finite value infinite. Nothing has been
                changed, unless the message says so.
            ReleasedError: `version` is not above the newest and is not kept, or is abandoned. Or
                `abandoned` is given, and no abandoned version is kept.
            DataLostError: A part of the version has no copy left.
            DeadlineError: No such version appeared in time.
        """
        return event_loop.run(
            self._aio.load(
                into,
                after=after,
                version=version,
                abandoned=abandoned,
                cast=cast,
                strict=strict,
                timeout=timeout,
            )
        )

    def tensors(
        self, version: int | None = None, *, after: int | None = None, timeout: float | None = None
    ) -> Tensors:
        """Read a version one tensor at a time, as an engine's own `load_weights` takes it.

        The tensors are whole, on the CPU and in the order in which they were published. Each has
        its own memory, so the caller may keep or change it. A tied tensor comes under each of its
        names. The keys of nested dicts are joined by dots, and other values are left out.

        Args:
            version: Read exactly this version. By default the newest is read.
            after: Read the newest version, once there is a later one than this, as in `load`.
            timeout: Seconds without progress after which to give up. By default the client's. The
                time that the caller spends between two tensors does not count.

        Returns:
            An iterator of `(name, tensor)`, whose `version` tells which version it reads. It raises
                the errors of `load`.
        """
        return Tensors(self._aio.tensors(version, after=after, timeout=timeout))

    def save(
        self,
        folder: FilePath,
        version: int | None = None,
        *,
        after: int | None = None,
        timeout: float | None = None,
    ) -> int:
        """Write the tensors of a version as safetensors files, with their index.

        The files have the names and tensors that `tensors` yields. They replace the folder's
        weights all at once, when they are complete and on the disk. Other files stay, such as
        `config.json`, those of a tokenizer, and weights in other formats. Replaced weights that
        `save` has not written move to a subfolder.

        Args:
            folder: A local folder, which is created if it is missing.
            version: Save exactly this version. By default the newest is saved.
            after: Save the newest version, once there is a later one than this, as in `load`.
            timeout: Seconds without progress after which to give up. By default the client's.

        Returns:
            The version's number.

        Raises:
            SchemaError: The version has no tensors, or one that safetensors cannot hold.
            FileExistsError: The folder has a `consolidated*.safetensors`, which vLLM would prefer.
            ReleasedError: `version` is not above the newest, and is not kept.
            DataLostError: A part of the version has no copy left.
            DeadlineError: No such version appeared in time.
        """
        return event_loop.run(self._aio.save(folder, version, after=after, timeout=timeout))

    def wait(self, after: int | None = None, timeout: float | None = None) -> int:
        """Wait for a version without loading it.

        Ranks that form one model let one of them call this or `prefetch`, and all pass the result
        to `load`. Only `prefetch` keeps the version until then.

        Args:
            after: Wait for a later version than this, as in `load`.
            timeout: Seconds without progress after which to give up. By default the client's.

        Returns:
            The number of the newest version.

        Raises:
            DeadlineError: No such version appeared in time.
        """
        return event_loop.run(self._aio.wait(after, timeout))

    def prefetch(
        self, after: int | None = None, version: int | None = None, timeout: float | None = None
    ) -> int:
        """Wait for a version, and bring it to this host's node while the engine goes on.

        The version then stays until this handle has loaded it, or has prefetched another. If it is
        abandoned meanwhile, it can still be read by its number, and the next call with that number
        as `after` returns at once. What the host has no node or no room for is left for the load
        to fetch.

        Args:
            after: Bring the newest version, once there is a later one than this, as in `load`.
            version: Bring exactly this version.
            timeout: Seconds without progress after which to give up. By default the client's.

        Returns:
            The version's number, to pass as `version` to the call that reads it.

        Raises:
            ReleasedError: `version` is not above the newest, and is not kept.
            DataLostError: A part of the version has no copy left.
            DeadlineError: No such version appeared in time.
        """
        return event_loop.run(self._aio.prefetch(after, version, timeout))

    def versions(self) -> list[int]:
        """List the versions that can be loaded.

        Returns:
            Their numbers, the lowest first.
        """
        return event_loop.run(self._aio.versions())

    @property
    def name(self) -> str:
        """The name under which it was created."""
        return self._aio.name

    def release(self) -> None:
        """Free the data on all nodes, and free the name for another use.

        Later reads and writes through any handle to this data raise `ReleasedError`.
        """
        event_loop.run(self._aio.release())

    # End of generated code.


class Mixture(_Wrapper[mixture.Mixture]):
    # Generated from mixture.Mixture.
    """A mixture draws from its sources by their weights, without end. `shuffled.mix` makes one."""

    def loader(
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
        return Loader(
            event_loop.run(
                self._aio.loader(
                    batch_size,
                    seed=seed,
                    rank=rank,
                    world_size=world_size,
                    transform=transform,
                    workers=workers,
                )
            )
        )

    # End of generated code.


class Dataset(_Wrapper[dataset.Dataset]):
    # Generated from dataset.Dataset.
    """A dataset takes rows as shards, and gives them in any order. `Client.dataset` makes one.

    The rows are numbered from 0, in the order of the shards. The data stays for as long as a
    connected client has a handle to it. A handle can be pickled. Once the dataset is released or
    aborted, reads and writes raise `ReleasedError` or `AbortedError`.
    """

    @property
    def shards(self) -> int:
        """The number of shards that must be written before a read."""
        return self._aio.shards

    @property
    def fingerprint(self) -> str | None:
        """The creator's name for this version of the data, if it gave one."""
        return self._aio.fingerprint

    @property
    def schema(self) -> Any:
        """The types of the columns, once all shards are written. Under asyncio, await it.

        It is a `pyarrow.Schema` for tables, and a dict of dtypes for arrays or tensors.
        """
        return event_loop.run(self._aio.schema)

    def write(self, shard_id: int, data: Any, *, if_exists: IfExists = "check") -> None:
        """Write all rows of one shard.

        On return the shard is committed and has its replicas, and its arrays may be reused.

        Args:
            shard_id: From 0 to `shards - 1`.
            data: A batch, or an iterable or async iterable of batches. A batch is a dict of NumPy
                arrays or tensors, or a table from pyarrow, pandas or Polars.
            if_exists: What to do if the shard was written before. With "check", the same rows
                change nothing or restore a lost shard, and other rows are an error. With "keep",
                an earlier attempt that is still stored stays, whatever its rows.

        Raises:
            ConflictError: The shard was committed before with other rows, types or order.
            SchemaError: The columns do not fit the declared schema, or those of other shards.
            OutOfSpaceError: No node has room for the shard.
            DataLostError: A node failed after it had part of an iterator, which cannot be repeated.
        """
        event_loop.run(self._aio.write(shard_id, data, if_exists=if_exists), begins_early=True)

    def count(self, *, timeout: float | None = None, recompute: Recompute | None = None) -> int:
        """Count the rows, once all shards are written.

        Args:
            timeout: Seconds without progress after which to give up. By default the client's.
            recompute: A function that is given the id of a lost shard, and writes that shard again.
                The read then goes on. Under asyncio it may be a coroutine function.

        Returns:
            The number of rows.

        Raises:
            DeadlineError: Some shards were not written in time. Its `missing` lists them.
            DataLostError: Some shards have no copy left, and `recompute` did not restore them.
        """
        return event_loop.run(self._aio.count(timeout=timeout, recompute=recompute))

    def sizes(self, *, timeout: float | None = None) -> list[Size]:
        """Measure each shard without reading its rows, once all shards are written.

        Args:
            timeout: Seconds without progress after which to give up. By default the client's.

        Returns:
            A named tuple `(rows, bytes)` for each shard.

        Raises:
            DeadlineError: Some shards were not written in time.
            DataLostError: Some shards have no copy left.
        """
        return event_loop.run(self._aio.sizes(timeout=timeout))

    def take(
        self,
        indices: Any,
        *,
        columns: Sequence[str] | None = None,
        timeout: float | None = None,
        recompute: Recompute | None = None,
    ) -> Batch:
        """Read rows by their numbers, once all shards are written.

        Args:
            indices: A sequence of row numbers, in any order and with any repeats.
            columns: The columns to return, in this order. By default all.
            timeout: Seconds without progress after which to give up. By default the client's.
            recompute: A function that is given the id of a lost shard, and writes that shard again.
                The read then goes on. Under asyncio it may be a coroutine function.

        Returns:
            Those rows in that order, as one batch.

        Raises:
            IndexError: A number is negative, or past the last row.
            DeadlineError: Some shards were not written in time. Its `missing` lists them.
            DataLostError: Some shards have no copy left, and `recompute` did not restore them.
        """
        return event_loop.run(
            self._aio.take(indices, columns=columns, timeout=timeout, recompute=recompute),
            begins_early=True,
        )

    def read(
        self, shard_id: int, *, timeout: float | None = None, recompute: Recompute | None = None
    ) -> Generator[Batch]:
        """Read one shard in stored order and in bounded memory, once all shards are written.

        Args:
            shard_id: From 0 to `shards - 1`.
            timeout: Seconds without progress after which to give up. By default the client's.
            recompute: A function that is given the id of a lost shard, and writes that shard again.
                The read then goes on. Under asyncio it may be a coroutine function.

        Returns:
            An iterator over batches of up to about 16 MiB. An empty shard gives one without rows.

        Raises:
            DeadlineError: Some shards were not written in time. Its `missing` lists them.
            DataLostError: Some shards have no copy left, and `recompute` did not restore them.
        """
        return event_loop.iterate(self._aio.read(shard_id, timeout=timeout, recompute=recompute))

    def loader(
        self,
        batch_size: int,
        *,
        seed: int | None,
        rank: int | None = None,
        world_size: int | None = None,
        tail: Tail = "even",
        transform: Callable[[Any], Item] | None = None,
        workers: int = 0,
        columns: Sequence[str] | None = None,
        recompute: Recompute | None = None,
    ) -> Loader[Item]:
        """Make a loader of this rank's batches, once all shards are written.

        Each epoch is a new permutation of all rows, which depends only on the seed, the epoch and
        the number of rows. At each step, the batches of all ranks are the next rows of that order.

        Args:
            batch_size: The rows in one batch of one rank.
            seed: The same on all ranks. With None, every epoch is in stored order.
            rank: This process's number, from 0 to `world_size - 1`. A job of several ranks must
                pass both.
            world_size: The number of processes that share each epoch.
            tail: What happens to the last, short step. "even" splits it among the ranks, and
                borrows rows from the step before if some rank would get none. Where that is
                impossible, that rank repeats a row, and the loader's `repeated` is true. "drop"
                leaves the step out. "pad" fills it with repeated rows, and gives every batch a
                boolean column `_pad` that marks them. "keep" splits it without borrowing, which
                may leave a rank a batch without rows.
            transform: A function of a batch, whose result is handed out in the batch's place.
            workers: The threads that run `transform` ahead of use. With 0, it runs as each batch is
                asked for.
            columns: The columns of the batches, in this order. By default all.
            recompute: A function that is given the id of a lost shard, and writes that shard again.
                The read then goes on. Under asyncio it may be a coroutine function.

        Returns:
            A loader at the start of epoch 0.

        Raises:
            ValueError: The dataset has no rows, or with `tail="drop"` fewer than one step takes. Or
                this process is one of several ranks, and `rank` or `world_size` is missing.
            DeadlineError: Some shards were not written in time. Its `missing` lists them.
            DataLostError: Some shards have no copy left, and `recompute` did not restore them.
        """
        return Loader(
            event_loop.run(
                self._aio.loader(
                    batch_size,
                    seed=seed,
                    rank=rank,
                    world_size=world_size,
                    tail=tail,
                    transform=transform,
                    workers=workers,
                    columns=columns,
                    recompute=recompute,
                )
            )
        )

    def missing(self) -> list[int]:
        """Find the maps or shards that must be written before a read can succeed.

        Returns:
            The ids of those that are not yet written or have no live copy, in order.

        Raises:
            ReleasedError: The data was released or has expired.
            AbortedError: Someone has called `abort`.
        """
        return event_loop.run(self._aio.missing())

    def abort(self, reason: object) -> None:
        """Free the data, and make every waiting and later call fail with `AbortedError`.

        The name stays taken until it is released or expires.

        Args:
            reason: Text or an exception, which the other processes see in their errors.
        """
        event_loop.run(self._aio.abort(reason))

    @property
    def name(self) -> str:
        """The name under which it was created."""
        return self._aio.name

    def release(self) -> None:
        """Free the data on all nodes, and free the name for another use.

        Later reads and writes through any handle to this data raise `ReleasedError`.
        """
        event_loop.run(self._aio.release())

    # End of generated code.

    def __len__(self) -> int:
        """The number of rows, as `count` gives it."""
        return self.count()

    def __bool__(self) -> bool:
        return True  # else `if dataset` would wait for all shards


class QueueLoader(_Wrapper[queue_loader.QueueLoader]):
    # Generated from queue_loader.QueueLoader.
    """A queue's loader gives one rank's items, a list at each step. `Queue.loader` makes one.

    A loop over it waits for items, and ends once the queue is finished and has no more. After a
    `break`, an error or Ctrl-C, it goes on with the step that was due.
    """

    def state_dict(self) -> dict[str, Any]:
        """Make a checkpoint of the position after the last step that this loader has yielded.

        Returns:
            A small dict that JSON can hold. It is the same on all ranks after the same step.
        """
        return self._aio.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a checkpoint, which may come from another batch size or number of ranks.

        The items that were handed out since then come again in the same order, and then new ones.

        Args:
            state: The `state_dict` of a loader of the same queue.

        Raises:
            ReleasedError: A later state has been committed. If another handle has done that since
                this loader was made, the next step raises it.
            ValueError: The state is of another queue.
        """
        self._aio.load_state_dict(state)

    # End of generated code.

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> list[QueueItem]:
        if (items := self._aio._hand_out(event_loop.run(self._aio._fetch_step()))) is None:
            raise StopIteration
        return items


class Queue(_Wrapper[queue.Queue]):
    # Generated from queue.Queue.
    """A queue carries items from producers to the ranks of a trainer. `Client.queue` makes one.

    An item stays until the trainer commits a checkpoint that lies after it. An exception that
    leaves a `with` block on the queue aborts it. A handle can be pickled.
    """

    def put(
        self,
        value: Any,
        *,
        key: Key | None = None,
        version: int | None = None,
        timeout: float | None = None,
    ) -> bool:
        """Add an item, and wait while `capacity` items are unread.

        On return the item has its replicas and outlives this process, and its arrays may be reused.

        Args:
            value: Anything that `Client.put` takes.
            key: Text, bytes, an integer or a tuple of those, which tells the item from all others.
            version: An integer for `discard`, such as that of the weights which made the item.
            timeout: Seconds without a trainer's step after which to give up. By default the
                client's.

        Returns:
            True, unless the queue has seen the key. Then nothing is stored. The key of a lost item
                restores that item in its place.

        Raises:
            DeadlineError: The queue has stayed full. Nothing is stored.
            OutOfSpaceError: No node has room beside the items that are not yet committed.
            ConflictError: The queue is finished.
            AbortedError: The queue was aborted after this handle was opened.
        """
        return event_loop.run(
            self._aio.put(encode(value, key), key=key, version=version, timeout=timeout)
        )

    def put_many(
        self,
        values: Iterable[Any] | AsyncIterable[Any],
        *,
        keys: Iterable[Key | None] | None = None,
        version: int | None = None,
        timeout: float | None = None,
    ) -> list[bool]:
        """Add many items in their order, as `put` would, but with one request for many of them.

        There may be more of them than `capacity`. If the call fails, the first of them may have
        been stored, and with `keys` it can simply be made again.

        Args:
            values: The values. An iterator is consumed in bounded memory.
            keys: The key of each value.
            version: The version of all of them.
            timeout: Seconds without a trainer's step after which to give up. By default the
                client's.

        Returns:
            For each value, what `put` would have returned.

        Raises:
            DeadlineError: The queue has stayed full.
            OutOfSpaceError: No node has room beside the items that are not yet committed.
            ConflictError: The queue is finished.
            AbortedError: The queue was aborted after this handle was opened.
        """
        return event_loop.run(
            self._aio.put_many(values, keys=keys, version=version, timeout=timeout)
        )

    def missing(self, keys: Iterable[K]) -> list[K]:
        """Find what producers have yet to put.

        Args:
            keys: The keys to ask about.

        Returns:
            Those that the queue has not seen, or whose items it has discarded or lost, in their
                order.
        """
        return event_loop.run(self._aio.missing(keys))

    def finish(self) -> None:
        """Say that no more items come, once all producers are done. Loaders then yield the rest."""
        event_loop.run(self._aio.finish())

    def loader(
        self,
        batch_size: int,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        timeout: float | None = None,
    ) -> QueueLoader:
        """Make a loader for one rank, which begins at the last commit.

        The lists of all ranks at one step, joined in the order of the ranks, are the next items.
        The last step of a finished queue may be shorter, and may give a rank an empty list.

        Args:
            batch_size: The number of items that a rank gets at each step, alike on all ranks.
            rank: This process's number, from 0 to `world_size - 1`. A job of several ranks must
                pass it.
            world_size: The number of processes that share each step.
            timeout: Seconds without a new item after which a step gives up. By default the
                client's.

        Returns:
            An iterator over lists of `QueueItem`.

        Raises:
            ValueError: A step of all ranks has more items than `capacity`.
        """
        return QueueLoader(
            event_loop.run(
                self._aio.loader(batch_size, rank=rank, world_size=world_size, timeout=timeout)
            )
        )

    def unread(self) -> int:
        """Count the items that no step has had yet. On a blocking handle, `len` does the same.

        Returns:
            Their number.
        """
        return event_loop.run(self._aio.unread())

    def commit(self, state: Mapping[str, Any]) -> None:
        """Free the items before a checkpoint. Call this once all ranks have saved it durably.

        Args:
            state: A loader's `state_dict`. If a later one was committed, nothing changes.

        Raises:
            ValueError: The state is of another queue.
        """
        event_loop.run(self._aio.commit(state))

    def discard(
        self, before: int | None = None, after: int | None = None, *, lost: bool = False
    ) -> int:
        """Drop unread items by their version. Their keys may be put again.

        Items without a version stay, and so do those that a step has had.

        Args:
            before: Drop the versions below this one, as they are stale.
            after: Drop the versions above this one, as the run has gone back to it. This includes
                the items of puts that are waiting for room.
            lost: Also give up all items that are lost, whether or not a step has had them.

        Returns:
            The number of items that were dropped.
        """
        return event_loop.run(self._aio.discard(before, after, lost=lost))

    def abort(self, reason: object) -> None:
        """Make every waiting and later call of the open handles fail with `AbortedError`.

        The items stay, and a handle that is opened later works, so the job can resume.

        Args:
            reason: Text or an exception, which the other processes see in their errors.
        """
        event_loop.run(self._aio.abort(reason))

    @property
    def name(self) -> str:
        """The name under which it was created."""
        return self._aio.name

    def release(self) -> None:
        """Free the data on all nodes, and free the name for another use.

        Later reads and writes through any handle to this data raise `ReleasedError`.
        """
        event_loop.run(self._aio.release())

    # End of generated code.

    def __len__(self) -> int:
        return self.unread()

    def __bool__(self) -> bool:
        return True  # also if it is empty

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        event_loop.run(self._aio.__aexit__(kind, error, trace))


class Client(_Wrapper[client.Client]):
    # Generated from client.Client.
    """A client opens, stores and lists the data of one cluster. `connect` makes one.

    A client can be pickled, and it survives a fork. The copy connects on first use, and closing it
    closes nothing of the original. In place of the token, a pickle holds a key that opens the
    cluster for a day.
    """

    def close(self) -> None:
        """End this client's connections, and its own node if it has one.

        Calls that are waiting fail. The client's own node first hands its data to another node. If
        there is none, the node stays until the other clients of the namespace are closing too, or
        until the timeout ends.
        """
        event_loop.run(self._aio.close())

    def nodes(self) -> builtins.list[Node]:
        """List the nodes of the cluster.

        Returns:
            The nodes that answer the registry, whether they are live or draining, sorted by name.
        """
        return event_loop.run(self._aio.nodes())

    def wait_for_nodes(self, n: int, timeout: float | None = None) -> builtins.list[Node]:
        """Wait until enough nodes are live.

        Args:
            n: How many nodes are needed.
            timeout: Seconds without progress after which to give up. By default the client's.

        Returns:
            All live nodes, sorted by name.

        Raises:
            DeadlineError: Too few nodes came. The message names those that did.
        """
        return event_loop.run(self._aio.wait_for_nodes(n, timeout))

    def shuffle(
        self,
        name: str,
        *,
        maps: int,
        partitions: int,
        by: str | Sequence[str] | None = None,
        seed: int | None = None,
        schema: Any = None,
        replicas: int | None = None,
        ttl: float | None = None,
    ) -> Shuffle:
        """Create a shuffle, or open it if it exists, so that every process can make the same call.

        An opener inherits the optional arguments that it leaves out. If the shuffle has neither
        `by` nor `seed`, each write says which partition each of its rows goes to.

        Args:
            name: Any text that no other shuffle, dataset or block of the namespace has.
            maps: The number of writes that make up the shuffle.
            partitions: The number of parts that the rows are divided into.
            by: A column, or a list of columns. Rows with equal values go to the same partition.
            seed: Put the rows in a random order, which is the same for the same seed and maps.
            schema: The types to cast every batch to as it is written: a `pyarrow.Schema`, or a dict
                of NumPy or torch dtypes by column.
            replicas: How many nodes keep a copy, on different hosts if there are enough. Default 1.
            ttl: Seconds that the data stays once no client has a handle to it. By default an hour.

        Returns:
            A handle, which keeps the data from expiring.

        Raises:
            ConflictError: The name is in use with other arguments.
        """
        return Shuffle(
            event_loop.run(
                self._aio.shuffle(
                    name,
                    maps=maps,
                    partitions=partitions,
                    by=by,
                    seed=seed,
                    schema=schema,
                    replicas=replicas,
                    ttl=ttl,
                )
            )
        )

    def dataset(
        self,
        name: str,
        *,
        shards: int | None = None,
        fingerprint: str | None = None,
        schema: Any = None,
        replicas: int | None = None,
        ttl: float | None = None,
        timeout: float | None = None,
    ) -> Dataset:
        """Create a dataset, or open it if it exists, so that every process can make the same call.

        An opener inherits the optional arguments that it leaves out.

        Args:
            name: Any text that no other shuffle, dataset or block of the namespace has.
            shards: The number of writes that make up the dataset. Each shard lies on one node, so
                have at least as many as nodes. Without `shards`, this waits for the creator.
            fingerprint: Your name for this version of the data. An opener that gives another is
                refused, and so is a checkpoint that was made with another.
            schema: The types to cast every batch to as it is written: a `pyarrow.Schema`, or a dict
                of NumPy or torch dtypes by column.
            replicas: How many nodes keep a copy, on different hosts if there are enough. Default 1.
            ttl: Seconds that the data stays once no client has a handle to it. By default an hour.
            timeout: Seconds to wait for the creator. By default the client's timeout.

        Returns:
            A handle, which keeps the data from expiring.

        Raises:
            ConflictError: The name is in use with other arguments.
            DeadlineError: Without `shards`, nobody created the dataset in time.
        """
        return Dataset(
            event_loop.run(
                self._aio.dataset(
                    name,
                    shards=shards,
                    fingerprint=fingerprint,
                    schema=schema,
                    replicas=replicas,
                    ttl=ttl,
                    timeout=timeout,
                )
            )
        )

    def dataset_from_files(
        self,
        name: str,
        paths: FilePath | Sequence[FilePath],
        *,
        format: str | None = None,
        format_options: Mapping[str, Any] | None = None,
        columns: Sequence[str] | None = None,
        schema: Any = None,
        prepare: Callable[[Any], Any] | None = None,
        prepare_workers: int | None = None,
        cache: FilePath | None = None,
        fingerprint: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        replicas: int = 1,
        ttl: float | None = None,
        timeout: float | None = None,
    ) -> Dataset:
        """Load files into a dataset, whose rows are numbered in the order of the files.

        Every process that reads the dataset makes the same call, and they share the loading. One
        process alone can load everything. If the name has the rows that these files and this
        `prepare` give now, nothing is loaded. Otherwise what differs is loaded, and open handles
        keep their rows. A shard that is lost later is loaded again from its file.

        Args:
            name: Any text that nothing else in the namespace has.
            paths: A file, a folder, a glob or a URL such as `s3://bucket/web/`, or a list of them.
            format: "parquet", "arrow", "npy", "jsonl", "text", "csv", "tsv" or "webdataset", where
                the files' names do not tell. With "files", each file is one row.
            format_options: What the files leave open: `header`, `separator`, `quotes`, `decimal`,
                `skip_lines`, `encoding`, `types` and `hive`, as for the flags of the file command.
            columns: The columns to read, in this order. By default all.
            schema: A `pyarrow.Schema` with the columns to read and their types. By default, JSON
                Lines and CSV get the types that hold all their values.
            prepare: A function that is given each `pyarrow.Table` of consecutive rows, and returns
                a batch with any number of rows. It must be deterministic.
            prepare_workers: The processes that run `prepare`. By default this process's share of
                the cores. With 0 it runs in this process, one call at a time.
            cache: A folder or a URL in which prepared rows are kept for later jobs. By default
                `SHUFFLED_CACHE`, and with "" none.
            fingerprint: Your name for this version of the data. It is needed only if `prepare` uses
                something whose changes cannot be seen, such as a database.
            storage_options: Keywords for the fsspec file system of the URLs, also of the cache's.
            replicas: How many nodes keep a copy, on different hosts if there are enough.
            ttl: Seconds that the data stays once no client has a handle to it. By default an hour.
            timeout: Seconds after which to give up if no process makes progress. By default the
                client's.

        Returns:
            A handle, once all shards are loaded.

        Raises:
            ConflictError: The ranks of this job would see different rows, or the name is in use for
                another kind of data.
            SchemaError: A value does not fit its column's type. The message names the file.
            FileNotFoundError: A path matches no file.
        """
        return Dataset(
            event_loop.run(
                self._aio.dataset_from_files(
                    name,
                    paths,
                    format=format,
                    format_options=format_options,
                    columns=columns,
                    schema=schema,
                    prepare=prepare,
                    prepare_workers=prepare_workers,
                    cache=cache,
                    fingerprint=fingerprint,
                    storage_options=storage_options,
                    replicas=replicas,
                    ttl=ttl,
                    timeout=timeout,
                )
            )
        )

    def stream_from_files(
        self,
        name: str,
        paths: FilePath | Sequence[FilePath],
        *,
        window: int | str | None = None,
        format: str | None = None,
        format_options: Mapping[str, Any] | None = None,
        columns: Sequence[str] | None = None,
        schema: Any = None,
        prepare: Callable[[Any], Any] | None = None,
        prepare_workers: int | None = None,
        cache: FilePath | None = None,
        fingerprint: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        replicas: int = 1,
        ttl: float | None = None,
        timeout: float | None = None,
    ) -> Stream:
        """Open files as a stream, which may be larger than the cluster and starts within seconds.

        Every process that reads the stream makes the same call. The call lists the files, and tries
        `prepare` on a few rows.

        Args:
            name: Any text that nothing else in the namespace has.
            paths: A file, a folder, a glob or a URL such as `s3://bucket/web/`, or a list of them.
            window: About how many bytes of the files are shuffled together. The nodes hold up to
                three windows at once. By default it is 1 GiB, or up to 8 GiB if that is needed for
                16 shards.
            format: As for `dataset_from_files`.
            format_options: As for `dataset_from_files`.
            columns: The columns to read, in this order. By default all.
            schema: As for `dataset_from_files`.
            prepare: As for `dataset_from_files`. Without a cache, it runs again in each epoch.
            prepare_workers: As for `dataset_from_files`.
            cache: As for `dataset_from_files`.
            fingerprint: As for `dataset_from_files`.
            storage_options: Keywords for the fsspec file system of the URLs, also of the cache's.
            replicas: How many nodes keep a copy of a window.
            ttl: Seconds that the name stays once no client has a handle to it. By default an hour.
            timeout: Seconds after which a loader gives up if no process makes progress. By default
                the client's.

        Returns:
            A handle, whose method `loader` gives the batches.

        Raises:
            ConflictError: The ranks of this job would see different rows, or the name is in use for
                another kind of data.
            FileNotFoundError: A path matches no file.
            ValueError: No `window` was given, and the shards are too large for the default to mix.
        """
        return Stream(
            event_loop.run(
                self._aio.stream_from_files(
                    name,
                    paths,
                    window=window,
                    format=format,
                    format_options=format_options,
                    columns=columns,
                    schema=schema,
                    prepare=prepare,
                    prepare_workers=prepare_workers,
                    cache=cache,
                    fingerprint=fingerprint,
                    storage_options=storage_options,
                    replicas=replicas,
                    ttl=ttl,
                    timeout=timeout,
                )
            )
        )

    def weights(
        self,
        name: str,
        *,
        keep: int = DEFAULT_KEEP,
        replicas: int = DEFAULT_REPLICAS,
        ttl: float | None = None,
    ) -> Weights:
        """Create a series of versions of a model's state, or open it if it exists.

        A caller that leaves `keep`, `replicas` or `ttl` out follows those who state them.

        Args:
            name: Any text that nothing else in the namespace has.
            keep: How many of the newest versions can be loaded.
            replicas: How many nodes keep a copy, on different hosts if there are enough.
            ttl: Seconds that it stays once no client has a handle to it. By default it stays
                until it is released.

        Returns:
            A handle, which keeps the series from expiring.

        Raises:
            ConflictError: The name is in use for something else, or with other arguments.
        """
        return Weights(
            event_loop.run(self._aio.weights(name, keep=keep, replicas=replicas, ttl=ttl))
        )

    def queue(
        self,
        name: str,
        *,
        capacity: int = DEFAULT_CAPACITY,
        replicas: int = DEFAULT_REPLICAS,
        ttl: float | None = None,
    ) -> Queue:
        """Create a queue from producers to the ranks of a trainer, or open it if it exists.

        A caller that leaves `capacity`, `replicas` or `ttl` out follows those who state them.

        Args:
            name: Any text that nothing else in the namespace has.
            capacity: How many items may be unread before producers wait.
            replicas: How many nodes keep a copy, on different hosts if there are enough.
            ttl: Seconds that it stays once no client has a handle to it. By default it stays
                until it is released.

        Returns:
            A handle, which keeps the queue from expiring.

        Raises:
            ConflictError: The name is in use for something else, or with other arguments.
        """
        return Queue(
            event_loop.run(self._aio.queue(name, capacity=capacity, replicas=replicas, ttl=ttl))
        )

    def put(
        self,
        name: str,
        value: Any,
        *,
        overwrite: bool = False,
        replicas: int | None = None,
        ttl: float | None = None,
    ) -> int:
        """Store a value under a name, as a block. Nothing is pickled.

        Args:
            name: Any text that no shuffle or dataset of the namespace has.
            value: Bytes, a NumPy array or scalar, a tensor, a table, None, a boolean, a number,
                text, or dicts, lists and tuples of those, such as a model's state dict. A pandas or
                Polars frame comes back as a `pyarrow.Table`, and a tensor comes back on the CPU.
            overwrite: Make a new version if the name is taken. Without it, putting the same content
                again changes nothing.
            replicas: How many nodes keep a copy, on different hosts if there are enough. Default 1.
            ttl: Seconds from now for which the block stays. By default an hour.

        Returns:
            The version. Versions count from 1, and go on counting after a `delete`.

        Raises:
            ConflictError: Without `overwrite`, the name has other content.
            OutOfSpaceError: No node has room for the block.
            TypeError: The value holds something else. The message says where.
        """
        return event_loop.run(
            self._aio.put(name, value, overwrite=overwrite, replicas=replicas, ttl=ttl),
            begins_early=True,
        )

    def get(self, name: str, timeout: float | None = None) -> Any:
        """Read the newest value of a block, and wait for it if there is none yet.

        Args:
            name: The name that was given to `put` or `put_file`.
            timeout: Seconds without progress after which to give up. By default the client's.

        Returns:
            The value. That of a file is its bytes.

        Raises:
            DeadlineError: Nobody put the block in time.
            DataLostError: The block has no copy left.
            ConflictError: The name is that of a shuffle or a dataset.
        """
        return event_loop.run(self._aio.get(name, timeout), begins_early=True)

    def latest(
        self, name: str, after: int | None = None, timeout: float | None = None
    ) -> tuple[int, Any]:
        """Read the newest version of a block, once there is one that is newer than `after`.

        A read that has begun finishes, even if the block is overwritten meanwhile.

        Args:
            name: The name that was given to `put` or `put_file`.
            after: The version that the caller has already.
            timeout: Seconds without progress after which to give up. By default the client's.

        Returns:
            The version and its value.

        Raises:
            DeadlineError: No newer version came in time.
            DataLostError: The block has no copy left.
            ConflictError: The name is that of a shuffle or a dataset.
        """
        return event_loop.run(self._aio.latest(name, after, timeout), begins_early=True)

    def put_file(
        self,
        name: str,
        path: FilePath,
        *,
        overwrite: bool = False,
        replicas: int | None = None,
        ttl: float | None = None,
        progress: OnProgress | None = None,
    ) -> int:
        """Store the bytes of a file under a name, as a block, in bounded memory.

        Args:
            name: Any text that no shuffle or dataset of the namespace has.
            path: The file to read.
            overwrite: Make a new version if the name is taken. Without it, putting the same content
                again changes nothing.
            replicas: How many nodes keep a copy, on different hosts if there are enough. Default 1.
            ttl: Seconds from now for which the block stays. By default an hour.
            progress: A function that is called now and then with the bytes done and the total.

        Returns:
            The version. Versions count from 1, and go on counting after a `delete`.

        Raises:
            ConflictError: Without `overwrite`, the name has other content.
            OutOfSpaceError: No node has room for the block.
        """
        return event_loop.run(
            self._aio.put_file(
                name, path, overwrite=overwrite, replicas=replicas, ttl=ttl, progress=progress
            )
        )

    def get_file(
        self,
        name: str,
        path: FilePath,
        *,
        timeout: float | None = None,
        progress: OnProgress | None = None,
    ) -> int:
        """Write the newest bytes of a block to a file, and wait for them if there are none yet.

        Args:
            name: The name that was given to `put_file`, or to `put` with bytes.
            path: The file to write. It appears whole or not at all, and replaces what was there.
            timeout: Seconds without progress after which to give up. By default the client's.
            progress: A function that is called now and then with the bytes done and the total.

        Returns:
            The version that was written.

        Raises:
            SchemaError: The block holds a Python value other than bytes.
            DeadlineError: Nobody put the block in time.
            DataLostError: The block has no copy left.
            ConflictError: The name is that of a shuffle or a dataset.
        """
        return event_loop.run(self._aio.get_file(name, path, timeout=timeout, progress=progress))

    def list(self, prefix: str = "") -> builtins.list[str]:
        """List the names of all kinds of data in this client's namespace.

        Args:
            prefix: List only the names that begin with this text.

        Returns:
            The names, sorted.
        """
        return event_loop.run(self._aio.list(prefix))

    def delete(self, name: str) -> bool:
        """Free a name, and its block, shuffle, dataset, stream, weights or queue on all nodes.

        Args:
            name: The name in this client's namespace.

        Returns:
            Whether anything had that name.
        """
        return event_loop.run(self._aio.delete(name))

    def stats(self) -> dict[str, int]:
        """Read this client's counters for this process.

        Returns:
            `bytes_sent` and `bytes_received` count data before compression. `wire_bytes_sent` and
                `wire_bytes_received` count it as it crossed a socket. `shared_bytes_sent` and
                `shared_bytes_received` count the part of the data that went through shared memory
                instead. `retries` counts the attempts that were repeated after a failure.
        """
        return event_loop.run(self._aio.stats())

    # End of generated code.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        event_loop.run(self._aio.__aexit__(kind))


# Generated from client.connect.
def connect(
    address: str | None = None,
    *,
    token: str | None = None,
    namespace: str | None = None,
    timeout: float = DEFAULT_TIMEOUT_S,
    compression: Compression = "auto",
    tls_ca: FilePath | None = None,
    node: str | None = None,
    serve: bool = False,
    shared_memory: bool | None = None,
    **node_options: Any,
) -> Client:
    """Connect to a cluster. Close the client when you are done, or use it in a `with`.

    Args:
        address: The registry's `host:port`. For a registry with standbys, give all of their
            addresses, with commas between them. By default `SHUFFLED_REGISTRY`.
        token: The cluster's shared secret. By default `SHUFFLED_TOKEN`, or else the contents of the
            file `SHUFFLED_TOKEN_FILE`, which is read again when it changes. For a daemon on
            loopback, the last resort is the token that `shuffled serve` has created for this user.
        namespace: Where this client's names live. By default `SHUFFLED_NAMESPACE`, or "default".
        timeout: Seconds without progress after which a wait ends. It is the default for all of the
            client's calls, and also limits the wait for the registry to start.
        compression: "lz4" compresses all data that gets smaller by it, and "none" never does.
            "auto" compresses only on links that it makes faster, and never on loopback.
        tls_ca: The file of the cluster's certificate authority, if the cluster uses TLS. By default
            `SHUFFLED_TLS_CA`.
        node: The name of a node that writes prefer while it is live and has room. Otherwise they
            are spread over the daemons on this host, or over all daemons if it has none.
        serve: Start a node of this client's own, as a child process, and write to it. The node
            hands its data to other nodes and ends when the client is closed.
        shared_memory: Whether data goes to and from the nodes on this host through memory that
            both map, where that is possible. By default it does, unless `SHUFFLED_SHARED_MEMORY`
            is 0.
        **node_options: With `serve=True`, the flags of `shuffled serve` other than `join`,
            `registry_only` and `lease`, such as `memory="1GiB"`. `host_id` and `token_file` also
            work without `serve`.

    Returns:
        A client that has reached the registry.

    Raises:
        UnreachableError: The registry did not answer in time.
        AuthError: The registry has another token, or its certificate is not trusted.
    """
    return Client(
        event_loop.run(
            client.connect(
                address,
                token=token,
                namespace=namespace,
                timeout=timeout,
                compression=compression,
                tls_ca=tls_ca,
                node=node,
                serve=serve,
                shared_memory=shared_memory,
                **node_options,
            )
        )
    )


# End of generated code.


# Generated from mixture.mix.
def mix(
    sources: Mapping[Any, float | Mapping[int, float]], *, source_column: str | None = None
) -> Mixture:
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
    return Mixture(mixture.mix(_unwrapped(sources), source_column=source_column))


# End of generated code.
