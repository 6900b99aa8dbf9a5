"""Arrow's values as JSON or plain text, and the type of a column that holds any JSON values."""

import json
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shuffled.base.errors import SchemaError
from shuffled.rows import ranges
from shuffled.rows.conversion import arrow_lanes, arrow_types
from shuffled.rows.conversion import compute as pc

_TEXT = pa.large_string()


class JsonScalar(pa.ExtensionScalar):  # type: ignore[misc]
    """This is one value of a `JsonType`, which Python gets as `json.loads` gives it."""

    def as_py(self, **_: Any) -> Any:
        return None if self.value is None else json.loads(self.value.as_py(), strict=False)


class JsonArray(pa.ExtensionArray):  # type: ignore[misc]
    """This is an array of a `JsonType`."""

    def to_pylist(self, **_: Any) -> list[Any]:
        whole = ",".join(self.storage.fill_null("null").to_pylist())
        return list(json.loads(f"[{whole}]", strict=False))


class _AsObjects:
    """This stands in for a dtype of pandas, so that a frame has the values and not their text."""

    def __from_arrow__(self, column: Any) -> Any:
        import pandas

        return pandas.array(np.fromiter(column.to_pylist(), object, len(column)), object)


class JsonType(pa.ExtensionType):  # type: ignore[misc]
    """A column of this type holds JSON values that no other type holds unchanged, as their text.

    Arrow's own type for JSON would give that text to Python, and not the values.
    """

    def __init__(self) -> None:
        super().__init__(pa.string(), "shuffled.json")

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, *_: object) -> "JsonType":
        return cls()

    def __arrow_ext_class__(self) -> type:
        return JsonArray

    def __arrow_ext_scalar_class__(self) -> type:
        return JsonScalar

    def to_pandas_dtype(self) -> Any:
        return _AsObjects()

    def __hash__(self) -> int:
        return hash(self.extension_name)


JSON = JsonType()
pa.register_extension_type(JSON)


def is_json(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", "") in ("shuffled.json", "arrow.json")


def _is_uuid(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", "") == "arrow.uuid"


def joined(*parts: Any, between: str = "") -> pa.Array:
    """Join arrays of text and constant strings, row by row. A null makes its row null."""
    typed = (
        pa.scalar(each, _TEXT) if isinstance(each, str) else each for each in (*parts, between)
    )
    return pc.binary_join_element_wise(*typed)


def to_json(array: pa.Array) -> pa.Array:
    """Spell each value as JSON on one line. A null stays null."""
    if is_json(array.type):  # Outside its strings, a line end is only white space.
        lines = array.storage.cast(_TEXT)
        for end in "\r\n":
            lines = pc.replace_substring(lines, end, " ")
        return lines
    if _is_uuid(array.type):
        return joined('"', to_text(array), '"')
    is_object = pa.types.is_map(array.type) and arrow_types.is_text(array.type.key_type)
    array = arrow_lanes.plain(array)
    kind = array.type
    if pa.types.is_struct(kind):
        spelled = objects([field.name for field in kind], array.flatten(), len(array))
    elif arrow_types.is_list(kind):
        items = array.flatten()
        if is_object:
            items = joined(
                *(to_json(each).fill_null("null") for each in items.flatten()), between=":"
            )
        else:
            items = to_json(items).fill_null("null")
        offsets = ranges.offsets_of(pc.list_value_length(array).fill_null(0).to_numpy())
        inner = pc.binary_join(pa.LargeListArray.from_arrays(offsets, items), pa.scalar(",", _TEXT))
        spelled = joined("[{"[is_object], inner, "]}"[is_object])
    elif pa.types.is_temporal(kind) or "binary" in str(kind) or arrow_types.is_text(kind):
        return joined('"', _escaped(to_text(array)), '"')
    else:
        return to_text(array)
    return pc.if_else(array.is_valid(), spelled, None) if array.null_count else spelled


def objects(names: Sequence[str], columns: Sequence[pa.Array], count: int, end: str = "") -> Any:
    """Spell each row of some columns as a JSON object, with `end` after it."""
    parts, between = list[Any](), "{"
    for name, column in zip(names, columns, strict=True):
        # Quotes that every row has go with the text between the values, which spares a copy.
        quote = '"' * (arrow_types.is_text(column.type) and not column.null_count)
        values = _escaped(column.cast(_TEXT)) if quote else to_json(column).fill_null("null")
        parts += [f"{between}{json.dumps(name, ensure_ascii=False)}:{quote}", values]
        between = f"{quote},"
    last = between.removesuffix(",") + "}" + end
    return joined(*parts, last) if parts else pa.repeat(pa.scalar(last, _TEXT), count)


def _escaped(texts: pa.Array) -> pa.Array:
    data, _ = arrow_lanes.strings_of(texts)
    present = np.unique(data[(data < 32) | (data == ord('"')) | (data == ord("\\"))])
    for sign in map(chr, present[::-1].tolist()):  # The backslash must come first.
        texts = pc.replace_substring(texts, sign, json.dumps(sign)[1:-1])
    return texts


def to_text(array: pa.Array) -> pa.Array:
    """Spell each value as a cell of CSV would. Nested values become JSON, and a null stays null."""
    if is_json(array.type) or pa.types.is_nested(arrow_types.stored_type(array.type)):
        return to_json(array)
    if _is_uuid(array.type):
        values = array.storage.to_pylist()
        return pa.array([each and str(uuid.UUID(bytes=each)) for each in values], _TEXT)
    array = arrow_lanes.plain(array)
    kind = array.type
    if pa.types.is_floating(kind):
        return _of_floats(array if kind == pa.float64() else array.cast(pa.float32()))
    if pa.types.is_timestamp(kind):
        texts = pc.replace_substring(array.view(pa.timestamp(kind.unit)).cast(_TEXT), " ", "T")
        return joined(texts, "Z") if kind.tz else texts
    if pa.types.is_duration(kind) or "interval" in str(kind):
        raise SchemaError(f"values of the type {kind} have no spelling as text")
    try:
        return array.cast(pa.large_binary() if "binary" in str(kind) else _TEXT).cast(_TEXT)
    except pa.ArrowException:
        raise SchemaError(f"some values of the type {kind} are not text") from None


def _of_floats(array: pa.Array) -> pa.Array:
    """Spell floats as Python's `json` does, so that they read back as floats."""
    texts, values = array.cast(_TEXT), array.fill_null(0.5).to_numpy()
    if not np.isfinite(values).all():
        texts = pc.replace_substring(pc.replace_substring(texts, "nan", "NaN"), "inf", "Infinity")
    if not (values == np.trunc(values)).any():
        return texts
    is_whole = pc.ascii_is_decimal(pc.ascii_ltrim(texts, "-"))
    return pc.if_else(is_whole, joined(texts, ".0"), texts) if is_whole.true_count else texts
