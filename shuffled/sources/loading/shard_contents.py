"""The digests of the bytes that decide each shard's rows."""

import os
from collections.abc import Iterator
from typing import Any

from shuffled.rows.schemas.strings import Strings
from shuffled.sources import contents
from shuffled.sources.contents import Stamp, key_of
from shuffled.sources.formats.format import Format
from shuffled.sources.loading.reader import ShardReader
from shuffled.sources.loading.shards import FileRange, name
from shuffled.sources.stores.retries import changed


class ShardContents:
    """This hashes shards, and keeps each digest, so that a handle stays with one version.

    A remote file is known by its version, and is not downloaded for this. If its server tells none,
    it is known by `visit`, which differs from call to call.
    """

    def __init__(self, reader: ShardReader, reading: bytes) -> None:
        """`reading` is a digest of the options with which the files are read."""
        self.visit = ""
        self.digests: dict[int, bytes] = {}
        self._reader = reader
        self.reading = reading
        self._stamps: dict[int, bytes | None] = {}

    def stamp(self, number: int) -> bytes | None:
        """Return a key under which a shard's digest may be noted, if any can be trusted."""
        if number not in self._stamps:
            self._stamps[number] = self._stamp_now(number)
        return self._stamps[number]

    def _stamp_now(self, number: int) -> bytes | None:
        stamps: list[tuple[str, int, int, Stamp]] = []
        for file, start, stop in self._reader.shards[number]:
            stamp = contents.stamp_of(file.name) if file.is_local else None
            if not (stamp and stamp.is_settled and file.version.endswith(f":{stamp.mtime_ns}")):
                return None
            stamps.append((os.path.abspath(file.name), start, stop, stamp))  # noqa: PTH100
        return key_of("stamp", self.reading, stamps)

    def hash(self, number: int) -> bytes:
        format = self._reader.new_format()
        return key_of(*(self._hash_range(format, piece) for piece in self._reader.shards[number]))

    def _hash_range(self, format: Format, piece: FileRange) -> object:
        if not piece.file.is_local:
            return contents.remote_version(piece.file) or [str(piece.file), self.visit]
        digest = contents.digest_of_blocks(self._blocks(format, piece))
        piece.file.check_unchanged()
        return digest

    def _blocks(self, format: Format, piece: FileRange) -> Iterator[Any]:
        """The rows of a range may lie beyond it, so only their format can tell their bytes."""
        if (found := format.ranges_read(*piece)) is not None:
            for start, stop in found:
                yield from contents.blocks(piece.file.name, start, stop)
            return
        for _, rows in format.read_range(*piece):
            yield rows.data if isinstance(rows, Strings) else contents.rows_digest([rows])

    def key(self, number: int) -> bytes:
        """Return a digest of all that decides a shard's rows, apart from the inferred types."""
        shard = self._reader.shards[number]
        places = [[file.below, file.keys, start, stop] for file, start, stop in shard]
        return key_of(self.reading, self.digests[number], places)

    def check_unchanged(self, number: int) -> None:
        """Make sure, after a shard was read, that it was the version with its digest."""
        stamp = self._stamps.get(number)
        if not (stamp and stamp == self._stamp_now(number)):
            shard = self._reader.shards[number]
            if (
                any(each.file.is_local for each in shard)
                and self.hash(number) != self.digests[number]
            ):
                raise changed(name(shard))
