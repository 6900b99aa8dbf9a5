"""WebDataset: tar files in which a row is all members that share a key.

A member's key is its name up to the first dot after the last slash, and the rest is its column.
A row is stored as the part of a tar file that holds its members.
"""

import contextlib
import io
import itertools
import re
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shuffled.base.caching import cached
from shuffled.base.errors import ContentError
from shuffled.rows import ranges
from shuffled.rows.schemas.strings import Strings
from shuffled.sources import compression, storage, workers
from shuffled.sources.cells.inference import Seen, Types
from shuffled.sources.formats import streams
from shuffled.sources.formats.format import (
    BATCH_BYTES,
    MAX_ROW_BYTES,
    Columns,
    Format,
    Split,
    Values,
    count_rows,
    reading,
    row_too_long,
)
from shuffled.sources.naming import folded
from shuffled.sources.storage import File

KEY = "__key__"
_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)
_META = re.compile(r"(\./)?__[^/]*__($|/)")
_END = bytes(2 * tarfile.BLOCKSIZE)
_ERRORS = tarfile.TarError, ValueError, OverflowError, KeyError, IndexError, RecursionError


class _Member(NamedTuple):
    """This is a member of a stored row."""

    key: str
    suffix: str
    span: slice  # This includes its header and its padding.
    content: slice


def _key_and_suffix(name: str) -> tuple[str, str]:
    match = _NAME.fullmatch(name)
    assert match
    return match[1], match[2]


def _is_data(member: tarfile.TarInfo) -> bool:
    """As in WebDataset's own reader, a name without a suffix and `__meta__` are not samples."""
    return bool(_NAME.fullmatch(member.name)) and not (member.isdir() or _META.match(member.name))


class WebDataset(Format):
    """This format reads and writes WebDataset's tar files, in which each sample is a row."""

    infers = has_late_columns = True

    def splits(self, file: File, size_bytes: int) -> list[Split]:
        head, is_compressed = streams.read_head(file)
        with reading(file, "a tar file", tarfile.TarError):
            if head[: tarfile.BLOCKSIZE] != _END[: tarfile.BLOCKSIZE]:
                tarfile.TarInfo.frombuf(head[: tarfile.BLOCKSIZE], "utf-8", "surrogateescape")
        return [streams.whole_file(file, head, is_compressed)]

    def read(self, split: Split, columns: Sequence[str] | None = None) -> Iterator[Strings]:
        rows: list[bytes] = []
        size_bytes = 0
        with (
            _seekable(split.file, self.context.scratch) as stream,
            reading(split.file, "a tar file", *_ERRORS),
        ):
            for row in read_rows(stream, split.file):
                rows.append(row)
                if (size_bytes := size_bytes + len(row)) >= BATCH_BYTES:
                    yield streams.joined(rows)
                    rows, size_bytes = [], 0
        yield streams.joined(rows)

    def columns(self, batch: Any, file: File | None = None) -> Columns:
        return _SampleColumns(batch)

    def select(self, batch: Any, columns: Sequence[str]) -> Any:
        kept, rows = {*map(folded, columns)}, []
        for row in streams.separate(batch):
            members = _members(row)
            rows.append(b"".join(row[each.span] for each in members if folded(each.suffix) in kept))
            if not rows[-1]:
                raise ContentError(
                    f"the sample {members[0].key!r} has none of the suffixes {list(columns)}, and "
                    "a tar file cannot hold an empty sample: keep more columns, or convert it"
                )
        return streams.joined(rows)

    def write(
        self, path: Path, batches: Iterable[Any], rows: int, *, has_header: bool = True
    ) -> None:
        streams.write(path, self._kept_apart(batches), last=_END)

    def _kept_apart(self, batches: Iterable[Strings]) -> Iterator[Strings]:
        """Move each sample that would follow one with its key, as a reader would join the two.

        That happens if each input file numbers its samples from 0.
        """
        held, keys = streams.joined([]), list[str]()  # These rows have not been written yet.
        waiting: list[tuple[str, bytes]] = []
        for batch in filter(count_rows, batches):
            if waiting and self.context.is_sorted:
                break
            bounds = itertools.pairwise(ranges.offsets_of(batch.lengths).tolist())
            new = [_key_of(batch.data[start:stop].data) for start, stop in bounds]
            if not (waiting or any(a == b for a, b in itertools.pairwise(keys[-1:] + new))):
                yield held
                held, keys = batch, new
                continue
            rows, done = streams.separate(held), max(len(keys) - 1, 0)
            for key, row in zip(new, streams.separate(batch), strict=True):
                if keys[-1:] == [key]:
                    waiting.append((key, row))
                else:
                    keys.append(key)
                    rows.append(row)
            waiting = waiting if self.context.is_sorted else _inserted(waiting, keys, rows)
            yield streams.joined(rows[:done])
            held, keys = streams.joined(rows[done:]), keys[done:]
        if waiting:
            raise ContentError(
                f"several samples have the key {waiting[0][0]!r}, and would be neighbours in a tar "
                "file, where a reader takes them for one: give each input's samples keys of their "
                "own, or pass --to parquet"
            )
        yield held


def _inserted(
    samples: list[tuple[str, bytes]], keys: list[str], rows: list[bytes]
) -> list[tuple[str, bytes]]:
    """Put each sample as late as it fits between other keys, and return those that fit nowhere."""
    left: list[tuple[str, bytes]] = []
    for key, row in samples:
        places = () if left and left[-1][0] == key else range(len(keys), 0, -1)
        if at := next((at for at in places if key not in keys[at - 1 : at + 1]), 0):
            keys.insert(at, key)
            rows.insert(at, row)
        else:
            left.append((key, row))
    return left


class _SampleColumns(Columns):
    """These are `__key__`, and a column of bytes for each suffix, whatever its case."""

    def __init__(self, batch: Strings) -> None:
        self._batch = batch
        self._spellings = {KEY: KEY}  # A suffix is in lower case if it is ever spelled so.

    @cached
    def _samples(self) -> list[dict[str, bytes]]:
        samples = []
        for row in streams.separate(self._batch):
            members = _members(row)
            samples.append({folded(each.suffix): row[each.content] for each in members})
            samples[-1][KEY] = members[0].key.encode(errors="backslashreplace")
            for each in members:
                first = self._spellings.setdefault(name := folded(each.suffix), each.suffix)
                self._spellings[name] = first if first == each.suffix else name
        return samples

    def scan(self, known: Types, wanted: Sequence[str] | None, *, as_keys: bool = False) -> Types:
        present = self._spellings if self._samples else {}
        if wanted is not None:
            return known | {name: Seen() for name in wanted if folded(name) in present}
        # Later batches must agree on a new suffix's name without knowing each other.
        new = {name: name if known else spelling for name, spelling in present.items()}
        return known | {new[name]: Seen() for name in new if name not in map(folded, known)}

    def key(self, name: str, types: Types) -> Values:
        return [sample.get(folded(name)) for sample in self._samples]

    def table(self, wanted: Sequence[str] | None, types: Types) -> Any:
        import pyarrow as pa

        columns = {}
        for name in types or [KEY] if wanted is None else wanted:
            kind = pa.string() if folded(name) == KEY else pa.binary() if name in types else None
            columns[name] = pa.array(self.key(name, types), kind)
        return pa.table(columns)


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
    """Yield the rows in the order of their first members."""
    with tarfile.open(fileobj=stream, mode="r:", encoding="utf-8") as archive:
        members = []
        for member in filter(_is_data, archive):
            workers.check()
            if not (member.isreg() or member.islnk()):
                raise ValueError(f"its member {member.name} is not a regular file")
            members.append(member)
        _check_end(stream, archive.offset)
        for sample in _samples_of(members):
            parts: list[bytes] = []
            for member in sample.values():
                parts += _stored(archive, member, MAX_ROW_BYTES - sum(map(len, parts)), name)
            yield b"".join(parts)


def _samples_of(members: list[tarfile.TarInfo]) -> list[dict[str, tarfile.TarInfo]]:
    """Group members by their keys. If a name comes twice, only neighbours can belong together."""
    names = [(key, folded(suffix)) for key, suffix in (_key_and_suffix(m.name) for m in members)]
    may_lie_apart = len(set(names)) == len(names)
    samples: list[dict[str, tarfile.TarInfo]] = []
    latest: dict[str, dict[str, tarfile.TarInfo]] = {}
    for member, (key, suffix) in zip(members, names, strict=True):
        if key not in latest or suffix in latest[key]:
            latest = latest if may_lie_apart else {}
            samples.append(latest.setdefault(key, {}))
        latest[key][suffix] = member
    return samples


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


def _infos(row: bytes) -> Iterator[tarfile.TarInfo]:
    with tarfile.open(fileobj=io.BytesIO(row + _END), mode="r:", encoding="utf-8") as archive:
        yield from archive


def _members(row: bytes) -> list[_Member]:
    members = []
    for info in _infos(row):
        stop = info.offset_data + info.size
        span = slice(info.offset, stop + -stop % tarfile.BLOCKSIZE)
        members.append(_Member(*_key_and_suffix(info.name), span, slice(info.offset_data, stop)))
    return members


def _key_of(row: memoryview) -> str:
    """A plain header without a prefix has the whole name at its start, which is quick to read."""
    if row[156] == ord(tarfile.REGTYPE) and not row[345]:
        name = bytes(row[:100]).partition(b"\0")[0].decode(errors="surrogateescape")
    else:
        name = next(_infos(bytes(row))).name
    return _key_and_suffix(name)[0]
