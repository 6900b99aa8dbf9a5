"""What pandas writes into an Arrow schema's metadata: its dtypes, and its index."""

import json
from typing import Any

import numpy as np
import pyarrow as pa

_KEY = b"pandas"


def _notes(fields: pa.Schema) -> dict[str, Any]:
    try:
        notes = json.loads((fields.metadata or {}).get(_KEY, b"{}"))
    except ValueError:
        return {}
    return notes if isinstance(notes, dict) else {}


def _with_notes(fields: pa.Schema, notes: dict[str, Any]) -> pa.Schema:
    return fields.with_metadata({**(fields.metadata or {}), _KEY: json.dumps(notes)})


def _range_index(fields: pa.Schema) -> dict[str, Any] | None:
    """An index of evenly spaced integers is not a column, but only a note."""
    indexes = _notes(fields).get("index_columns", ())
    return next((index for index in indexes if isinstance(index, dict)), None)


def named_range(fields: pa.Schema) -> range | None:
    """The values of an index that has a name, and so is data, but no column."""
    index = _range_index(fields)
    if index is None or index["name"] is None or str(index["name"]) in fields.names:
        return None
    return range(index["start"], index["stop"], index["step"])


def spell_out_index(batch: Any, first_row: int) -> Any:
    """A table or a record batch with its `named_range`, if it has one, as a column."""
    index, values = _range_index(batch.schema), named_range(batch.schema)
    if index is None or values is None:
        return batch
    name, notes = str(index["name"]), _notes(batch.schema)
    column = (first_row + np.arange(batch.num_rows)) * values.step + values.start
    entry = {"name": name, "field_name": name, "pandas_type": "int64", "numpy_type": "int64"}
    notes["columns"], notes["index_columns"] = (
        [*notes["columns"], entry | {"metadata": None}],
        [name],
    )
    batch = batch.append_column(name, pa.array(column))
    return batch.replace_schema_metadata(_with_notes(batch.schema, notes).metadata)


def without_row_numbers(fields: pa.Schema) -> pa.Schema:
    """Such a note would number shuffled rows wrongly."""
    if _range_index(fields) is None:
        return fields
    return _with_notes(fields, _notes(fields) | {"index_columns": []})


def merge(first: pa.Schema, second: pa.Schema, merged: pa.Schema) -> pa.Schema:
    """`merged` with metadata. A note on a column is right only for the type that it came with."""
    merged = merged.with_metadata(first.metadata or second.metadata or {})
    if not (notes := _notes(first) or _notes(second)):
        return merged
    entries: dict[str, Any] = {}
    for source in (first, second):
        for entry in _notes(source).get("columns", ()):
            if (name := entry.get("field_name")) not in merged.names:
                continue
            entries.setdefault(name, entry | {"numpy_type": "object"})
            fits = source.field(name).type == merged.field(name).type
            is_nullable = str(entry["numpy_type"]).istitle() or "UInt" in str(entry["numpy_type"])
            if fits and (is_nullable or entries[name]["numpy_type"] == "object"):
                entries[name] = entry
    return _with_notes(merged, notes | {"columns": list(entries.values())})
