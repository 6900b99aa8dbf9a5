"""Decimals, for which Arrow goes by what a type could hold, and not by the values at hand."""

import pyarrow as pa
from pyarrow import types

from shuffled.base.errors import SchemaError
from shuffled.rows.conversion import arrow_tables
from shuffled.rows.conversion import arrow_types as kinds

_ANY_INTEGER = pa.decimal128(20, 0)


def has_decimals(kind: pa.DataType) -> bool:
    return any(map(types.is_decimal, kinds.parts(kind)))


def cast_column(column: pa.ChunkedArray, field: pa.Field) -> pa.ChunkedArray:
    """Integers become decimals by way of a type that holds them all, so each value decides."""
    old = column.type
    if old == field.type or not has_decimals(field.type) or (step := _step(old, field.type)) == old:
        return arrow_tables.cast_column(column, field)
    try:
        column = arrow_tables.cast_column(column, field.with_type(step))
        return arrow_tables.cast_column(column, field)
    except SchemaError as error:
        raise SchemaError(str(error).replace(f"from {step}", f"from {old}", 1)) from None


def _step(old: pa.DataType, new: pa.DataType) -> pa.DataType:
    if types.is_struct(old) and types.is_struct(new):
        wanted = {field.name: field.type for field in new}
        return pa.struct([f.with_type(_step(f.type, wanted.get(f.name, f.type))) for f in old])
    if kinds.is_list(old) and kinds.is_list(new):
        items = kinds.item_field(old)
        return kinds.with_items(old, items.with_type(_step(items.type, kinds.item_field(new).type)))
    return _ANY_INTEGER if types.is_integer(old) and types.is_decimal(new) else old
