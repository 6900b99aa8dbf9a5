"""The metadata of Arrow schemas, when rows of several sources are mixed.

This module enforces the rule for metadata: a reader gets only what is true of all rows. Metadata
that the sources share is kept, and the rest is dropped. If two sources give the values of a column
different meanings, they are refused.
"""

import functools
import json
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from shuffled.rows.conversion import arrow_types as kinds
from shuffled.rows.conversion import pandas_metadata
from shuffled.rows.conversion.arrow_types import Path
from shuffled.rows.schemas.schema import MismatchError

_HUGGING_FACE = b"huggingface"
_GEO = b"geo"
_PANDAS = b"pandas"
_EXTENSION = (b"ARROW:extension:name", b"ARROW:extension:metadata")
_LISTS = ("List", "LargeList", "Sequence")  # These features of Hugging Face are lists.
_CLASSES = "the class names"
# The values are GeoParquet's defaults.
_GEO_MEANING = {"encoding": None, "crs": "OGC:CRS84", "edges": "planar", "epoch": None}

# The key is a place in a column, and the aspect that the value describes.
Meanings = dict[tuple[Path, str], Any]


class SourceSchema(NamedTuple):
    """This is the schema of one of the sources whose rows are mixed."""

    fields: pa.Schema
    blank: frozenset[str]  # These columns have no value, so this source has no say about them.


def for_any_rows(fields: pa.Schema) -> pa.Schema:
    """Drop the metadata that describes a source's rows as a whole, which no reader gets."""
    fields = pandas_metadata.without_row_numbers(fields)
    # It is a key of Hugging Face's cache.
    if "fingerprint" in (described := _read(fields, _HUGGING_FACE)):
        fields = _replace(fields, _HUGGING_FACE, _without(described, "fingerprint"))
    if any("bbox" in column for column in _geometries(fields).values()):
        columns = {name: _without(each, "bbox") for name, each in _geometries(fields).items()}
        fields = _replace(fields, _GEO, _read(fields, _GEO) | {"columns": columns})
    return fields


def meanings(source: SourceSchema) -> Meanings:
    """Return what the metadata says that the stored values stand for."""
    found: Meanings = {}
    features, geometries = _features(source.fields), _geometries(source.fields)
    for field in source.fields:
        if (name := field.name) not in source.blank:
            found.update(_extensions(field, (name,)))
            found.update(_feature_meanings(features.get(name), (name,)))
            if name in geometries:
                found.update(_geometry_meanings(geometries[name], (name,)))
    return found


def join_meanings(first: Meanings, second: Meanings) -> Meanings:
    """Join the meanings of two sources. Raise `MismatchError` if they contradict each other."""
    joint = first | second
    for (path, aspect), mine in first.items():
        if mine == (theirs := joint[path, aspect]):
            continue
        if aspect == _CLASSES:
            shared = next(
                (n for n, pair in enumerate(zip(mine, theirs, strict=False)) if pair[0] != pair[1]),
                None,
            )
            if shared is None:  # one list goes on where the other ends
                joint[path, aspect] = max(mine, theirs, key=len)
                continue
            subject, mine, theirs = f"class {shared}", mine[shared], theirs[shared]
        else:
            subject = aspect
        shown = reprlib.Repr()
        shown.maxstring = shown.maxother = 200
        raise MismatchError(
            f"{subject} of column {'.'.join(filter(None, path))!r} is",
            shown.repr(mine),
            shown.repr(theirs),
            advice="convert the values so that they mean the same everywhere",
        )
    return joint


def merge(
    first: SourceSchema, second: SourceSchema, merged: pa.Schema, joint: Meanings
) -> pa.Schema:
    """Give `merged` the metadata that is true of the rows of both sources."""
    shared = _shared([first.fields.metadata, second.fields.metadata])
    merged = merged.with_metadata(shared)
    if _HUGGING_FACE not in shared and (features := _merge_features(first, second, merged, joint)):
        merged = _replace(merged, _HUGGING_FACE, {"info": {"features": features}})
    if _GEO not in shared and (geo := _merge_geo(first, second, merged)):
        merged = _replace(merged, _GEO, geo)
    merged = pandas_metadata.merge(first.fields, second.fields, merged)
    return _with_nullable_integers(merged, first.blank ^ second.blank)


def _with_nullable_integers(fields: pa.Schema, with_nulls: frozenset[str]) -> pa.Schema:
    """Give a nullable dtype to integers that nulls have joined, or pandas would round them."""

    def nullable(entry: dict[str, Any]) -> dict[str, Any]:
        name, dtype = entry.get("field_name"), str(entry.get("numpy_type"))
        if name not in with_nulls or not pa.types.is_integer(kind := fields.field(name).type):
            return entry
        if dtype.endswith("[pyarrow]"):
            return entry
        dtype = str(kind).replace("uint", "UInt").replace("int", "Int")
        return entry | {"pandas_type": str(kind), "numpy_type": dtype}

    if not (with_nulls and "columns" in (described := _read(fields, _PANDAS))):
        return fields
    entries = list(map(nullable, described["columns"]))
    return _replace(fields, _PANDAS, described | {"columns": entries})


def merge_field(merged: pa.Field, sources: Sequence[pa.Field]) -> pa.Field:
    """Give `merged` the metadata that its sources share, at every depth."""
    sources = [field for field in sources if not pa.types.is_null(field.type)] or sources
    if all(field.equals(merged, check_metadata=True) for field in sources):
        return merged
    kind = merged.type
    if pa.types.is_struct(kind):
        children = [
            [field.type.field(at) for at in kinds.field_places(field.type, kind) or ()]
            for field in sources
        ]
        kind = pa.struct([merge_field(f, each) for f, *each in zip(kind, *children, strict=True)])
    elif kinds.is_list(kind):
        items = [kinds.item_field(field.type) for field in sources]
        kind = kinds.with_items(kind, merge_field(kinds.item_field(kind), items))
    shared = _shared([field.metadata for field in sources])
    return pa.field(merged.name, kind, merged.nullable, shared or None)


def _shared(sources: Sequence[Mapping[Any, Any] | None]) -> dict[Any, Any]:
    first, *others = (each or {} for each in sources)
    return {k: v for k, v in first.items() if all(k in each and each[k] == v for each in others)}


def _speakers(name: str, first: SourceSchema, second: SourceSchema) -> list[pa.Schema]:
    return [each.fields for each in (first, second) if name not in each.blank] or [first.fields]


def _read(fields: pa.Schema, key: bytes) -> dict[str, Any]:
    return _parse((fields.metadata or {}).get(key, b"{}"))


@functools.lru_cache(maxsize=16)
def _parse(text: bytes) -> dict[str, Any]:
    try:
        return _dict(json.loads(text))
    except (ValueError, RecursionError):
        return {}


def _dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _without(described: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in described.items() if key not in keys}


def _replace(fields: pa.Schema, key: bytes, described: dict[str, Any]) -> pa.Schema:
    return fields.with_metadata({**(fields.metadata or {}), key: json.dumps(described)})


def _extensions(field: pa.Field, path: Path) -> Iterator[tuple[tuple[Path, str], Any]]:
    """Yield the extension types that this process has not registered, which are only metadata."""
    if _EXTENSION[0] in (metadata := field.metadata or {}):
        described = b" ".join(metadata.get(key, b"") for key in _EXTENSION)
        yield (path, "the extension type"), described.decode(errors="backslashreplace").strip()
    if pa.types.is_struct(field.type):
        for child in field.type:
            yield from _extensions(child, (*path, child.name))
    elif kinds.is_list(field.type):
        yield from _extensions(kinds.item_field(field.type), (*path, ""))


def _features(fields: pa.Schema) -> dict[str, Any]:
    return _dict(_dict(_read(fields, _HUGGING_FACE).get("info")).get("features"))


def _feature_meanings(feature: Any, path: Path) -> Iterator[tuple[tuple[Path, str], Any]]:
    """Yield what a feature of Hugging Face says about its values.

    Lists leave no mark in the path, as releases of Hugging Face nest them differently.
    """
    kind = _dict(feature).get("_type")
    if isinstance(feature, list):
        for item in feature:
            yield from _feature_meanings(item, path)
    elif not isinstance(kind, str):
        for name, child in _dict(feature).items():
            yield from _feature_meanings(child, (*path, name))
    elif kind in _LISTS:
        yield from _feature_meanings(feature.get("feature"), path)
    elif kind != "Value":
        yield (path, "the feature"), kind
        if isinstance(feature.get("names"), list):
            yield (path, _CLASSES), feature["names"]
        if feature.get("sampling_rate"):
            yield (path, "the sampling rate"), feature["sampling_rate"]


def _merge_features(
    first: SourceSchema, second: SourceSchema, merged: pa.Schema, joint: Meanings
) -> dict[str, Any]:
    """Merge the features of Hugging Face.

    A column keeps a feature that fits its type and says what every source says about it.
    """
    features: dict[str, Any] = {}
    for field in merged:
        speakers = _speakers(name := field.name, first, second)
        described = [_features(fields).get(name) for fields in speakers]
        said = [dict(_feature_meanings(feature, (name,))) for feature in described]
        if None in described or said[0].keys() != said[-1].keys():
            continue
        for fields, feature, meaning in zip(speakers, described, said, strict=True):
            is_complete = all(joint.get(key, value) == value for key, value in meaning.items())
            fits = kinds.stored_type(fields.field(name).type) == kinds.stored_type(field.type)
            if is_complete and fits:
                features.setdefault(name, feature)
    return features


def _geometries(fields: pa.Schema) -> dict[str, dict[str, Any]]:
    return {name: _dict(each) for name, each in _dict(_read(fields, _GEO).get("columns")).items()}


def _geometry_meanings(
    column: dict[str, Any], path: Path
) -> Iterator[tuple[tuple[Path, str], Any]]:
    for key, default in _GEO_MEANING.items():
        value = column.get(key, default)
        if named := _dict(_dict(value).get("id")):  # the rest varies with the release of PROJ
            value = f"{named.get('authority')}:{named.get('code')}"
        # GeoParquet puts the longitude first in either.
        yield (path, f"the {key}"), default if value == "EPSG:4326" else value


def _merge_geo(
    first: SourceSchema, second: SourceSchema, merged: pa.Schema
) -> dict[str, Any] | None:
    columns = {}
    for name in merged.names:
        described = [_geometries(each).get(name, {}) for each in _speakers(name, first, second)]
        if all(described):
            listed = [each.get("geometry_types") for each in described]
            is_known = all(each and isinstance(each, list) for each in listed)
            shapes = {str(shape) for each in listed for shape in each or ()} if is_known else ()
            meaning = {key: value for key, value in described[0].items() if key in _GEO_MEANING}
            columns[name] = _shared(described) | meaning | {"geometry_types": sorted(shapes)}
    if not columns:
        return None
    both = [geo for each in (first, second) if (geo := _read(each.fields, _GEO))]
    primary = str(both[0].get("primary_column"))
    return _shared(both) | {
        "version": max(str(geo.get("version")) for geo in both),
        "primary_column": primary if primary in columns else next(iter(columns)),
        "columns": columns,
    }
