"""For PyTorch: a client under torchrun, and a dataset and a sampler for the stock `DataLoader`."""

import datetime
import itertools
import os
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from shuffled import config
from shuffled.client.blocking import Client, Dataset
from shuffled.client.job import JobClient
from shuffled.client.ranks import Ranks
from shuffled.errors import ShuffledError
from shuffled.rows.epochs import PAD_COLUMN, Cursor, Pass, Tail, check_batching
from shuffled.rows.schema import need

if TYPE_CHECKING:
    import torch
else:
    torch = need("torch", "shuffled.torch")

__all__ = ["BatchSampler", "RowDataset", "init"]

_calls = itertools.count()


def init(**connect_options: Any) -> Client:
    """A client for this rank. All ranks must call it, and it works in one plain process too.

    With SHUFFLED_REGISTRY or `address=` it uses those daemons. Else rank 0 starts a registry and
    each host a node, which take the flags of `shuffled serve` among the options. A clean end waits
    for all ranks, and an exception reaches the others as `AbortedError`.
    """
    dist = torch.distributed
    timeout = connect_options.get("timeout", config.DEFAULT_TIMEOUT_S)
    timeout_s = config.check_seconds(timeout, "timeout")
    if dist.is_initialized():
        store = dist.distributed_c10d._get_default_store()
        rank, world_size = dist.get_rank(), dist.get_world_size()
    elif int(os.environ.get("WORLD_SIZE") or 1) > 1:
        patience = datetime.timedelta(seconds=min(max(timeout_s, config.MIN_PATIENCE_S), 1e6))
        store, rank, world_size = next(dist.rendezvous("env://", timeout=patience))
    else:
        store, rank, world_size = dist.HashStore(), 0, 1
    leader = os.environ.get("MASTER_ADDR") or socket.gethostname()
    is_local = world_size in (1, int(os.environ.get("LOCAL_WORLD_SIZE") or 0))
    is_local |= config.Address(leader, 0).is_loopback
    store = dist.PrefixStore(f"shuffled/{next(_calls)}", store)
    ranks = Ranks(store, rank, world_size, timeout_s)
    return JobClient(ranks, None if is_local else leader, connect_options)


class _Padded(list[int]):
    """A batch's row numbers, of which the last `padding` are repeats."""

    padding = 0


class RowDataset(torch.utils.data.Dataset):  # type: ignore[misc]
    """A dataset's rows, each a dict, for a `DataLoader` with any sampler. Waits for all shards.

    A batch is fetched at once. `transform(row)` runs where the batch is made: in the worker
    processes, if there are any.
    """

    def __init__(
        self,
        ds: Dataset,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        *,
        recompute: Callable[[int], object] | None = None,
    ) -> None:
        if not isinstance(ds, Dataset):
            raise TypeError(f"ds must come from the blocking client's dataset(), not be {ds!r}")
        self._dataset = ds
        self._transform = transform
        self._recompute = recompute
        self._count = ds.count(recompute=recompute)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index + self._count if index < 0 else index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        if len(indices) and isinstance(indices[0], list):
            raise TypeError("a sampler of batches goes to the DataLoader as batch_sampler=")
        batch = self._dataset.take(indices, recompute=self._recompute)
        if isinstance(batch, dict):
            rows = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
        else:
            rows = batch.to_pylist()
        if isinstance(indices, _Padded):
            for number, row in enumerate(rows):
                row[PAD_COLUMN] = number >= len(rows) - indices.padding
        return rows if self._transform is None else list(map(self._transform, rows))


class BatchSampler(torch.utils.data.Sampler):  # type: ignore[misc]
    """The order and the checkpoint of `Dataset.loader`, as a `DataLoader`'s `batch_sampler`.

    A `DataLoader` asks for batches before it hands them out, so only `epoch` can keep count.
    Without it, each pass is the next epoch, or the one given to `set_epoch`.
    """

    def __init__(
        self,
        ds: Dataset | RowDataset,
        batch_size: int,
        *,
        seed: int | None,
        rank: int = 0,
        world_size: int = 1,
        tail: Tail = "drop",
    ) -> None:
        if not isinstance(ds, Dataset | RowDataset):
            raise TypeError(f"ds must be a dataset or a RowDataset, not {type(ds).__name__}")
        batching = check_batching(batch_size, seed, rank, world_size, tail)
        fingerprint = (ds._dataset if isinstance(ds, RowDataset) else ds).fingerprint
        self._cursor = Cursor(len(ds), fingerprint, batching)
        self._next_epoch = 0
        self._counted: Pass | None = None
        self._has_lost_count = False

    @property
    def current_epoch(self) -> int:
        return self._cursor.epoch

    def set_epoch(self, epoch: int) -> None:
        self._next_epoch = config.check_int(epoch, "epoch", 0, 2**63 - 1)

    def __len__(self) -> int:
        return (self._counted or self._cursor.begin(self._next_epoch)).remaining

    def __iter__(self) -> Iterator[list[int]]:
        return self._uncounted() if self._counted is None else self._batches(self._counted)

    def _uncounted(self) -> Iterator[list[int]]:
        """Only once it is used, as a `DataLoader` also makes iterators that it drops."""
        epoch, self._has_lost_count = self._next_epoch, True
        self._next_epoch += 1
        yield from self._batches(self._cursor.begin(epoch))
        self._cursor.move_to(epoch + 1, 0)

    def _batches(self, way: Pass) -> Iterator[list[int]]:
        if way.starves_a_rank:
            raise ValueError(
                "tail='keep' would leave a rank an empty batch, which a DataLoader cannot "
                "collate: pass tail='pad'"
            )
        stride = max(1, config.READ_STEP_ROWS // way.batching.batch_size)
        for first in range(way.due, way.steps, stride):
            rows, bounds, padding = way.select(range(way.steps)[first : first + stride])
            for start, stop in itertools.pairwise(bounds):
                batch: list[int] = rows[start:stop].tolist()
                if way.batching.tail == "pad":
                    batch = _Padded(batch)
                    batch.padding = padding if stop == len(rows) else 0
                yield batch

    def epoch(self, epoch: int, data_loader: Any) -> "_CountedEpoch":
        """The batches of a `DataLoader` that has this sampler, as `Loader.epoch` gives them."""
        if getattr(data_loader, "batch_sampler", None) is not self:
            raise ValueError("the DataLoader must have been made with batch_sampler=this sampler")
        if not getattr(data_loader, "in_order", True):
            raise ValueError("a DataLoader with in_order=False has no position to resume from")
        return _CountedEpoch(self, epoch, data_loader)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch of `epoch`. A loader can go on from it too."""
        if self._has_lost_count:
            raise ShuffledError(
                "the sampler cannot know how many batches the DataLoader has handed out: "
                "iterate over sampler.epoch(e, data_loader)"
            )
        return self._cursor.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._cursor.load_state_dict(state)
        self._next_epoch, self._has_lost_count = self._cursor.epoch, False


class _CountedEpoch(Iterator[Any]):
    """After an error it can be asked again, and goes on with the batch that was due."""

    def __init__(self, sampler: BatchSampler, epoch: int, data_loader: Iterable[Any]) -> None:
        self._sampler = sampler
        self._epoch = epoch
        self._pass = sampler._cursor.begin(epoch)
        self._data_loader = data_loader
        self._batches: Iterator[Any] | None = None

    def __len__(self) -> int:
        return self._pass.remaining

    def __next__(self) -> Any:
        batches, self._batches = self._batches, None
        if not len(self):
            self._pass.finish()
            raise StopIteration
        try:
            batch = next(batches := self._start() if batches is None else batches)
        except StopIteration as error:
            raise RuntimeError(f"the DataLoader ended {len(self)} steps early") from error
        self._pass.advance()
        self._batches, self._sampler._has_lost_count = batches, False
        return batch

    def _start(self) -> Iterator[Any]:
        self._sampler._counted, self._sampler._next_epoch = self._pass, self._epoch + 1
        try:
            return iter(self._data_loader)
        finally:
            self._sampler._counted = None
