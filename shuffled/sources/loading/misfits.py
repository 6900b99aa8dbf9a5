"""What a loader does when a shard's values do not fit the types that it began with."""

import functools
from collections.abc import Callable, Iterable

import pyarrow as pa

from shuffled.base.errors import SchemaError
from shuffled.rows.conversion.json_text import JSON
from shuffled.rows.kernels import codes
from shuffled.rows.schemas import widening
from shuffled.rows.schemas.arrow import ArrowSchema
from shuffled.sources.cells import arrays
from shuffled.sources.cells.inference import Seen, Types
from shuffled.sources.formats import untyped
from shuffled.sources.formats.format import Columns


def must_reread(before: Types, after: Types, *, is_prepared: bool) -> bool:
    """Tell whether rows that a dataset has read with some types are wrong for the later ones.

    Readers widen stored rows by themselves, but `prepare` must have been given the final types.
    """
    for name, seen in after.items():
        if (old := before.get(name)) == seen:
            continue
        if seen.is_ambiguous or (old and old.type != "blank" and not old.reads_like(seen)):
            return True
        if seen.reading and not (old and old.reading):  # Another shard may take the other one.
            return True
        if is_prepared and not (old and arrays.type_of(old) == arrays.type_of(seen)):
            return True
    return False


def _clashes(field: pa.Field, hints: int, seen: Seen) -> bool:
    """Tell whether a stream that has delivered a column with some type cannot go on."""
    if seen.type in ("null", "blank"):
        return False
    if widening.is_number(field.type) and seen.bits & codes.TEXT:
        return True
    wider = field.with_type(arrays.type_of(seen))
    return widening.common_field(field, wider, hints, arrays.hints_of(seen)) is None


def check_stream(
    before: Types, after: Types, batches: Callable[[], Iterable[Columns]], *, is_asked: bool
) -> None:
    """Refuse values that other shards of a stream, which were read with `before`, cannot join."""

    def conflicts(name: str, old: Seen, seen: Seen) -> bool:
        is_misread = not old.is_json and not old.reads_like(seen)
        return is_misread or _clashes(
            pa.field(name, arrays.type_of(old)), arrays.hints_of(old), seen
        )

    untyped.refuse_ambiguity(after, batches, is_asked=is_asked)
    for name, old in before.items():
        if (
            old != after[name]
            and old.type not in ("null", "blank")
            and conflicts(name, old, after[name])
        ):
            holds = functools.partial(conflicts, name, old)
            found = untyped.find_cell(batches(), name, is_asked, old, holds)
            raise _misfit(name, arrays.type_of(old), *found, after)


def explain_mismatch(
    so_far: ArrowSchema | None, batches: Iterable[tuple[Columns, Types]], *, is_asked: bool
) -> None:
    """Name the first value of some batches that does not fit those before it, if there is one."""
    known: dict[str, tuple[pa.Field, int]] = {}
    for name in so_far.hints.keys() - so_far.blank if so_far else ():
        assert so_far is not None
        known[name] = so_far.fields.field(name), so_far.hints[name]
    for columns, types in batches:
        for name, seen in types.items():
            if name in known and (holds := functools.partial(_clashes, *known[name]))(seen):
                found = untyped.find_cell([columns], name, is_asked, Seen(), holds)
                earlier = {n: field.type for n, (field, _) in known.items()}
                raise _misfit(name, known[name][0].type, *found, types, earlier)
            if name not in known and seen.type not in ("null", "blank"):
                known[name] = pa.field(name, arrays.type_of(seen)), arrays.hints_of(seen)


def _misfit(
    name: str,
    old: pa.DataType,
    cell: str,
    place: str,
    types: Types,
    earlier: dict[str, pa.DataType] | None = None,
) -> SchemaError:
    kinds = {column: arrays.type_of(seen) for column, seen in types.items()}
    for column, kind in (earlier or {}).items():
        wider = widening.common_field(
            pa.field("", kind), pa.field("", kinds.get(column, kind)), 0, 0
        )
        kinds[column] = wider.type if wider else pa.string()
    return SchemaError(
        f"{place} has {cell!r} in column {name!r}, which is {old} in other rows, and a stream "
        f"cannot change those. Add format_options={ {'types': {name: 'text'}} } to any that "
        "you have, or pass "
        f"schema=pa.schema({_source(kinds | {name: pa.string()})})"
    )


def _source(kind: pa.DataType | dict[str, pa.DataType]) -> str:
    """Spell a type, or the types of some fields, as Python's source."""
    if isinstance(kind, dict):
        return "{" + ", ".join(f"{name!r}: {_source(each)}" for name, each in kind.items()) + "}"
    if pa.types.is_struct(kind):
        return f"pa.struct({_source({field.name: field.type for field in kind})})"
    if pa.types.is_list(kind):
        return f"pa.list_({_source(kind.value_type)})"
    if pa.types.is_timestamp(kind):
        return f"pa.timestamp({kind.unit!r}, {kind.tz!r})"
    names = {
        pa.float64(): "float64()",
        pa.bool_(): "bool_()",
        pa.date32(): "date32()",
        pa.time32("s"): "time32('s')",
        pa.null(): "string()",
        JSON: "string()",
    }
    return f"pa.{names.get(kind, f'{kind}()')}"
