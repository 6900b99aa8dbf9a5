"""Arrow's types: which are alike, how each is stored, and which type holds the values of two."""

from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa
from pyarrow import types

from shuffled.base.errors import LimitError, SchemaError
from shuffled.rows.lanes import MAX_NESTING

# A path has a column's name, and then a field's name or "" for each level of nesting.
Path = tuple[str, ...]

# These are Arrow's ids for months and for days with a time, which pyarrow 18 has no names for.
_BARE_INTERVALS = (21, 22)


def _ids(*kinds: pa.DataType) -> frozenset[int]:
    """Every column of every batch is looked at, and an id is many times faster to compare."""
    return frozenset(kind.id for kind in kinds)


_ITEM = pa.int8()
_TEXTS = _ids(pa.string(), pa.large_string(), pa.string_view())
_BYTES = _TEXTS | _ids(pa.binary(), pa.large_binary(), pa.binary_view())
_LIST_VIEWS = _ids(pa.list_view(_ITEM), pa.large_list_view(_ITEM))
_LISTS = _LIST_VIEWS | _ids(
    pa.list_(_ITEM), pa.large_list(_ITEM), pa.list_(_ITEM, 1), pa.map_(_ITEM, _ITEM)
)
_VIEWS = _LIST_VIEWS | _ids(pa.string_view(), pa.binary_view())
_LARGE = _ids(pa.large_string(), pa.large_binary(), pa.large_list(_ITEM), pa.large_list_view(_ITEM))
_NUMBERS = _ids(
    *(pa.type_for_alias(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(pa.float16(), pa.float32(), pa.float64(), pa.timestamp("s"), pa.date32(), pa.duration("s")),
)


def is_simple(kind: pa.DataType) -> bool:
    """Tell whether a type is one of the usual numbers and times, which are stored as they are."""
    return kind.id in _NUMBERS


def is_text(kind: pa.DataType) -> bool:
    return kind.id in _TEXTS


def is_bytes(kind: pa.DataType) -> bool:
    return kind.id in _BYTES


def is_list(kind: pa.DataType) -> bool:
    return kind.id in _LISTS


def is_view(kind: pa.DataType) -> bool:
    return kind.id in _VIEWS


def are_same(one: pa.Schema, other: pa.Schema) -> bool:
    """Arrow's own comparison may ignore metadata, and the parameters of an extension type."""
    return bool(one.equals(other, check_metadata=True) and one.serialize() == other.serialize())


def parts(kind: pa.DataType) -> Iterator[pa.DataType]:
    """Yield a type and all the types in it."""
    waiting = [kind]
    while waiting:
        yield (kind := waiting.pop())
        if isinstance(kind, pa.BaseExtensionType):
            waiting.append(kind.storage_type)
        elif types.is_dictionary(kind):
            waiting.append(kind.value_type)
        else:
            waiting.extend(kind.field(number).type for number in range(kind.num_fields))


def shown(kind: pa.DataType) -> str:
    """Name a type, with the parameters of pandas' periods and intervals that `str` leaves out."""
    if isinstance(kind, pa.ExtensionType) and kind.extension_name.startswith("pandas."):
        return f"pandas' {kind.to_pandas_dtype()}"
    return str(kind)


def check_readable(fields: Iterable[pa.Field]) -> None:
    """Refuse the intervals whose types older releases of pyarrow know, but have no arrays for."""
    if hasattr(pa, "month_interval"):
        return
    for field in fields:
        for kind in (kind for kind in parts(field.type) if kind.id in _BARE_INTERVALS):
            raise SchemaError(
                f"column {field.name!r} has the type {kind}, which pyarrow {pa.__version__} "
                "cannot handle: upgrade pyarrow, or use month_day_nano_interval"
            )


def field_places(struct: pa.DataType, other: pa.DataType) -> list[int] | None:
    """Find each field of `other` in a struct. Return None unless both have the same fields."""
    names, wanted = ([field.name for field in each] for each in (struct, other))
    if names == wanted:
        return list(range(len(names)))
    places = {name: place for place, name in enumerate(names)}
    is_alike = len(places) == len(names) and sorted(names) == sorted(wanted)
    return [places[name] for name in wanted] if is_alike else None


def offset_type(kind: pa.DataType) -> str:
    return "i8" if kind.id in _LARGE else "i4"


def item_field(kind: pa.DataType) -> pa.Field:
    """Return the field of a list's items, or of a map's entries."""
    return kind.field(0)


def with_items(kind: pa.DataType, items: pa.Field) -> pa.DataType:
    if types.is_map(kind):
        return pa.map_(items.type.field(0), items.type.field(1), kind.keys_sorted)
    if types.is_fixed_size_list(kind):
        return pa.list_(items, kind.list_size)
    if is_view(kind):
        return pa.list_view(items) if offset_type(kind) == "i4" else pa.large_list_view(items)
    return pa.list_(items) if offset_type(kind) == "i4" else pa.large_list(items)


def numpy_types(kind: pa.DataType) -> tuple[str, str] | None:
    """Return the dtype of a number's or a time's buffer, and the dtype that has its meaning."""
    if types.is_boolean(kind):
        return "u1", "u1"
    if types.is_integer(kind) or types.is_floating(kind):
        letter = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
        return (dtype := f"{letter}{kind.byte_width}"), dtype
    if types.is_date(kind):
        return ("i4", "m8[D]") if types.is_date32(kind) else ("i8", "m8[ms]")
    if hasattr(kind, "unit"):
        return f"i{kind.byte_width}", f"m8[{kind.unit}]"
    return None


def stored_type(kind: pa.DataType, depth: int = 0) -> pa.DataType:
    """Return the one type that stands for all whose values give the same lanes."""
    if depth > MAX_NESTING:
        raise LimitError(f"it is nested more than {MAX_NESTING} deep")
    if is_simple(kind):
        return kind
    if isinstance(kind, pa.BaseExtensionType):
        return stored_type(kind.storage_type, depth + 1)
    if types.is_dictionary(kind):
        return stored_type(kind.value_type, depth + 1)
    if is_bytes(kind):
        return pa.large_string() if is_text(kind) else pa.large_binary()
    if is_list(kind):
        return pa.large_list(stored_type(item_field(kind).type, depth + 1))
    if types.is_struct(kind):
        return pa.struct([(field.name, stored_type(field.type, depth + 1)) for field in kind])
    if types.is_union(kind) or types.is_run_end_encoded(kind):
        raise TypeError(f"the type {kind} is not supported: convert it to a plain one")
    return kind


def stored_field(field: pa.Field) -> pa.Field:
    """Give a column its `stored_type`, and refuse a column that has none."""
    check_readable([field])
    try:
        return pa.field(field.name, stored_type(field.type))
    except (TypeError, LimitError) as error:
        raise type(error)(f"column {field.name!r} cannot be stored: {error}") from None


def has_categories(kind: pa.DataType) -> bool:
    """Return whether Arrow can look up a dictionary's values.

    If not, it is read back as plain values.
    """
    values = kind.value_type
    return not (
        isinstance(values, pa.BaseExtensionType)
        or types.is_nested(values)
        or types.is_float16(values)
    )


def map_dictionaries(
    kind: pa.DataType, path: Path, change: Callable[[pa.DataType, Path], pa.DataType]
) -> pa.DataType:
    """Apply `change` to each dictionary type in `kind`, except those in extension types."""
    if types.is_dictionary(kind):
        return change(kind, path)
    if types.is_struct(kind):
        return pa.struct(
            [f.with_type(map_dictionaries(f.type, (*path, f.name), change)) for f in kind]
        )
    if is_list(kind):
        items = item_field(kind)
        return with_items(kind, items.with_type(map_dictionaries(items.type, (*path, ""), change)))
    return kind


def with_plain_values(fields: pa.Schema) -> pa.Schema:
    """Put plain values in place of the dictionaries that have no categories."""

    def change(kind: pa.DataType, _: Path) -> pa.DataType:
        return kind if has_categories(kind) else kind.value_type

    changed = [field.with_type(map_dictionaries(field.type, (), change)) for field in fields]
    return pa.schema(changed, fields.metadata)


def common_field(a: pa.Field, b: pa.Field) -> pa.Field | None:
    """Return a field for the values of both, or None. A cast to it must still check each value."""
    if (kind := _common_type(a.type, b.type)) is None:
        return None
    nullable = a.nullable or b.nullable or types.is_null(a.type) or types.is_null(b.type)
    return (b if types.is_null(a.type) else a).with_type(kind).with_nullable(nullable)


def _common_type(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    if a == b or types.is_null(b):
        return a
    if types.is_null(a):
        return b
    if types.is_dictionary(a) and types.is_dictionary(b):
        index = max(a.index_type, b.index_type, key=lambda kind: kind.bit_width)
        if stored_type(a) == stored_type(b):
            values = _common_type(a.value_type, b.value_type)
            return pa.dictionary(index, values, a.ordered and b.ordered)
    if types.is_dictionary(a) or types.is_dictionary(b):
        return _common_type(*(k.value_type if types.is_dictionary(k) else k for k in (a, b)))
    if is_bytes(a) and is_bytes(b):
        return stored_type(a) if is_text(a) == is_text(b) else None
    if is_list(a) and is_list(b) and types.is_map(a) == types.is_map(b):
        if (items := common_field(item_field(a), item_field(b))) is None:
            return None
        alike = a.id == b.id and getattr(a, "list_size", 0) == getattr(b, "list_size", 0)
        return with_items(a, items) if alike else pa.large_list(items)
    if types.is_struct(a) and types.is_struct(b):
        if (places := field_places(b, a)) is None:
            return None
        fields = [common_field(f, b.field(at)) for f, at in zip(a, places, strict=True)]
        return None if any(field is None for field in fields) else pa.struct(fields)
    if is_bytes(a) or is_bytes(b) or types.is_nested(a) or types.is_nested(b):
        return None
    if types.is_decimal(a) != types.is_decimal(b) or (
        pa.uint64() in (a, b) and any(map(types.is_signed_integer, (a, b)))
    ):
        return None  # Arrow's answer would not hold all values
    try:
        both = [pa.schema([("", kind)]) for kind in (a, b)]
        return pa.unify_schemas(both, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return None
