"""A reader gets only metadata that is true of all rows."""

import itertools
import json

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from shuffled import SchemaError
from tests.rows.support import through

ROUTES = [lambda *tables: through(*tables), lambda *tables: through(list(tables))]


def noted(values=(0, 1), **metadata):
    metadata = {key: json.dumps(value) for key, value in metadata.items()}
    return pa.table({"v": values}, metadata=metadata or None)


def note(table, key):
    return json.loads((table.schema.metadata or {}).get(key.encode(), "null"))


def featured(feature, values=(0, 1), **more):
    return noted(values, huggingface={"info": {"features": {"v": feature}}, **more})


def classes(*names):
    return {"names": list(names), "_type": "ClassLabel"}


@pytest.mark.parametrize("route", ROUTES)
def test_only_what_all_sources_share_is_kept(route):
    tables = [noted(license="mit", rows=2), noted(license="mit", rows=3), noted(license="mit", a=1)]
    for order in itertools.permutations(tables):
        assert route(*order).schema.metadata == {b"license": b'"mit"'}
    assert not route(noted(), tables[0], tables[0]).schema.metadata


def test_a_map_without_rows_has_no_say():
    result = through(noted(pa.array([], pa.int64()), source="a"), noted(source="b"))
    assert note(result, "source") == "b"


def test_the_rule_holds_for_fields_at_any_depth():
    def table(most):
        inner = pa.field("n", pa.int64(), metadata={"unit": "m", "max": most})
        field = pa.field("v", pa.list_(pa.struct([inner])), metadata=inner.metadata)
        return pa.table([[[{"n": 1}]]], schema=pa.schema([field]))

    field = through(table("1"), table("2")).schema.field("v")
    assert field.metadata == field.type.value_type.field("n").metadata == {b"unit": b"m"}


@pytest.mark.parametrize("route", ROUTES)
def test_class_labels_that_differ_are_refused(route):
    first, second = featured(classes("cat", "dog")), featured(classes("dog", "cat"))
    for tables in ([first, second], [first, noted(), second]):
        with pytest.raises(SchemaError, match="class 0 of column 'v' is 'cat' in .* but 'dog' in"):
            route(*tables)


def test_class_labels_are_compared_inside_lists_and_with_a_declared_schema():
    first, second = (
        featured({"feature": {"tag": classes(*names)}, "_type": kind}, [[{"tag": 0}]])
        for names, kind in (("ab", "List"), ("ac", "LargeList"))
    )
    with pytest.raises(SchemaError, match="class 1 of column 'v.tag' is 'b' in map 0 but 'c'"):
        through(first, second)
    with pytest.raises(SchemaError, match="'b' in the declared schema but 'c' in the batch"):
        through(second, schema=first.schema)


def test_class_labels_stay_if_they_name_the_values_of_every_map():
    short, long = featured(classes("a", "b"), fingerprint="1"), featured(classes("a", "b", "c"))
    blank = featured({"dtype": "null", "_type": "Value"}, [None])
    for order in itertools.permutations([short, long, blank]):
        assert note(through(*order), "huggingface") == note(long, "huggingface")
    assert note(through(long, noted()), "huggingface") is None


def test_a_feature_follows_the_wider_type():
    narrow, wide = (
        featured({"dtype": dtype, "_type": "Value"}, pa.array([1], dtype))
        for dtype in ("int8", "int64")
    )
    for result in (through(narrow, wide), through(wide, narrow)):
        assert note(result, "huggingface") == note(wide, "huggingface")


def geometries(**column):
    geo = {
        "version": "1.1.0",
        "primary_column": "v",
        "columns": {"v": {"encoding": "WKB", **column}},
    }
    return noted([b"shape"], geo=geo)


def test_what_describes_one_source_as_a_whole_is_dropped_even_from_a_single_map():
    cached = featured(classes("a", "b"), fingerprint="1")
    assert "fingerprint" not in note(through(cached), "huggingface")
    assert note(through(geometries(bbox=[0, 0, 1, 1])), "geo") == note(geometries(), "geo")


def test_geometries_need_one_coordinate_system():
    degrees, metres = ({"id": {"authority": "EPSG", "code": code}} for code in (4326, 3857))
    points = geometries(geometry_types=["Point"], bbox=[0, 0, 1, 1])
    result = through(points, geometries(geometry_types=["Polygon"], crs=degrees))
    assert note(result, "geo") == note(geometries(geometry_types=["Point", "Polygon"]), "geo")
    with pytest.raises(SchemaError, match="the crs of column 'v' .* but 'EPSG:3857' in map 1"):
        through(points, geometries(crs=metres))


def test_extension_types_that_nobody_registered_must_agree():
    def table(unit):
        metadata = {"ARROW:extension:name": "lab.length", "ARROW:extension:metadata": unit}
        return pa.table([[1]], schema=pa.schema([pa.field("v", pa.int64(), metadata=metadata)]))

    assert through(table("m"), table("m")).schema.equals(table("m").schema, check_metadata=True)
    with pytest.raises(SchemaError, match="column 'v' is 'lab.length m' in map 0"):
        through(table("m"), table("ft"))


def test_polars_reads_the_values_of_enums_that_differ():
    maps = [pl.DataFrame({"v": pl.Series([name], dtype=pl.Enum([name]))}) for name in "ab"]
    assert pl.DataFrame(through(*maps))["v"].to_list() == ["a", "b"]


def test_the_attributes_of_a_frame_stay_only_if_all_have_them():
    frames = [pd.DataFrame({"v": [1]}) for _ in range(3)]
    for frame, source in zip(frames, "aab", strict=True):
        frame.attrs["source"] = source
    assert through(*frames[:2]).to_pandas().attrs == pa.table(frames[0]).to_pandas().attrs
    assert through(*frames).to_pandas().attrs == {}
    assert through(frames[0], pa.table({"v": [1]})).to_pandas().attrs == {}


def test_nullable_integers_that_widen_stay_exact_for_pandas():
    narrow, wide = (
        pd.DataFrame({"v": pd.array([1, None], "Int8")}),
        pd.DataFrame({"v": [2**60 + 1]}),
    )
    for result in (through(narrow, wide), through(wide, narrow)):
        assert int(result.to_pandas()["v"].max()) == 2**60 + 1


@pytest.mark.parametrize("text", ["", "[]", '{"info": 1, "columns": {"v": 1}}', "\xff{"])
def test_metadata_that_cannot_be_parsed_is_treated_like_any_other(text):
    odd = pa.table({"v": [1]}, metadata={"huggingface": text, "geo": text})
    assert through(odd, odd).schema.metadata == odd.schema.metadata
    assert not through(odd, featured(classes("a", "b"))).schema.metadata


@pytest.mark.parametrize("route", ROUTES)
def test_the_work_for_categories_grows_with_their_number(route, monkeypatch):
    unique, hashed = pc.unique, []
    monkeypatch.setattr(pc, "unique", lambda values: hashed.append(len(values)) or unique(values))
    names = [[f"{source}-{n}" for n in range(20)] for source in range(200)]
    result = route(*(pa.table({"v": pa.array(each).dictionary_encode()}) for each in names))
    assert result["v"].chunk(0).dictionary.to_pylist() == [name for each in names for name in each]
    assert sum(hashed) < 8 * len(result)
