"""WebDataset: tar files in which a row is all members that share a key.

A member's key is its name up to the first dot after the last slash, and the rest is its column.
A row is stored as the part of a tar file that holds its members.
"""

import contextlib
import itertools
import re
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shuffled.base.caching import cached
from shuffled.base.errors import ContentError
from shuffled.base.units import MIB
from shuffled.rows import ranges
from shuffled.rows.schemas.strings import Strings
from shuffled.sources import compression, storage, workers
from shuffled.sources.cells.inference import Seen, Types
from shuffled.sources.formats import streams, tar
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
from shuffled.sources.formats.tar import Member
from shuffled.sources.naming import folded
from shuffled.sources.storage import File

KEY = "__key__"
_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)
_META = re.compile(r"(\./)?__[^/]*__($|/)")
_ERRORS = tarfile.TarError, ValueError, OverflowError, KeyError, IndexError, RecursionError


def _key_and_suffix(name: str) -> tuple[str, str]:
    match = _NAME.fullmatch(name)
    assert match
    return match[1], match[2]


def _is_data(member: Member) -> bool:
    """As in WebDataset's own reader, a name without a suffix and `__meta__` are not samples."""
    return bool(_NAME.fullmatch(member.name)) and not _META.match(member.name)


class WebDataset(Format):
    """This format reads and writes WebDataset's tar files, in which each sample is a row."""

    infers = has_late_columns = True

    def splits(self, file: File, size_bytes: int) -> list[Split]:
        head, is_compressed = streams.read_head(file)
        with reading(file, "a tar file", tarfile.TarError):
            if head[: tar.BLOCK_BYTES] != tar.END[: tar.BLOCK_BYTES]:
                tarfile.TarInfo.frombuf(head[: tar.BLOCK_BYTES], "utf-8", "surrogateescape")
        return [streams.whole_file(file, head, is_compressed)]

    def read(self, split: Split, columns: Sequence[str] | None = None) -> Iterator[Strings]:
        parts, lengths, size_bytes = list[bytes](), list[int](), 0

        def batch() -> Strings:
            return Strings(np.frombuffer(b"".join(parts), np.uint8), np.array(lengths, np.int64))

        with (
            _seekable(split.file, self.context.scratch) as stream,
            reading(split.file, "a tar file", *_ERRORS),
        ):
            for row in _read_rows(tar.Archive(stream), split.file):
                parts += row
                lengths.append(sum(map(len, row)))
                if (size_bytes := size_bytes + lengths[-1]) >= BATCH_BYTES:
                    yield batch()
                    parts, lengths, size_bytes = [], [], 0
        yield batch()

    def columns(self, batch: Any, file: File | None = None) -> Columns:
        return _SampleColumns(batch)

    def select(self, batch: Any, columns: Sequence[str]) -> Any:
        kept, rows = {*map(folded, columns)}, []
        for key, sample in _samples_in(batch):
            spans = (each.span for suffix, each in sample.items() if folded(suffix) in kept)
            rows.append(b"".join(batch.data.data[span] for span in spans))
            if not rows[-1]:
                raise ContentError(
                    f"the sample {key!r} has none of the suffixes {list(columns)}, and "
                    "a tar file cannot hold an empty sample: keep more columns, or convert it"
                )
        return streams.joined(rows)

    def write(
        self, path: Path, batches: Iterable[Any], rows: int, *, has_header: bool = True
    ) -> None:
        streams.write(path, self._kept_apart(batches), last=tar.END)

    def _kept_apart(self, batches: Iterable[Strings]) -> Iterator[Strings]:
        """Move each sample that would follow one with its key, as a reader would join the two.

        That happens if each input file numbers its samples from 0.
        """
        held, keys = streams.joined([]), list[str]()  # These rows have not been written yet.
        waiting: list[tuple[str, bytes]] = []
        for batch in filter(count_rows, batches):
            if waiting and self.context.is_sorted:
                break
            new = [key for key, _ in _samples_in(batch)]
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

    @cached
    def _samples(self) -> list[tuple[str, dict[str, Member]]]:
        return _samples_in(self._batch)

    @cached
    def _spellings(self) -> dict[str, str]:
        """This has the name of each column. A suffix is in lower case if it is ever spelled so."""
        spellings = {KEY: KEY} if self._samples else {}
        for suffix in dict.fromkeys(suffix for _, sample in self._samples for suffix in sample):
            name = folded(suffix)
            spellings[name] = suffix if spellings.get(name, suffix) == suffix else name
        return spellings

    def _members(self, name: str) -> list[Member | None]:
        suffixes = {suffix for _, sample in self._samples for suffix in sample}
        found: list[Member | None] = [None] * len(self._samples)
        for suffix in (suffix for suffix in suffixes if folded(suffix) == folded(name)):
            pairs = zip(self._samples, found, strict=True)
            found = [sample.get(suffix, other) for (_, sample), other in pairs]
        return found

    def scan(self, known: Types, wanted: Sequence[str] | None, *, as_keys: bool = False) -> Types:
        present = self._spellings
        if wanted is not None:
            return known | {name: Seen() for name in wanted if folded(name) in present}
        # Later batches must agree on a new suffix's name without knowing each other.
        new = {name: name if known else spelling for name, spelling in present.items()}
        return known | {new[name]: Seen() for name in new if name not in map(folded, known)}

    def key(self, name: str, types: Types) -> Values:
        if folded(name) == KEY:
            return [key.encode(errors="backslashreplace") for key, _ in self._samples]
        return [each and self._batch.data[each.content].tobytes() for each in self._members(name)]

    def table(self, wanted: Sequence[str] | None, types: Types) -> Any:
        import pyarrow as pa

        columns = {}
        for name in types or [KEY] if wanted is None else wanted:
            if folded(name) == KEY or name not in types:
                kind = pa.string() if folded(name) == KEY else None
                columns[name] = pa.array(self.key(name, types), kind)
                continue
            places = [(m.offset_data, m.size_bytes) if m else (0, 0) for m in self._members(name)]
            starts, sizes = np.array(places, np.int64).reshape(-1, 2).T
            valid = np.packbits(starts > 0, bitorder="little")
            offsets = ranges.offsets_of(sizes).astype(np.int32)
            buffers = map(
                pa.py_buffer, (valid, offsets, ranges.gather(self._batch.data, starts, sizes))
            )
            columns[name] = pa.Array.from_buffers(pa.binary(), len(places), list(buffers))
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


def _read_rows(archive: tar.Archive, name: object) -> Iterator[list[bytes]]:
    """Yield the parts of each row, in the order of the rows' first members."""
    members = list(filter(_is_data, archive.members))
    for info in (member.unusual for member in members):
        if info and not (info.isreg() or info.islnk()):
            raise ValueError(f"its member {info.name} is not a regular file")
    _check_end(archive)
    for sample in _samples_of(members):
        parts: list[bytes] = []
        for member in sample.values():
            if (copy := archive.copy(member, MAX_ROW_BYTES - sum(map(len, parts)))) is None:
                raise row_too_long(f"the sample of {member.name} in {name}")
            parts += copy
        yield parts


def _samples_of(members: list[Member]) -> list[dict[str, Member]]:
    """Group members by their keys. If a name comes twice, only neighbours can belong together."""
    names = [(key, folded(suffix)) for key, suffix in (_key_and_suffix(m.name) for m in members)]
    may_lie_apart = len(set(names)) == len(names)
    samples: list[dict[str, Member]] = []
    latest: dict[str, dict[str, Member]] = {}
    for member, (key, suffix) in zip(members, names, strict=True):
        if key not in latest or suffix in latest[key]:
            latest = latest if may_lie_apart else {}
            samples.append(latest.setdefault(key, {}))
        latest[key][suffix] = member
    return samples


def _check_end(archive: tar.Archive) -> None:
    """Refuse a bad header or a second archive, at which `tarfile` stops without a word."""
    if len(block := archive.read(at := archive.end, MIB)) < tar.BLOCK_BYTES:
        raise ValueError("it lacks the end marker")
    while block:
        if block.count(0) < len(block):
            raise ValueError(f"it has a bad header or a second archive after byte {archive.end}")
        block = archive.read(at := at + len(block), MIB)


def _samples_in(batch: Strings) -> list[tuple[str, dict[str, Member]]]:
    """Return the key of each stored row, and its members by their suffixes."""
    samples: list[tuple[str, dict[str, Member]]] = []
    starts = set(ranges.offsets_of(batch.lengths).tolist())
    for member in tar.members_in(batch.data.data):
        key, suffix = _key_and_suffix(member.name)
        if member.offset in starts:
            samples.append((key, {}))
        samples[-1][1][suffix] = member
    return samples
