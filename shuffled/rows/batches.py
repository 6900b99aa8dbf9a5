"""From what a user passes to batches with schemas. pyarrow is imported only when it is met."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np

from shuffled.rows.arrays import ArraySchema
from shuffled.rows.schema import Batch, MismatchError, Schema, decoding, need_arrow, unpack
from shuffled.rows.strings import BlockSchema, LineSchema, Strings

Typed = tuple[Schema, Batch]


def is_batch(data: object) -> bool:
    return isinstance(data, Mapping | Strings) or hasattr(data, "__arrow_c_stream__")


def can_replay(data: object) -> bool:
    """Whether going through `data` a second time is sure to give the same batches."""
    if isinstance(data, list | tuple):
        return all(map(can_replay, data))
    return is_batch(data) and isinstance(data, Sized | Strings)


def typed_batches(data: Any, declared: Schema | None = None) -> Iterator[Typed]:
    """The batches in a batch or an iterable of them. Those without columns are left out."""
    if is_batch(data):
        data = [data]
    elif isinstance(data, str | bytes | np.ndarray) or not isinstance(data, Iterable):
        raise _not_a_batch(data)
    for item in data:
        for schema, batch in _typed(item, declared is not None and declared.kind == "arrow"):
            if declared is None:
                yield schema, batch
                continue
            try:
                cast = declared.cast(item if schema.kind == "arrays" else batch)  # with its tensors
            except MismatchError as mismatch:
                raise mismatch.between("the declared schema", "the batch") from None
            yield from _typed(cast, as_arrow=False)


def _typed(item: Any, as_arrow: bool) -> Iterator[Typed]:
    if not is_batch(item):
        raise _not_a_batch(item)
    if isinstance(item, Strings):
        yield LineSchema(), item
    elif isinstance(item, Mapping) and not as_arrow:
        if item:
            yield ArraySchema.of(item)
    else:
        need_arrow(f"a batch of type {type(item).__name__}")
        import pyarrow

        from shuffled.rows.arrow import ArrowSchema
        from shuffled.rows.arrow_tables import record_batches

        table = pyarrow.table(dict(item)) if isinstance(item, Mapping) else item
        for batch in record_batches(table):
            if batch.num_columns:
                yield ArrowSchema.of(batch), batch


def _not_a_batch(data: object) -> TypeError:
    return TypeError(
        "a batch is a dict of NumPy arrays or tensors, or a table from pyarrow, pandas or Polars, "
        f"not {type(data).__name__}"
    )


def declare_schema(schema: Any) -> Schema:
    if isinstance(schema, Mapping) and not hasattr(schema, "__arrow_c_schema__") and schema:
        return ArraySchema.declared(schema)
    if not hasattr(schema, "__arrow_c_schema__"):
        raise TypeError(f"schema must be a pyarrow.Schema or a dict of dtypes, not {schema!r}")
    need_arrow("an Arrow schema")
    import pyarrow

    from shuffled.rows.arrow import ArrowSchema

    return ArrowSchema(pyarrow.schema(schema))


def unpack_schema(packed: bytes) -> Schema:
    with decoding("a schema"):
        kind, described = unpack(packed)
        if kind == "arrays":
            return ArraySchema.build(described)
        if kind != "arrow":
            return {"lines": LineSchema, "blocks": BlockSchema}[kind]()
        need_arrow("reading rows of Arrow tables")
        from shuffled.rows.arrow import ArrowSchema

        return ArrowSchema.build(described)
