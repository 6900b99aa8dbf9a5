"""Where fragments wait between the workers that write them and those that read them."""

import abc
import itertools
import os
import tempfile
import threading
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

import numpy as np
import xxhash

from shuffled.base.errors import CorruptionError
from shuffled.file_job.fragments import FragmentRun
from shuffled.rows.hashing.keys import Words
from shuffled.rows.ranges import Bytes, Ints
from shuffled.sources import storage, workers


class Exchange(abc.ABC):
    """An exchange carries fragments from the maps that write them to their buckets' readers.

    All maps are written before any bucket is read.
    """

    @abc.abstractmethod
    def write(self, map_id: int, runs: Iterable[FragmentRun]) -> None: ...

    @abc.abstractmethod
    def read(self, bucket: int) -> Iterator[Bytes]:
        """Yield a bucket's fragments, in the order of the maps and of their runs."""

    @abc.abstractmethod
    def release(self) -> None: ...


class MemoryBudget:
    """This counts the memory that the exchanges of a job share."""

    def __init__(self, size_bytes: int) -> None:
        self.taken_bytes = 0
        self._size_bytes = size_bytes
        self._lock = threading.Lock()

    def take(self, size_bytes: int) -> bool:
        """Take memory if it fits, and say whether it did. A negative size gives memory back."""
        with self._lock:
            fits = size_bytes <= max(self._size_bytes - self.taken_bytes, 0)
            self.taken_bytes += size_bytes * fits
        return fits


class _HeldRun(NamedTuple):
    """This says where a local exchange keeps a run: in memory, or in a spill file."""

    buckets: Ints
    offsets: Ints  # They point into `data`, or else into the spill file.
    data: Bytes | None
    checksums: Words | None


class LocalExchange(Exchange):
    """This exchange keeps fragments in this process's memory, and spills past its budget.

    A spill file has no name, so it cannot outlast the process.
    """

    def __init__(self, maps: int, budget: MemoryBudget, folder: str | None) -> None:
        self._maps: list[list[_HeldRun]] = [[] for _ in range(maps)]
        self._budget = budget
        self._folder = folder or tempfile.gettempdir()
        # Each thread has its own file, since writes to one file take turns.
        self._files: dict[int, IO[bytes]] = {}
        self._file_of_map: dict[int, IO[bytes]] = {}

    def write(self, map_id: int, runs: Iterable[FragmentRun]) -> None:
        for run in runs:
            if self._budget.take(len(run.data)):
                self._maps[map_id].append(_HeldRun(run.buckets, run.offsets, run.data, None))
            else:
                self._maps[map_id].append(self._spill(map_id, run))

    def _spill(self, map_id: int, run: FragmentRun) -> _HeldRun:
        view, bounds = run.data.data, run.offsets.tolist()
        sums = (xxhash.xxh3_64_intdigest(view[a:b]) for a, b in itertools.pairwise(bounds))
        checksums = np.fromiter(sums, np.uint64, len(run.buckets))
        advice = "rows that do not fit in memory wait there, so name a larger --dir"
        with storage.needing_room(self._folder, f"{advice} or raise --memory"):
            if (file := self._files.get(thread := threading.get_ident())) is None:
                file = self._files[thread] = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
            self._file_of_map[map_id], start = file, file.tell()
            while view:
                view = view[file.write(view) :]
        return _HeldRun(run.buckets, run.offsets + start, None, checksums)

    def read(self, bucket: int) -> Iterator[Bytes]:
        for map_id, stored in enumerate(self._maps):
            workers.check()
            for buckets, offsets, data, checksums in stored:
                if (at := buckets.searchsorted(bucket)) == len(buckets) or buckets[at] != bucket:
                    continue
                start, stop = offsets[at : at + 2].tolist()
                if data is not None:
                    yield data[start:stop]
                    continue
                fragment = os.pread(self._file_of_map[map_id].fileno(), stop - start, start)
                if checksums is None or xxhash.xxh3_64_intdigest(fragment) != checksums[at]:
                    raise CorruptionError(
                        f"rows have changed on the disk of {self._folder}: name another --dir"
                    )
                yield np.frombuffer(fragment, np.uint8)

    def release(self) -> None:
        kept = (each.data for stored in self._maps for each in stored if each.data is not None)
        self._budget.take(-sum(map(len, kept)))
        self._maps = []
        for file in self._files.values():
            file.close()
