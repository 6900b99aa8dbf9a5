"""Lists the members of a tar file, and copies them with their headers.

`tarfile` takes longer to read a header than to copy a small image. So the usual headers are read
here, and it gets only the archives that have any others, such as links and long names.
"""

import io
import re
import tarfile
from collections.abc import Callable
from typing import Any, NamedTuple

from shuffled.sources import workers

BLOCK_BYTES = tarfile.BLOCKSIZE
END = bytes(2 * BLOCK_BYTES)

# The groups are the name, the size, the checksum, the type and the prefix of the name. The type is
# that of a file, of a folder, or of further fields for the next header.
_USUAL_HEADER = re.compile(
    rb"(.{100})(?:%(short)s){3}([0-7]{11})[ \0][0-7]{11}[ \0]"
    rb"([0-7]{6})[ \0]{2}([05x]).{172}(?:%(short)s){2}(.{155}).{12}"
    % {b"short": rb"[0-7]{6}[0-7 ][ \0]|\0{8}"},
    re.DOTALL,
)
_USUAL_FIELD = re.compile(rb"(\d+) (?:[acm]time=\d+(?:\.\d+)?|[ug]id=\d+)\n")


class Member(NamedTuple):
    """This is any member but a folder."""

    name: str
    offset: int  # Its headers begin here.
    offset_data: int
    size_bytes: int
    unusual: tarfile.TarInfo | None = None  # Only a plain file can be copied as it lies.

    @property
    def content(self) -> slice:
        return slice(self.offset_data, self.offset_data + self.size_bytes)

    @property
    def span(self) -> slice:
        """This includes its headers and its padding."""
        return slice(self.offset, self.content.stop + -self.size_bytes % BLOCK_BYTES)


def _are_usual(fields: bytes) -> bool:
    """Tell whether further fields give only times and owners, each with its right length."""
    matches = map(_USUAL_FIELD.fullmatch, fields.splitlines(keepends=True))
    return bool(fields) and all(each and int(each[1]) == len(each[0]) for each in matches)


def _usual_members(read: Callable[[int, int], bytes]) -> tuple[list[Member], int] | None:
    """Return the members and where they end, or None unless all headers are usual and sound."""
    members, offset, at = [], 0, 0
    while match := _USUAL_HEADER.fullmatch(header := read(at, BLOCK_BYTES)):
        name, size, checksum, kind, prefix = match.groups()
        if int(checksum, 8) != sum(header) - sum(header[148:156]) + 8 * ord(" "):
            return None
        at, size_bytes = at + BLOCK_BYTES, 0 if kind == tarfile.DIRTYPE else int(size, 8)
        if kind == tarfile.REGTYPE:
            name, prefix = name.partition(b"\0")[0], prefix.partition(b"\0")[0]
            path = prefix + b"/" + name if prefix else name
            members.append(Member(path.decode(errors="surrogateescape"), offset, at, size_bytes))
        elif size_bytes > BLOCK_BYTES or (
            kind == tarfile.XHDTYPE and not _are_usual(read(at, size_bytes))
        ):
            return None
        at += size_bytes + -size_bytes % BLOCK_BYTES
        offset = offset if kind == tarfile.XHDTYPE else at
        workers.check()
    return (members, at) if offset == at and header == END[:BLOCK_BYTES] else None


class Archive:
    """This reads a tar file from a stream that can seek. Its `members` end at the offset `end`."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        if usual := _usual_members(self.read):
            self.members, self.end = usual
            return
        stream.seek(0)
        self._library = library = tarfile.TarFile(fileobj=stream, encoding="utf-8")
        infos = []
        for info in library:
            workers.check()
            infos.append(info)
        self.members, self.end = [], library.offset
        for info in (info for info in infos if not info.isdir()):
            is_plain = info.isreg() and not (info.issparse() or library.pax_headers)
            place = info.offset, info.offset_data, info.size
            self.members.append(Member(info.name, *place, None if is_plain else info))

    def read(self, offset: int, size_bytes: int) -> bytes:
        self._stream.seek(offset)
        data: bytes = self._stream.read(size_bytes)
        return data

    def copy(self, member: Member, most_bytes: int) -> list[bytes] | None:
        """Return the parts of a member as a plain file, or None if its content is too large.

        A hard link becomes a file, as its target may go elsewhere.
        """
        if (info := member.unusual) is None:
            if member.size_bytes > most_bytes:
                return None
            data = self.read(member.offset, size_bytes := member.content.stop - member.offset)
            if len(data) < size_bytes:
                raise ValueError("unexpected end of data")
            return [data, bytes(-size_bytes % BLOCK_BYTES)]
        if (content := self._library.extractfile(info)) is None:
            raise ValueError(f"its member {member.name} links to no file")
        plain = tarfile.TarInfo(member.name)
        plain.size, plain.mtime, plain.mode = content.seek(0, io.SEEK_END), info.mtime, info.mode
        if plain.size > most_bytes:
            return None
        content.seek(0)
        return [plain.tobuf(encoding="utf-8"), content.read(), bytes(-plain.size % BLOCK_BYTES)]


def members_in(data: memoryview) -> list[Member]:
    """List the members that `Archive.copy` has given, which lie end to end."""

    def read(offset: int, size_bytes: int) -> bytes:
        return bytes(data[offset : offset + size_bytes]) or END[:size_bytes]

    if usual := _usual_members(read):
        return usual[0]
    archive = Archive(io.BytesIO(b"".join([data, END])))
    if archive.end != len(data):  # `tarfile` would take a header that it refuses for the end.
        raise ValueError("a tar file has a damaged header: get a sound copy")
    return archive.members
