"""Carries Parquet's logical types from the input's footers to the output's.

pyarrow reads INTERVAL, ENUM, BSON, VARIANT, GEOMETRY, GEOGRAPHY and types that it does not know as
plain bytes, and forgets whether a TIME is in UTC. It cannot be told to write them. The values are
stored alike, so it is enough to put the annotations back into the schema, which is Thrift in the
compact encoding.
"""

import collections
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shuffled.base.errors import SchemaError

MAX_THRIFT_DEPTH = 32

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_SCHEMA = 2  # This is a field of FileMetaData.
# These are fields of SchemaElement.
_TYPE, _LENGTH, _NAME, _CHILDREN, _CONVERTED, _LOGICAL = 1, 2, 4, 5, 6, 10
_INT96 = 3  # This is a physical type.
# The members of LogicalType, and the values of ConvertedType, that pyarrow does not write back.
_LOGICAL_NAMES = {4: "ENUM", 7: "TIME", 12: "JSON", 13: "BSON", 14: "UUID", 16: "VARIANT"}
_LOGICAL_NAMES |= {17: "GEOMETRY", 18: "GEOGRAPHY"}
_CONVERTED_NAMES = {4: "ENUM", 7: "TIME", 8: "TIME", 19: "JSON", 20: "BSON", 21: "INTERVAL"}
# These have the same order as the values that pyarrow takes them for.
_ORDERED = {"ENUM", "TIME", "JSON", "BSON", "UUID"}

# This maps the id of each field of a struct to its type and its encoded value.
Fields = dict[int, tuple[int, bytes]]
# A column's name, the number of one of its leaves, and the levels from that leaf up to an element.
ElementPosition = tuple[str, int, int]


class Annotation(NamedTuple):
    """This is a logical type of a Parquet column, as the fields that spell it in a footer."""

    name: str
    storage: tuple[Any, Any]  # It is for this physical type and length.
    fields: Fields


Annotations = dict[ElementPosition, Annotation]

# This marks a BYTE_ARRAY as JSON, with the converted type 19 and the logical type 12.
JSON = Annotation(
    "JSON", (6, None), {_CONVERTED: (_I32, b"\x26"), _LOGICAL: (_STRUCT, b"\xcc\0\0")}
)


class _ThriftReader:
    """This reads values in Thrift's compact encoding from some bytes."""

    def __init__(self, data: bytes) -> None:
        self.data, self.at = data, 0

    def take(self, count: int) -> bytes:
        if self.at + count > len(self.data):
            raise ValueError("its footer ends too early")
        self.at += count
        return self.data[self.at - count : self.at]

    def varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            value |= ((byte := self.take(1)[0]) & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("its footer has a number that is too long")

    def integer(self) -> int:
        return (value := self.varint()) >> 1 ^ -(value & 1)

    def list_header(self) -> tuple[int, int]:
        count, kind = divmod(self.take(1)[0], 16)
        return self.varint() if count == 15 else count, kind

    def field_headers(self) -> Iterator[tuple[int, int]]:
        number = 0
        while header := self.take(1)[0]:
            number = number + (header >> 4) if header >> 4 else self.integer()
            yield number, header & 15

    def struct(self, depth: int = 0) -> Fields:
        return {number: (kind, self.value(kind, depth)) for number, kind in self.field_headers()}

    def value(self, kind: int, depth: int) -> bytes:
        start = self.at
        if depth > MAX_THRIFT_DEPTH:
            raise ValueError("its footer is nested too deeply")
        if kind in (_I16, _I32, _I64):
            self.varint()
        elif kind in (_BYTE, _DOUBLE, _BINARY):
            self.take(self.varint() if kind == _BINARY else 1 if kind == _BYTE else 8)
        elif kind in (_LIST, _SET):
            count, item = self.list_header()
            for _ in range(count):
                self.value(_BYTE if item in (_TRUE, _FALSE) else item, depth + 1)
        elif kind == _STRUCT:
            self.struct(depth + 1)
        elif kind not in (_TRUE, _FALSE):
            raise ValueError(f"its schema has a value of Thrift's type {kind}")
        return self.data[start : self.at]


def _encoded(fields: Fields) -> bytes:
    data, before = bytearray(), 0
    for number, (kind, value) in sorted(fields.items()):
        if not 0 < number - before <= 15:
            raise ValueError(f"a schema has a field with the id {number}")
        data += bytes([(number - before) << 4 | kind]) + value
        before = number
    return bytes(data) + b"\0"


def _schema(footer: bytes) -> tuple[int, list[Fields], int]:
    """Return the schema's elements, between the positions at which they begin and end."""
    reader = _ThriftReader(footer)
    for number, kind in reader.field_headers():
        if (number, kind) == (_SCHEMA, _LIST):
            count, _ = reader.list_header()
            return reader.at, [reader.struct() for _ in range(count)], reader.at
        reader.value(kind, 0)
    raise ValueError("its footer has no schema")


def _integer(element: Fields, number: int) -> int | None:
    return _ThriftReader(element[number][1]).integer() if number in element else None


def _places(elements: list[Fields]) -> Iterator[tuple[ElementPosition, Fields]]:
    """Yield each element of a schema with its position.

    A group is found from its first leaf, since writers nest lists in different ways.
    """
    left: list[int] = []  # This counts the children to come, for each group that is open.
    groups: list[Fields] = []  # These groups have had no leaf yet.
    column, leaves = "", 0
    for element in elements[1:]:
        if not left:
            name = _ThriftReader(element.get(_NAME, (0, b"\0"))[1])
            column, leaves = name.take(name.varint()).decode(errors="replace"), 0
        else:
            left[-1] -= 1
        if (children := _integer(element, _CHILDREN) or 0) > 0:
            left.append(children)
            groups.append(element)
            continue
        for height, each in enumerate([element, *reversed(groups)]):
            yield (column, leaves, height), each
        groups, leaves = [], leaves + 1
        while left and left[-1] == 0:
            left.pop()


def _annotation(element: Fields) -> Annotation | None:
    member = (
        min(_ThriftReader(element[_LOGICAL][1]).struct(), default=0) if _LOGICAL in element else 0
    )
    if member:
        name = _LOGICAL_NAMES.get(member, f"logical type {member}" if member > 18 else None)
    else:
        name = _CONVERTED_NAMES.get(_integer(element, _CONVERTED) or 0)
    fields = {number: element[number] for number in (_CONVERTED, _LOGICAL) if number in element}
    return Annotation(name, _storage(element), fields) if name else None


def _storage(element: Fields) -> tuple[Any, Any]:
    kind = _integer(element, _TYPE)
    # Type 7 is FIXED_LEN_BYTE_ARRAY.
    return kind, _integer(element, _LENGTH) if kind == 7 else None


def _read_footer(stream: Any) -> bytes:
    """Read the footer, and leave the stream at the footer's start."""
    size_bytes = stream.seek(-8, os.SEEK_END)
    size_bytes = min(size_bytes, int.from_bytes(stream.read(4), "little"))
    start = stream.seek(-8 - size_bytes, os.SEEK_END)
    footer: bytes = stream.read(size_bytes)
    stream.seek(start)
    return footer


class Elements(NamedTuple):
    """This is what the schema in a footer says, beyond what pyarrow tells quickly."""

    start: bytes  # These bytes of the footer end with the schema.
    annotations: Annotations  # pyarrow would lose these.
    has_int96: bool


_recent = collections.deque[Elements](maxlen=1)  # Most files have the schema of the one before.


def elements(stream: Any) -> Elements:
    footer = _read_footer(stream)
    for known in tuple(_recent):
        if footer.startswith(known.start):
            return known
    _, listed, stop = _schema(footer)
    annotations = {place: found for place, each in _places(listed) if (found := _annotation(each))}
    has_int96 = any(_integer(each, _TYPE) == _INT96 for each in listed)
    _recent.append(new := Elements(footer[:stop], annotations, has_int96))
    return new


def _meaning(annotation: Annotation | None) -> object:
    """Return what must be equal in all files.

    Old writers spell types differently, and units may widen.
    """
    if annotation is None:
        return None
    if _LOGICAL not in annotation.fields:
        return annotation.name, annotation.name == "TIME" or None
    [(_, parameters), *_] = _ThriftReader(annotation.fields[_LOGICAL][1]).struct().values()
    if annotation.name == "TIME":
        return annotation.name, _ThriftReader(parameters).struct().get(1) == (_TRUE, b"")
    return annotation.name, parameters.strip(b"\0") or None


def common(files: Sequence[tuple[object, Annotations]]) -> Annotations:
    """Return the annotations for the rows of all these files."""
    (first, expected), joint = files[0], dict(files[0][1])
    for file, found in (pair for pair in files if pair[1] is not expected):
        for place in sorted({*expected, *found}):
            both = expected.get(place), found.get(place)
            if _meaning(both[0]) != _meaning(both[1]):
                names = [each.name if each else "plain" for each in both]
                other = f"another kind of {names[1]}" if names[0] == names[1] else names[1]
                raise SchemaError(
                    f"column {place[0]!r} is {names[0]} in {first} but {other} in {file}"
                )
            if found[place].name == "TIME":  # the finest unit is the output's
                joint[place] = max(joint[place], found[place], key=_fineness)
    return joint


def _fineness(time: Annotation) -> tuple[Any, bytes]:
    return time.storage[0], time.fields.get(_LOGICAL, (0, b""))[1][3:]


def without_order(annotations: Annotations) -> set[str]:
    """Return the columns for which a minimum and a maximum of the bytes would be false."""
    return {place[0] for place, each in annotations.items() if each.name not in _ORDERED}


def annotate(path: Path, annotations: Annotations) -> None:
    """Put annotations into a file that pyarrow has written."""
    if not annotations:
        return
    with path.open("r+b") as stream:
        start, elements, stop = _schema(footer := _read_footer(stream))
        for place, element in _places(elements):
            if (wanted := annotations.get(place)) is None:
                continue
            if wanted.storage != _storage(element):
                raise SchemaError(f"column {place[0]!r} cannot be written as {wanted.name}")
            for number in (_CONVERTED, _LOGICAL):
                element.pop(number, None)
            element.update(wanted.fields)
        footer = footer[:start] + b"".join(map(_encoded, elements)) + footer[stop:]
        stream.write(footer + len(footer).to_bytes(4, "little") + b"PAR1")
        stream.truncate()
