"""Arrow's types as the fewer ones that Spark has, with no value changed."""

import pyarrow as pa
from pyarrow import types
from pyspark.errors import PySparkTypeError
from pyspark.sql.pandas.types import from_arrow_type
from pyspark.sql.types import StructField, StructType

from shuffled.base.errors import SchemaError
from shuffled.engines import tensors

_STAND_INS = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
    pa.large_string(): pa.string(),
    pa.string_view(): pa.string(),
    pa.large_binary(): pa.binary(),
    pa.binary_view(): pa.binary(),
}


def columns_of(table: pa.Table) -> StructType:
    fields = []
    for field in fit(table).schema:
        try:
            kind = from_arrow_type(field.type, prefer_timestamp_ntz=True)
            fields.append(StructField(field.name, kind))
        except PySparkTypeError:
            raise SchemaError(f"column {field.name!r} is {field.type}, which Spark lacks") from None
    return StructType(fields)


def fit(table: pa.Table) -> pa.Table:
    table, columns = tensors.as_lists(table), []
    for field, column in zip(table.schema, table.columns, strict=True):
        try:
            columns.append(column.cast(kind := _stand_in(field.type)))
        except pa.ArrowException as error:
            raise SchemaError(
                f"column {field.name!r} is {field.type}, and does not fit Spark's {kind}: {error}"
            ) from None
    return pa.table(columns, table.column_names)


def _stand_in(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):
        return _stand_in(kind.storage_type)
    if types.is_dictionary(kind):
        return _stand_in(kind.value_type)
    if types.is_struct(kind):
        return pa.struct([field.with_type(_stand_in(field.type)) for field in kind])
    if types.is_map(kind):
        return pa.map_(_stand_in(kind.key_type), _stand_in(kind.item_type))
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return pa.list_(_stand_in(kind.value_type))
    if types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz and "UTC")
    if types.is_duration(kind):
        return pa.duration("us")
    if types.is_time(kind):
        return pa.time64("ns")
    if types.is_decimal(kind) and kind.precision <= 38:
        return pa.decimal128(kind.precision, kind.scale)
    if types.is_fixed_size_binary(kind):
        return pa.binary()
    return _STAND_INS.get(kind, kind)
