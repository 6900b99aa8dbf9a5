"""How the types of two tables join if they were inferred from CSV, JSON or WebDataset.

Such tables are typed apart, each from its own rows. Their reader leaves hints on the columns, which
say what the types alone do not. A table carries its hints as metadata, which its schema takes over.
"""

import enum
import json

import pyarrow as pa

from shuffled.rows.conversion import arrow_types as kinds
from shuffled.rows.conversion import json_text
from shuffled.rows.conversion.json_text import JSON

_KEY = b"shuffled:hints"


class Hint(enum.IntFlag):
    """A hint says one thing about a column whose type was inferred."""

    LATE = 1  # Other tables may lack the column, and then it is null in them.
    JSON = 2  # Its values are JSON, so it can become a `JsonType`.
    NEGATIVE = 4
    FRAGILE = 8  # It has an integer that a float would round, or a year beyond nanoseconds.
    BLANK = 16  # Its text is only words such as NA, which are null in any other type.


Hints = dict[str, int]


def with_hints(table: pa.Table, hints: Hints) -> pa.Table:
    return table.replace_schema_metadata({**(table.schema.metadata or {}), _KEY: json.dumps(hints)})


def take_hints(fields: pa.Schema) -> tuple[pa.Schema, Hints]:
    """Return a schema without its hints, and those."""
    if (packed := (metadata := fields.metadata or {}).pop(_KEY, None)) is None:
        return fields, {}
    return pa.schema(fields.remove_metadata(), metadata or None), json.loads(packed)


def common_field(a: pa.Field, b: pa.Field, a_hints: int, b_hints: int) -> pa.Field | None:
    """Return a field for the values of both, or None if one would have to be read again."""
    field, both = kinds.common_field(a, b), {a.type, b.type}
    if both == {pa.int64(), pa.uint64()} and not (a_hints | b_hints) & Hint.NEGATIVE:
        return a.with_type(pa.uint64())
    if field is None and pa.date32() in both:
        field = next((f for f in (a, b) if pa.types.is_timestamp(f.type) and not f.type.tz), None)
    for side, hints in ((a, a_hints), (b, b_hints)):
        if field is not None and hints & Hint.FRAGILE and _exact(side.type) > _exact(field.type):
            field = None
    is_text_among_numbers = pa.string() in both and any(map(is_number, both))
    if field is None and (a_hints | b_hints) & Hint.JSON and not is_text_among_numbers:
        return a.with_type(JSON)
    return field


def json_field(a: pa.Field, b: pa.Field) -> pa.Field | None:
    """Return a field for JSON beside structs or lists that JSON holds unchanged, or else None."""
    other = b.type if a.type == JSON else a.type
    if JSON in (a.type, b.type) and pa.types.is_nested(other):
        return pa.field(a.name, JSON) if all(map(_is_in_json, kinds.parts(other))) else None
    return None


def _is_in_json(kind: pa.DataType) -> bool:
    is_list = kinds.is_list(kind) and not pa.types.is_map(kind)
    is_plain = kind in (pa.null(), pa.bool_(), pa.float64()) or pa.types.is_integer(kind)
    return bool(is_plain or is_list or pa.types.is_struct(kind) or kinds.is_text(kind))


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def _exact(kind: pa.DataType) -> int:
    """Count the places in a type that hold every integer, or every year."""
    return sum(
        pa.types.is_integer(part) or (pa.types.is_temporal(part) and "[ns" not in str(part))
        for part in kinds.parts(kind)
    )


def prepared_for(table: pa.Table, fields: pa.Schema) -> pa.Table:
    """Do what a cast cannot, for a table whose schema has been merged into `fields`."""
    for field in fields:
        if (number := table.schema.get_field_index(field.name)) < 0:
            table = table.append_column(field.name, pa.nulls(len(table)))
        elif (old := table[number].type) == field.type:
            continue
        elif field.type == JSON:
            texts = json_text.to_json(table[number].combine_chunks()).cast(pa.string())
            table = table.set_column(number, field.name, JSON.wrap_array(texts))
        elif kinds.is_text(old) and not kinds.is_bytes(kinds.stored_type(field.type)):
            table = table.set_column(number, field.name, pa.nulls(len(table)))  # It was blank.
    return table
