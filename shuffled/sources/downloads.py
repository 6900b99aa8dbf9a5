"""Downloads ahead of a format's reader, which would make one small request after another."""

import bisect
import dataclasses
import functools
import io
import os
from collections.abc import Iterable
from typing import Any

from shuffled.base.units import KIB, MIB
from shuffled.sources import storage, workers
from shuffled.sources.storage import File

_REQUEST_BYTES = 8 * MIB
_GAP_BYTES = 4 * KIB  # One request covers two ranges that are at most this far apart.


@dataclasses.dataclass(frozen=True)
class PrefetchedFile(File):
    """This is a file of which some bytes are in memory already.

    `parts` has those bytes in order, each with its offset.
    """

    parts: list[tuple[int, bytes]] = dataclasses.field(
        default_factory=list, compare=False, repr=False
    )

    @property
    def is_complete(self) -> bool:
        return len(self.parts) == 1 and len(self.parts[0][1]) == self.size_bytes

    def open(self, buffer_bytes: int = MIB // 16) -> io.BufferedReader:
        if self.is_complete:
            return io.BufferedReader(io.BytesIO(self.parts[0][1]))
        return io.BufferedReader(
            _PrefetchedReader(super().open().detach(), self.parts), buffer_bytes
        )

    def check_unchanged(self) -> None:
        if not self.is_complete:  # A whole file was checked when it was downloaded.
            super().check_unchanged()

    def download(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Download ranges in place of the parts, also for a reader that is open."""
        self.parts.clear()
        starts, stops = _requests(ranges, self.size_bytes)
        tasks = (functools.partial(read, self, *each) for each in zip(starts, stops, strict=True))
        with workers.pool(storage.REQUESTS_AT_ONCE) as pool:
            self.parts.extend(list(zip(starts, workers.results(pool, tasks), strict=True)))
        if self.is_complete:
            super().check_unchanged()


class _PrefetchedReader(io.RawIOBase):
    """This reads from the downloaded parts where it can, and else from the server."""

    def __init__(self, remote: Any, parts: list[tuple[int, bytes]]) -> None:
        self._remote = remote  # It also keeps the position.
        self._parts = parts

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return int(self._remote.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        view, at = memoryview(buffer).cast("B"), self.tell()
        number = bisect.bisect_right(self._parts, at, key=lambda part: part[0])
        start, data = self._parts[number - 1] if number else (0, b"")
        if not (known := memoryview(data)[at - start :][: len(view)]):
            return int(self._remote.readinto(view))
        view[: len(known)] = known
        self.seek(at + len(known))
        return len(known)


def _requests(ranges: Iterable[tuple[int, int]], size_bytes: int) -> tuple[list[int], list[int]]:
    """Plan the requests for some ranges: join those that are close, and cut long ones."""
    starts, stops = list[int](), list[int]()
    for start, stop in sorted(ranges):
        start, stop = max(start, stops[-1] if stops else 0), min(stop, size_bytes)
        if start < stop and stops and start - stops[-1] <= _GAP_BYTES:
            start, _ = starts.pop(), stops.pop()
        for at in range(start, stop, _REQUEST_BYTES):
            starts.append(at)
            stops.append(min(at + _REQUEST_BYTES, stop))
    return starts, stops


def read(file: File, start: int, stop: int) -> bytes:
    with file.open(1) as stream:
        stream.seek(start)
        return stream.read(stop - start)


def whole(file: File) -> PrefetchedFile:
    """Return a small file with all of its bytes, so that it need not be opened again."""
    data = read(file, 0, file.size_bytes)
    file.check_unchanged()
    return PrefetchedFile(**vars(file), parts=[(0, data)])


def prefetching(file: File) -> File:
    """Return a file that can download ahead, if it is remote."""
    return file if file.is_local else PrefetchedFile(**vars(file))
