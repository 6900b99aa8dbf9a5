"""The cells of one column, as ranges of a batch's bytes."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from shuffled.base.caching import cached
from shuffled.base.errors import LimitError
from shuffled.rows import ranges
from shuffled.rows.kernels import codes, kernels
from shuffled.rows.ranges import Bytes, Ints
from shuffled.sources import naming

Mask = NDArray[np.bool_]

_DECODER = json.JSONDecoder(strict=False)


@dataclass(frozen=True)
class Cells:
    """These are cells of CSV or values of JSON, as they were typed. An absent one has no bytes."""

    data: Bytes
    starts: Ints
    stops: Ints
    style: int  # This is `PLAIN`, `QUOTED` or `JSON`.
    decimal: str | None = None  # The conventions of their files have these decimal marks.

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def _column(self) -> tuple[Bytes, Ints, Ints, int]:
        return self.data, self.starts, self.stops, self.style

    def kinds(self) -> tuple[int, int]:
        """Return the kinds of all values, in each of the two readings."""
        kernels.classify_cells(found := np.empty(2, np.int64), *self._column)
        return int(found[0]), int(found[1])

    def ticks(self, per_second: int, reading: int) -> tuple[Ints, Mask]:
        """Read times, or with 0 integers. Also mark the cells that have a value."""
        values, valid = np.empty(len(self), np.int64), np.empty(len(self), np.bool_)
        kernels.read_ticks(values, valid.view(np.uint8), *self._column, bool(reading), per_second)
        return values, valid

    def numbers(self, reading: int) -> tuple[Bytes, Ints]:
        """Return each number as Python would spell it, and nothing for a null."""
        data, offsets = self._room()
        kernels.copy_numbers(data, offsets, *self._column, bool(reading))
        return data[: offsets[-1]], offsets

    def texts(self) -> tuple[Bytes, Ints]:
        """Return the cells without their quotes and escapes."""
        data, offsets = self._room()
        kernels.copy_texts(data, offsets, *self._column)
        return data[: offsets[-1]], offsets

    def _room(self) -> tuple[Bytes, Ints]:
        size_bytes = int((self.stops - self.starts).sum())
        return np.empty(size_bytes, np.uint8), np.empty(len(self) + 1, np.int64)

    def text_at(self, row: int) -> str:
        cell = self.data[self.starts[row] : self.stops[row]].tobytes().decode()
        return (
            cell[1:].rpartition('"')[0] if self.style != codes.PLAIN and cell[:1] == '"' else cell
        )

    def as_typed(self) -> "Cells":
        """Return cells whose text is that of these with all their quotes."""
        return Cells(self.data, self.starts, self.stops, codes.PLAIN)

    # The rest is for JSON.

    @cached
    def first_bytes(self) -> Bytes:
        """This has the first byte of each value, and that of `null` for an absent one."""
        found = self.data.take(self.starts, mode="clip") if len(self.data) else self.starts * 0
        return np.where(self.starts < self.stops, found, ord("n")).astype(np.uint8, copy=False)

    def as_csv(self) -> "Cells":
        """Return cells of CSV with the same text, so that a string may spell a number or a time."""
        stops = np.where(self.first_bytes == ord("n"), self.starts, self.stops)
        cells = Cells(self.data, self.starts, stops, codes.JSON)
        if not (self.first_bytes == ord('"')).any() or cells.kinds()[0] & codes.SURROGATE:
            return Cells(self.data, self.starts, stops, codes.PLAIN, ".")
        data, offsets = cells.texts()
        return Cells(data, offsets[:-1], offsets[1:], codes.PLAIN, ".")

    def loaded(self) -> list[Any]:
        data, bounds = (
            self.data.tobytes(),
            zip(self.starts.tolist(), self.stops.tolist(), strict=True),
        )
        try:
            return [_DECODER.decode(data[a:b].decode()) if a < b else None for a, b in bounds]
        except (RecursionError, ValueError):
            raise LimitError("a key is nested too deeply, or has too many digits") from None

    def or_else(self, other: Self) -> "Cells":
        """Fill in the absent values from other cells of the same batch."""
        is_absent = self.starts == self.stops
        starts, stops = np.where(is_absent, [other.starts, other.stops], [self.starts, self.stops])
        return Cells(self.data, starts, stops, self.style)

    def _members(self, opener: str) -> tuple[Ints, Ints]:
        counts, step = np.empty(len(self), np.int64), 4 if opener == "{" else 2
        # A member of an object has five bytes or more, and an item of an array has two.
        members = np.empty(int((self.stops - self.starts).sum()) + step, np.int64)
        kernels.find_members(counts, members, self.data, self.starts, self.stops, ord(opener))
        return counts, members[: step * counts.clip(0).sum()].reshape(-1, step)

    @cached
    def arrays(self) -> tuple[Ints, "Cells"]:
        """This has the length of each array or -1 for another value, and the items of all."""
        counts, members = self._members("[")
        return counts, Cells(self.data, members[:, 0], members[:, 1], codes.JSON)

    @cached
    def objects(self) -> "Objects":
        return Objects(self.data, *self._members("{"))


class Objects:
    """This finds the fields of the objects among some JSON values."""

    def __init__(self, data: Bytes, counts: Ints, members: Ints) -> None:
        self.counts = counts  # A value that is no object has -1.
        self._data = data
        self._members = members
        self._fields: dict[str, Cells] = {}
        width = int(counts.max(initial=0))
        hashes, self._rows = members[:, 2], np.flatnonzero(counts >= 0)
        self._is_regular = len(members) == width * len(self._rows) and bool(
            width == 0 or (hashes.reshape(-1, width) == hashes[:width]).all()
        )

    @property
    def values(self) -> Cells:
        return Cells(self._data, self._members[:, 0], self._members[:, 1], codes.JSON)

    @property
    def keys(self) -> Cells:
        before = self._members[:, 0] - 1
        while (is_open := self._data[before] != ord('"')).any():
            before = before - is_open
        return Cells(self._data, self._members[:, 3], before + 1, codes.JSON)

    @cached
    def _places(self) -> dict[str, Any]:
        """This selects the members that have each name, in the order in which the names come."""
        if self._is_regular:
            width = int(self.counts.max(initial=0))
            return {self._name(number): slice(number, None, width) for number in range(width)}
        order = self._members[:, 2].argsort()
        hashes, places = self._members[order, 2], dict[str, Any]()
        bounds = np.flatnonzero(np.append(True, hashes[1:] != hashes[:-1]))
        firsts, groups = np.minimum.reduceat(order, bounds), np.split(order, bounds[1:])
        for number in firsts.argsort().tolist():
            name = self._name(firsts[number])  # Escapes can spell it in several ways.
            places[name] = (
                np.append(places[name], groups[number]) if name in places else groups[number]
            )
        return places

    def _name(self, member: int) -> str:
        value_at, _, _, key_at = self._members[member].tolist()
        return str(_DECODER.raw_decode(self._data[key_at:value_at].tobytes().decode())[0])

    @property
    def names(self) -> list[str]:
        return list(self._places)

    @property
    def are_alike(self) -> bool:
        """Whether all objects have the same keys."""
        sizes = self.counts[self._rows]
        return self._is_regular or bool(sizes.min() == sizes.max() == len(self._places))

    @cached
    def _owners(self) -> Ints:
        return np.repeat(self._rows, self.counts[self._rows])

    def field(self, name: str) -> Cells:
        """Return a field's value for each row."""
        if name not in self._fields:
            places = self._places.get(name, slice(0))
            found = self._members[places, :2]
            if self._is_regular and len(found) == len(self.counts):
                starts, stops = found.T.copy()
            else:
                starts, stops = bounds = np.zeros((2, len(self.counts)), np.int64)
                bounds[:, self._owners[places]] = found.T
            self._fields[name] = Cells(self._data, starts, stops, codes.JSON)
        return self._fields[name]

    def find(self, asked: str, others: Collection[str] = ()) -> Cells:
        """Find a user's name in each object by itself. Any of the `others` is not meant."""
        found = self.field(asked)
        if (found.starts == found.stops).any():
            for name in self.names:
                if naming.folded(name) == naming.folded(asked) and name not in others:
                    found = found.or_else(self.field(name))
            for head, rest in naming.paths(asked):
                found = found.or_else(self.find(head).objects.find(rest))
        return found

    def has(self, name: str) -> Mask:
        field = self.field(name)
        return field.starts < field.stops


def is_utf8(name: str) -> bool:
    return name.isascii() or not any("\ud800" <= sign <= "\udfff" for sign in name)


def of_texts(texts: list[bytes]) -> Cells:
    offsets = np.cumsum([0, *map(len, texts)])
    return Cells(np.frombuffer(b"".join(texts), np.uint8), offsets[:-1], offsets[1:], codes.PLAIN)


def of_lines(data: Bytes, lengths: Ints) -> Cells:
    offsets = ranges.offsets_of(lengths)
    return Cells(data, offsets[:-1], offsets[1:] - 1, codes.JSON)
