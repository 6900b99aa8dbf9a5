"""From what a user passes to batches with schemas. pyarrow is imported only when it is met."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np

from shuffled.base.errors import SchemaError
from shuffled.base.extras import need_arrow
from shuffled.rows.conversion import hugging_face
from shuffled.rows.conversion.ndarrays import arrays_of_lists
from shuffled.rows.schemas.arrays import ArraySchema
from shuffled.rows.schemas.schema import MismatchError, Schema, decoding, unpack
from shuffled.rows.schemas.strings import LineSchema, RawBytes, RawSchema, Strings

Typed = tuple[Schema, Any]


def is_batch(data: object) -> bool:
    return isinstance(data, Mapping | Strings) or hasattr(data, "__arrow_c_stream__")


def can_replay(data: object) -> bool:
    """Return whether going through `data` a second time is sure to give the same batches."""
    if isinstance(data, list | tuple):
        return all(map(can_replay, data))
    if hugging_face.is_dataset(data):
        return hugging_face.is_repeatable(data)
    return isinstance(data, RawBytes | Strings) or (is_batch(data) and isinstance(data, Sized))


def convert(data: Any, declared: Schema | None = None) -> Iterator[Typed]:
    """Yield each batch in `data` with its schema, and leave out those without columns."""
    if isinstance(data, RawBytes):
        yield from ((RawSchema(), batch) for batch in data.batches())
        return
    for item in _batches(data, declared):
        for schema, batch in _typed(item, declared):
            if declared is None:
                yield schema, batch
                continue
            try:
                # `item` still has its tensors.
                cast = declared.cast(item if schema.kind == "arrays" else batch)
            except MismatchError as mismatch:
                difference = mismatch.between("the declared schema", "the batch").difference()
                raise SchemaError(f"{difference}: change the batch, or schema=") from None
            yield from _typed(cast, None)


def _batches(data: Any, declared: Schema | None) -> Iterator[Any]:
    if is_batch(data) or hugging_face.is_dataset(data):
        data = [data]
    elif isinstance(data, str | bytes | np.ndarray) or not isinstance(data, Iterable):
        raise _not_a_batch(data)
    for item in data:
        is_dataset = hugging_face.is_dataset(item)
        for batch in hugging_face.batches(item) if is_dataset else [item]:
            if not isinstance(declared, ArraySchema):
                yield batch
            elif isinstance(batch, Mapping):
                yield arrays_of_lists(batch)
            else:
                yield arrays_of_lists(batch.to_pydict()) if is_dataset else batch


def _typed(item: Any, declared: Schema | None) -> Iterator[Typed]:
    if not is_batch(item):
        raise _not_a_batch(item)
    if isinstance(item, Strings):
        yield LineSchema(), item
    elif isinstance(item, Mapping) and not is_table(item, declared):
        if item:
            yield ArraySchema.of(item)
    else:
        is_dict = isinstance(item, Mapping)
        need_arrow("a dict of lists" if is_dict else f"a batch of type {type(item).__name__}")
        from shuffled.rows.conversion.arrow_tables import record_batches
        from shuffled.rows.schemas.arrow import ArrowSchema

        structs = declared.nested_names if isinstance(declared, ArrowSchema) else ()
        for batch in record_batches(item, structs):
            if batch.num_columns:
                yield ArrowSchema.of(batch), batch


def is_table(columns: Mapping[Any, Any], declared: Schema | None) -> bool:
    """Return whether a dict of columns counts as Arrow data.

    Lists may hold text, nulls and other lists, so they are Arrow data whatever they hold.
    """
    has_lists = any(
        isinstance(column, list | tuple) or type(column).__module__.startswith("pyarrow.")
        for column in columns.values()
    )
    return has_lists or (declared is not None and declared.kind == "arrow")


def _not_a_batch(data: object) -> TypeError:
    return TypeError(
        "a batch is a dict of NumPy arrays, tensors or lists, a table from pyarrow, pandas or "
        f"Polars, or a Hugging Face dataset, not {type(data).__name__}"
    )


def declare_schema(schema: Any) -> Schema:
    if isinstance(schema, Mapping) and not hasattr(schema, "__arrow_c_schema__") and schema:
        return ArraySchema.declared(schema)
    if not hasattr(schema, "__arrow_c_schema__"):
        raise TypeError(f"schema must be a pyarrow.Schema or a dict of dtypes, not {schema!r}")
    need_arrow("an Arrow schema")
    import pyarrow

    from shuffled.rows.schemas.arrow import ArrowSchema

    return ArrowSchema(pyarrow.schema(schema))


def unpack_schema(packed: bytes) -> Schema:
    with decoding("a schema"):
        kind, described = unpack(packed)
        if kind == "arrays":
            return ArraySchema.build(described)
        if kind != "arrow":
            return {"lines": LineSchema, "blocks": RawSchema}[kind]()
        need_arrow("reading rows of Arrow tables")
        from shuffled.rows.schemas.arrow import ArrowSchema

        return ArrowSchema.build(described)
