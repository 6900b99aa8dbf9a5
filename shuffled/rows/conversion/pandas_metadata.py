"""What pandas writes into an Arrow schema's metadata: its dtypes, and its index."""

import json
from collections.abc import Container
from typing import Any

import numpy as np
import pyarrow as pa

_KEY = b"pandas"
_NO_DTYPE = {"pandas_type": "object", "numpy_type": "object", "metadata": None}


def _read(fields: pa.Schema) -> dict[str, Any]:
    if (text := (fields.metadata or {}).get(_KEY)) is None:
        return {}
    try:
        metadata = json.loads(text)
    except ValueError:
        return {}
    return metadata if isinstance(metadata, dict) else {}


def _replace(fields: pa.Schema, metadata: dict[str, Any]) -> pa.Schema:
    return fields.with_metadata({**(fields.metadata or {}), _KEY: json.dumps(metadata)})


def _range_index(fields: pa.Schema) -> dict[str, Any] | None:
    """Find an index of evenly spaced integers, which is only metadata and not a column."""
    indexes = _read(fields).get("index_columns", ())
    return next((index for index in indexes if isinstance(index, dict)), None)


def named_range(fields: pa.Schema) -> range | None:
    """Return the values of an index that has a name, and so is data, but is not a column."""
    index = _range_index(fields)
    if index is None or index["name"] is None or str(index["name"]) in fields.names:
        return None
    return range(index["start"], index["stop"], index["step"])


def spell_out_index(batch: Any, first_row: int) -> Any:
    """Add the `named_range` of a table or a record batch as a column, if it has one."""
    if (values := named_range(batch.schema)) is None or not (index := _range_index(batch.schema)):
        return batch
    name, metadata = str(index["name"]), _read(batch.schema)
    column = (first_row + np.arange(batch.num_rows)) * values.step + values.start
    entry = {"name": name, "field_name": name, "pandas_type": "int64", "numpy_type": "int64"}
    metadata["columns"], metadata["index_columns"] = (
        [*metadata["columns"], entry | {"metadata": None}],
        [name],
    )
    batch = batch.append_column(name, pa.array(column))
    return batch.replace_schema_metadata(_replace(batch.schema, metadata).metadata)


def without_row_numbers(fields: pa.Schema) -> pa.Schema:
    """Drop an index of evenly spaced integers, which would number shuffled rows wrongly."""
    if _range_index(fields) is None:
        return fields
    return _replace(fields, _read(fields) | {"index_columns": []})


def without_dtypes(table: pa.Table, names: Container[str]) -> pa.Table:
    """Drop pandas' dtypes for some columns, so that the caller can choose them.

    pyarrow 18 would fail to parse nested ones.
    """
    if "columns" not in (metadata := _read(table.schema)):
        return table
    entries = [e | _NO_DTYPE if e.get("field_name") in names else e for e in metadata["columns"]]
    fields = _replace(table.schema, metadata | {"columns": entries})
    return table.replace_schema_metadata(fields.metadata)


def merge(first: pa.Schema, second: pa.Schema, merged: pa.Schema) -> pa.Schema:
    """Add pandas' metadata to `merged`.

    A column's entry is right only for the type it came with.
    """
    mine, theirs = _read(first), _read(second)
    if not (mine or theirs):
        return merged
    entries: dict[str, Any] = {}
    for source, described in ((first, mine), (second, theirs)):
        for entry in described.get("columns", ()):
            if merged.get_field_index(name := str(entry.get("field_name"))) < 0:
                continue
            kind, dtype = merged.field(name).type, str(entry["numpy_type"])
            is_nullable = dtype.istitle() or "UInt" in dtype
            entries.setdefault(name, entry | _NO_DTYPE)
            if source.field(name).type == kind:
                if is_nullable or entries[name]["numpy_type"] == "object":
                    entries[name] = entry
            # Otherwise a null would turn them into floats.
            elif is_nullable and pa.types.is_integer(kind):
                wider = str(kind).replace("uint", "UInt").replace("int", "Int")
                entries[name] = entry | {"pandas_type": str(kind), "numpy_type": wider}
    # A source that pandas did not write has the same columns, but not the attributes of a frame.
    layout = {key: value for key, value in (mine or theirs).items() if key != "attributes"}
    shared = {key: value for key, value in mine.items() if theirs.get(key) == value}
    metadata = {
        "index_columns": [],
        "column_indexes": [],
        **(shared if mine and theirs else layout),
    }
    return _replace(merged, metadata | {"columns": list(entries.values())})
