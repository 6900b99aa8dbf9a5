"""WebDataset: tar files in which a row is all members that share a key.

A member's key is its name up to the first dot after the last slash, and the rest is its column.
A row is stored as the part of a tar file that holds its members.
"""

import contextlib
import io
import re
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from shuffled.rows.schemas.strings import Strings
from shuffled.sources import compression, storage, workers
from shuffled.sources.formats import streams
from shuffled.sources.formats.format import (
    BATCH_BYTES,
    MAX_ROW_BYTES,
    Absent,
    Format,
    Split,
    Values,
    reading,
    row_too_long,
)
from shuffled.sources.storage import File

KEY = "__key__"
_NAME = re.compile(r"((?:.*/)?[^.]*)\.?(.*)", re.DOTALL)
_END = bytes(2 * tarfile.BLOCKSIZE)
_ERRORS = tarfile.TarError, ValueError, OverflowError, KeyError, IndexError, RecursionError


def _key_and_column(name: str) -> tuple[str, str]:
    match = _NAME.fullmatch(name)
    assert match
    return match[1], match[2]


def _is_data(member: tarfile.TarInfo) -> bool:
    return not (member.isdir() or member.name.rpartition("/")[2].startswith("."))


def _first_key(head: bytes) -> str | None:
    with (
        contextlib.suppress(*_ERRORS),  # the head may end anywhere, and `read` reports damage
        tarfile.open(fileobj=io.BytesIO(head), mode="r:", encoding="utf-8") as archive,
    ):
        return next((_key_and_column(each.name)[0] for each in archive if _is_data(each)), None)
    return None


class WebDataset(Format):
    """This format reads and writes WebDataset's tar files, in which each sample is a row."""

    def splits(self, file: File, size_bytes: int) -> list[Split]:
        head, is_compressed = streams.read_head(file)
        with reading(file, "a tar file", tarfile.TarError):
            if head[: tarfile.BLOCKSIZE] != _END[: tarfile.BLOCKSIZE]:
                tarfile.TarInfo.frombuf(head[: tarfile.BLOCKSIZE], "utf-8", "surrogateescape")
        return [streams.whole_file(file, head, is_compressed, _first_key(head))]

    def agree(self, splits: Sequence[Split]) -> list[str]:
        """Warn of a key that two files have, usually because each of them counts from 0."""
        files: dict[str, File] = {}
        for split in (split for split in splits if split.details is not None):
            if (other := files.setdefault(split.details, split.file)) != split.file:
                return [
                    f"{other} and {split.file} both have the key {split.details!r}: samples with "
                    "one key may become neighbours, which readers of WebDataset cannot tell apart"
                ]
        return []

    def read(self, split: Split, columns: Sequence[str] | None = None) -> Iterator[Strings]:
        rows: list[bytes] = []
        size_bytes = 0
        with (
            _seekable(split.file, self.scratch) as stream,
            reading(split.file, "a tar file", *_ERRORS),
        ):
            for row in read_rows(stream, split.file):
                rows.append(row)
                if (size_bytes := size_bytes + len(row)) >= BATCH_BYTES:
                    yield streams.joined(rows)
                    rows, size_bytes = [], 0
        yield streams.joined(rows)

    def values(self, batch: Any, columns: Sequence[str], file: File | None = None) -> list[Values]:
        samples = [sample_of(row) for row in streams.separate(batch)]
        found = [[sample.get(name) for sample in samples] for name in columns]
        return [Absent(each) if each.count(None) == len(each) else each for each in found]

    def write(self, path: Path, batches: Iterable[Any], rows: int) -> None:
        streams.write(path, batches, last=_END)


@contextlib.contextmanager
def _seekable(file: File, scratch: str | None) -> Iterator[Any]:
    """Open a file for seeking, as a row's members may lie apart. Copy it first if need be."""
    with compression.reader(file) as (stream, packed):
        if file.is_local and not packed:
            yield stream
            return
        folder, advice = scratch or tempfile.gettempdir(), "so name a larger --dir"
        with (
            storage.needing_room(folder, f"{file} is unpacked there, {advice}"),
            tempfile.TemporaryFile(dir=folder) as copy,
        ):
            while block := stream.read(BATCH_BYTES):
                workers.check()
                copy.write(block)
            copy.seek(0)
            yield copy


def read_rows(stream: Any, name: object) -> Iterator[bytes]:
    """Yield the rows in the order of their first members. A repeated name begins another row."""
    with tarfile.open(fileobj=stream, mode="r:", encoding="utf-8") as archive:
        samples: list[dict[str, tarfile.TarInfo]] = []
        latest: dict[str, dict[str, tarfile.TarInfo]] = {}
        for member in filter(_is_data, archive):
            workers.check()
            key, column = _key_and_column(member.name)
            if not (member.isreg() or member.islnk()):
                raise ValueError(f"its member {member.name} is not a regular file")
            if key not in latest or column in latest[key]:
                samples.append({})
                latest[key] = samples[-1]
            latest[key][column] = member
        _check_end(stream, archive.offset)
        for sample in samples:
            parts: list[bytes] = []
            for member in sample.values():
                parts += _stored(archive, member, MAX_ROW_BYTES - sum(map(len, parts)), name)
            yield b"".join(parts)


def _check_end(stream: Any, offset: int) -> None:
    """Refuse a bad header or a second archive, at which `tarfile` stops without a word."""
    stream.seek(offset)
    if len(block := stream.read(BATCH_BYTES)) < tarfile.BLOCKSIZE:
        raise ValueError("it lacks the end marker")
    while block:
        if block.strip(b"\0"):
            raise ValueError(f"it has a bad header or a second archive after byte {offset}")
        block = stream.read(BATCH_BYTES)


def _stored(archive: Any, member: tarfile.TarInfo, room: int, name: object) -> list[bytes]:
    """Return a member with its header.

    A hard link becomes a file, as its target may go elsewhere.
    """
    content = archive.extractfile(member)
    if content is None:
        raise ValueError(f"its member {member.name} links to no file")
    if (size_bytes := content.seek(0, io.SEEK_END)) > room:
        raise row_too_long(f"the sample of {member.name} in {name}")
    content.seek(0)
    data = content.read()
    if member.isreg() and not (member.issparse() or archive.pax_headers):
        archive.fileobj.seek(member.offset)
        header = archive.fileobj.read(member.offset_data - member.offset)
    else:
        plain = tarfile.TarInfo(member.name)
        plain.size, plain.mtime, plain.mode = size_bytes, member.mtime, member.mode
        header = plain.tobuf(encoding="utf-8")
    return [header, data, bytes(-size_bytes % tarfile.BLOCKSIZE)]


def sample_of(row: bytes) -> dict[str, bytes]:
    sample = {}
    with tarfile.open(fileobj=io.BytesIO(row + _END), mode="r:", encoding="utf-8") as archive:
        for member in archive:
            key, column = _key_and_column(member.name)
            sample[KEY] = key.encode(errors="surrogateescape")
            sample[column] = row[member.offset_data : member.offset_data + member.size]
    return sample
