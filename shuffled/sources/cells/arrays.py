"""The values of cells as Arrow's arrays."""

import datetime
import re

import numpy as np
import pyarrow as pa

from shuffled.base.errors import SchemaError
from shuffled.rows import ranges
from shuffled.rows.conversion import arrow_types
from shuffled.rows.conversion import compute as pc
from shuffled.rows.conversion.arrow_tables import cast_column
from shuffled.rows.conversion.json_text import JSON, is_json
from shuffled.rows.kernels import codes
from shuffled.rows.ranges import Bytes, Ints
from shuffled.rows.schemas.widening import Hint
from shuffled.sources.cells import inference
from shuffled.sources.cells.cells import Cells, Mask, of_texts
from shuffled.sources.cells.inference import Seen

_PER_SECOND = {"s": 1, "us": 10**6, "ns": 10**9}
# The kernel reads these formats many times as fast as `strptime` does.
_USUAL_FORMAT = re.compile(r"(%d[/.-]%m|%m[/.-]%d)[/.-]%Y( %H:%M(:%S)?)?")


def type_of(seen: Seen) -> pa.DataType:
    name = seen.type
    if seen.items and name == "list":
        return pa.list_(type_of(seen.items))
    if seen.fields is not None and name == "struct":
        return pa.struct({key: type_of(each) for key, each in seen.fields.items()})
    if name == "formatted":
        used = set(re.findall("%(.)", seen.forced))
        zone = "UTC" if "z" in used else None
        if not used & set("HIMSfzcX"):
            return pa.date32()
        return pa.timestamp("us" if "f" in used else "s", zone)
    if name.startswith("zoned"):
        return pa.timestamp(name[6:-1], "UTC")
    if name in ("blank", "exact") or (name == "null" and not seen.is_json):
        return pa.string()
    return JSON if name == "json" else pa.type_for_alias(name)


def hints_of(seen: Seen) -> int:
    bits = seen.all_bits
    facts = {
        Hint.JSON: seen.is_json,
        Hint.NEGATIVE: bits & codes.NEGATIVE,
        Hint.FRAGILE: bits & (codes.INEXACT | codes.FAR),
        Hint.BLANK: seen.type == "blank",
    }
    return sum(hint for hint, holds in facts.items() if holds)


def of_cells(cells: Cells, seen: Seen, kind: pa.DataType) -> pa.Array:
    """Read cells with the type that `type_of` has given. `seen` must include them."""
    if kind == JSON:
        return JSON.wrap_array(_texts(cells.as_typed(), cells.first_bytes != ord("n")))
    if kind == pa.string() and cells.style == codes.JSON:
        if seen.forced and cells.kinds()[0] & codes.SURROGATE:
            raise SchemaError("a string has half of a surrogate pair, which no text can hold")
        return _texts(cells, cells.first_bytes != ord("n"))
    if kind == pa.string():
        return _texts(cells, None)
    if seen.items and pa.types.is_list(kind):
        counts, items = cells.arrays
        return _lists(counts, of_cells(items, seen.items, kind.value_type))
    if seen.fields is not None and pa.types.is_struct(kind):
        objects = cells.objects
        children = [of_cells(objects.field(f.name), seen.fields[f.name], f.type) for f in kind]
        return _structs(kind, objects.counts, children)
    if pa.types.is_null(kind):
        return pa.nulls(len(cells))
    if seen.forced and cells.style == codes.JSON:
        cells = cells.as_csv()
    if seen.type == "formatted":
        return _formatted(cells, seen.forced, kind)
    if pa.types.is_boolean(kind):
        words = pc.ascii_lower(pc.ascii_trim_whitespace(_texts(cells, None)))
        return pc.index_in(words, value_set=pa.array(["false", "true"])).cast(kind)
    if pa.types.is_floating(kind):
        return _strings(*cells.numbers(seen.reading), None).cast(kind)
    return _of_ticks(cells, kind, seen.reading)


def _of_ticks(cells: Cells, kind: pa.DataType, reading: int) -> pa.Array:
    per_second = 0 if pa.types.is_integer(kind) else _PER_SECOND[getattr(kind, "unit", "s")]
    values, valid = cells.ticks(per_second, reading)
    if kind.byte_width == 4:
        values = (values // 86400 if kind == pa.date32() else values).astype(np.int32)
    return pa.Array.from_buffers(kind, len(cells), [_bits(valid), pa.py_buffer(values)])


def _bits(valid: Mask) -> pa.Buffer | None:
    return None if valid.all() else pa.py_buffer(np.packbits(valid, bitorder="little"))


def _strings(data: Bytes, offsets: Ints, valid: Mask | None) -> pa.Array:
    """Without `valid`, the empty strings are null."""
    bits = _bits(offsets[1:] > offsets[:-1] if valid is None else valid)
    buffers = [bits, pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.string(), len(offsets) - 1, buffers)


def _texts(cells: Cells, valid: Mask | None) -> pa.Array:
    return _strings(*cells.texts(), valid)


def _lists(counts: Ints, items: pa.Array) -> pa.Array:
    offsets = pa.py_buffer(ranges.offsets_of(counts.clip(0)).astype(np.int32))
    buffers = [_bits(counts >= 0), offsets]
    return pa.Array.from_buffers(pa.list_(items.type), len(counts), buffers, children=[items])


def _structs(kind: pa.DataType, counts: Ints, children: list[pa.Array]) -> pa.Array:
    return pa.Array.from_buffers(kind, len(counts), [_bits(counts >= 0)], children=children)


def _formatted(cells: Cells, format: str, kind: pa.DataType) -> pa.Array:
    """Read times as `strptime` does."""
    if _USUAL_FORMAT.fullmatch(format):
        reading = int(format.startswith("%d"))
        usual = codes.DATE | codes.UNZONED | codes.FAR | codes.DIFFERS | codes.NA
        if not cells.kinds()[reading] & ~(usual | codes.WITH_TIME * ("%H" in format)):
            return _of_ticks(cells, kind, reading)
    texts = pc.dictionary_encode(pc.ascii_trim_whitespace(_texts(cells, None)))
    times = [_parse_time(text, format) for text in texts.dictionary.to_pylist()]
    return (
        pa.array(times, pa.timestamp("us", getattr(kind, "tz", None)))
        .cast(kind)
        .take(texts.indices)
    )


def _parse_time(text: str, format: str) -> datetime.datetime | None:
    try:
        return datetime.datetime.strptime(text, format)
    except ValueError:
        if of_texts([text.encode()]).kinds()[0] & ~(codes.NA | codes.NAN):
            raise SchemaError(f"{text[:80]!r} is no time in the format {format}") from None
    return None


def forced_by(kind: pa.DataType) -> str:
    """Return what `Seen.forced` must be for a column to which a `schema` gives this type."""
    kind = arrow_types.stored_type(kind)
    return "text" if arrow_types.is_bytes(kind) or pa.types.is_nested(kind) else "scalar"


def as_given(cells: Cells, seen: Seen, field: pa.Field) -> pa.Array:
    """Read cells with a type of the user's `schema`, and refuse to change a value."""
    kind, is_of_json = field.type, cells.style == codes.JSON
    if is_json(kind):
        texts = of_cells(cells, seen, JSON).storage if is_of_json else _texts(cells, None)
        return kind.wrap_array(texts.cast(kind.storage_type))
    if is_of_json and pa.types.is_nested(kind):
        array = _nested_as_given(cells, field)
    elif seen.type == "blank":
        array = pa.nulls(len(cells))
    elif pa.types.is_decimal(kind) and seen.is_number:
        try:
            array = _strings(*cells.numbers(seen.reading), None).cast(kind)
        except pa.ArrowException as error:
            raise SchemaError(f"column {field.name!r} cannot become {kind}: {error}") from None
    else:
        array = of_cells(cells, seen, type_of(seen))
    return cast_column(pa.chunked_array([array]), field).combine_chunks()


def _nested_as_given(cells: Cells, field: pa.Field) -> pa.Array:
    def inner(some: Cells, part: pa.Field) -> pa.Array:
        seen = inference.scan(some, Seen(forced=forced_by(part.type)))
        return as_given(some, seen, pa.field(f"{field.name}.{part.name}", part.type))

    kind = field.type
    is_object = pa.types.is_struct(kind) or pa.types.is_map(kind)
    if cells.kinds()[0] & ~(codes.OBJECT if is_object else codes.LIST):
        raise SchemaError(f"column {field.name!r} has a value that is no {kind}")
    if not is_object:
        return _lists(cells.arrays[0], inner(cells.arrays[1], arrow_types.item_field(kind)))
    objects = cells.objects
    if pa.types.is_struct(kind):
        return _structs(kind, objects.counts, [inner(objects.field(f.name), f) for f in kind])
    parts = [inner(objects.keys, kind.key_field), inner(objects.values, kind.item_field)]
    entries = pa.StructArray.from_arrays(parts, fields=[kind.key_field, kind.item_field])
    buffers = _lists(objects.counts, entries).buffers()[:2]
    return pa.Array.from_buffers(kind, len(cells), buffers, children=[entries])
