"""What the cells of a column have held, and the type that holds them all unchanged.

Batches are looked at apart and in any order. What they show is joined, which loses nothing, so the
result is that of one pass over all rows.
"""

from typing import Self

import msgspec

from shuffled.rows.kernels import codes as c
from shuffled.rows.lanes import MAX_NESTING
from shuffled.sources.cells.cells import Cells, is_utf8

# These join the bits of `codes`.
_CONVENTIONAL = 1 << 28  # The convention of the file is this reading.
_MIXED = 1 << 29  # The objects or arrays in the column have no one type.

_CODES = c.CODE | c.PLUS
_NUMBER = c.INTEGER | c.FLOAT | c.NAN
_VALUE = _NUMBER | c.BOOLEAN | c.DATE | c.CLOCK | c.TEXT | c.LIST | c.OBJECT
_SCANNED = ("", "number", "scalar")


class Seen(msgspec.Struct, frozen=True):
    """This sums up the values of one column.

    `kinds` has the bits of `codes` for each of the two readings of CSV. The first has a decimal
    point and puts the month first, and the second has a decimal comma and puts the day first.
    """

    kinds: tuple[int, int] = (0, 0)
    is_json: bool = False
    # The user has said "text", "number" or a time format. A `schema` may also ask for a "scalar",
    # which is any type but text, and a copy from JSON to JSON asks for "json".
    forced: str = ""
    items: "Seen | None" = None
    fields: "dict[str, Seen] | None" = None
    spelled: "Seen | None" = None  # This says what the strings of JSON would be in CSV.

    def join(self, other: "Seen | None") -> "Seen":
        if other is None or other == self:
            return self
        first, second = (a | b for a, b in zip(self.kinds, other.kinds, strict=True))
        fields = other.fields if self.fields is None else self.fields
        if self.fields is not None and other.fields is not None:
            first |= _MIXED * (self.fields.keys() != other.fields.keys())
            fields = {name: each.join(other.fields.get(name)) for name, each in self.fields.items()}
        items = self.items.join(other.items) if self.items else other.items
        spelled = self.spelled.join(other.spelled) if self.spelled else other.spelled
        is_json, forced = self.is_json or other.is_json, self.forced or other.forced
        return Seen((first, second), is_json, forced, items, fields, spelled)._settled()

    def _settled(self) -> Self:
        """Forget the parts of a column that has no one type, as they could be without number."""
        if self.kinds[0] & _MIXED or any(each.type == "json" for each in self._parts):
            kinds = self.kinds[0] | _MIXED
            return msgspec.structs.replace(self, kinds=(kinds, kinds), items=None, fields=None)
        return self

    @property
    def _fitting(self) -> list[int]:
        """These readings give all cells a type other than text."""
        first, second = self.kinds
        ignored = _CODES if self.forced else 0
        fits = [_type_of(each & ~ignored) != "string" for each in self.kinds]
        # Against convention, points alone do not mark thousands: addresses look like that.
        fits[1] &= not (first & _CONVENTIONAL and not fits[0] and not second & (c.FLOAT | c.DATE))
        return [reading for reading in (0, 1) if fits[reading]]

    @property
    def reading(self) -> int:
        """This is the reading that fits, and of two the conventional one."""
        if self.is_json or not (fitting := self._fitting):
            return 0
        return max(fitting, key=lambda reading: self.kinds[reading] & _CONVENTIONAL)

    @property
    def is_ambiguous(self) -> bool:
        """Whether two readings differ, and both fit or each is the convention of some file."""
        first, second = self.kinds
        is_open = first & c.DIFFERS and not (first ^ second) & _CONVENTIONAL
        return bool(is_open and len(self._fitting) >= (1 if first & _CONVENTIONAL else 2))

    @property
    def bits(self) -> int:
        return self.kinds[self.reading]

    @property
    def type(self) -> str:
        """This is Arrow's name for the type, or one of the words that `_type_of` explains."""
        if self.forced not in _SCANNED:
            return {"text": "string", "json": "json"}.get(self.forced, "formatted")
        name = _type_of(self.bits & ~(_CODES if self.forced else 0))
        if self.is_json and not self.forced:
            is_text = self.bits & (_VALUE | c.SURROGATE) == c.TEXT
            return "json" if name in ("exact", "string") and not is_text else name
        return name

    @property
    def is_number(self) -> bool:
        return self.type in ("int64", "uint64", "double", "exact")

    @property
    def is_time(self) -> bool:
        return self.type.startswith(("date", "time", "zoned"))

    @property
    def as_key(self) -> "Seen":
        """This is how a key is read. JSON has no times, so strings that all spell one are times."""
        spelled = self.spelled
        return spelled if spelled and self.type == "string" and spelled.is_time else self

    @property
    def as_written(self) -> "Seen":
        """As a key, this keeps the strings of JSON as text."""
        return msgspec.structs.replace(self, spelled=None)

    @property
    def needs_decimals(self) -> bool:
        """Whether a float or an integer would not tell all keys apart."""
        return self.type == "exact" or (self.is_number and bool(self.bits & c.PRECISE))

    def reads_like(self, wider: "Seen") -> bool:
        """Tell whether values that were read with this are also those of a wider type."""
        if self.type in ("null", "blank"):
            return self.type == "null" or wider.type in ("blank", "string")
        has_two = self.kinds[0] != self.kinds[1] or self.kinds[0] & c.DIFFERS
        if has_two and self.type != "string" and self.reading != wider.reading:
            return False
        is_alike = (self.is_number and wider.is_number) or (self.is_time and wider.is_time)
        return is_alike or self.type == wider.type

    @property
    def _parts(self) -> list["Seen"]:
        return [*(self.fields or {}).values(), *filter(None, [self.items])]

    @property
    def has_empty_object(self) -> bool:
        return self.fields == {} or any(part.has_empty_object for part in self._parts)

    @property
    def all_bits(self) -> int:
        """These are the kinds of the values at every depth."""
        bits = self.bits
        for part in self._parts:
            bits |= part.all_bits
        return bits


Types = dict[str, Seen]


def _type_of(bits: int) -> str:
    """Name the type for some kinds of values.

    "blank" is only words such as NA, "exact" is numbers that no one type holds, and "zoned" is a
    timestamp in UTC.
    """
    values = bits & _VALUE
    if bits & (c.CODE | _MIXED) or (bits & c.PLUS and not bits & (c.NEGATIVE | c.FLOAT)):
        return "string"
    if not values:
        return "blank" if bits & c.NA else "null"
    if not values & ~_NUMBER:
        if values != c.INTEGER:
            return "exact" if bits & c.INEXACT else "double"
        if bits & c.HUGE or (bits & c.UNSIGNED and bits & c.NEGATIVE):
            return "exact"
        return "uint64" if bits & c.UNSIGNED else "int64"
    if values == c.CLOCK and bits & c.FRACTION:
        return "time64[ns]" if bits & c.NANOSECONDS else "time64[us]"
    if values & ~c.NAN != c.DATE:
        simple = {c.BOOLEAN: "bool", c.CLOCK: "time32[s]", c.LIST: "list", c.OBJECT: "struct"}
        return simple.get(values, "string")
    if (bits & c.ZONED and bits & c.UNZONED) or (bits & c.FAR and bits & c.NANOSECONDS):
        return "string"
    unit = "s" if not bits & c.FRACTION else "us" if bits & c.FAR else "ns"
    name = "zoned" if bits & c.ZONED else "timestamp"
    return f"{name}[{unit}]" if bits & c.WITH_TIME else "date32"


def scan(cells: Cells, known: Seen, decimal: str | None = None, as_key: bool = False) -> Seen:
    """Add a column's cells to what is known of it. `decimal` is the mark that the user has set."""
    if not len(cells):
        return known
    if cells.style == c.JSON and not known.forced:
        if known.type == "json":
            return known
        seen = known.join(_scan_json(cells, 1))
        if not as_key or seen.type != "string" or (seen.spelled and seen.spelled.type == "string"):
            return seen
        return seen.join(Seen(is_json=True, spelled=scan(cells.as_csv(), Seen())))
    if known.forced not in _SCANNED or known.kinds[0] & known.kinds[1] & c.TEXT:
        return known
    cells = cells.as_csv() if cells.style == c.JSON else cells
    kinds = list(cells.kinds())
    if kinds[0] != kinds[1] or kinds[0] & c.DIFFERS:
        if decimal and (kinds[0] | kinds[1]) & _NUMBER:
            kinds[decimal == "."] |= c.TEXT
        elif cells.decimal and (kinds[0] | kinds[1]) & _NUMBER:
            for mark in cells.decimal:
                kinds[mark == ","] |= _CONVENTIONAL
    return known.join(Seen((kinds[0], kinds[1])))


def _scan_json(cells: Cells, depth: int) -> Seen:
    bits, _ = cells.kinds()
    items = fields = None
    if bits & (c.LIST | c.OBJECT) and depth >= MAX_NESTING:
        bits |= _MIXED
    elif bits & _VALUE == c.LIST:
        items = _scan_json(cells.arrays[1], depth + 1)
    elif bits & _VALUE == c.OBJECT:
        objects = cells.objects
        if objects.are_alike and all(map(is_utf8, objects.names)):
            fields = {name: _scan_json(objects.field(name), depth + 1) for name in objects.names}
        else:
            bits |= _MIXED
    return Seen((bits, bits), True, "", items, fields)._settled()


def join(first: Types, second: Types) -> Types:
    return first | {name: first.get(name, seen).join(seen) for name, seen in second.items()}
