"""Targets for the parsers of input files. Their refusals become `ShuffledError`s here."""

import contextlib
import csv
import functools
import io
import json
import math
import re
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shuffled import ShuffledError
from shuffled.file_job import columns
from shuffled.sources import inputs
from shuffled.sources.formats import ipc, parquet_footer, streams
from shuffled.sources.formats import tar as tar_files
from shuffled.sources.formats.format import Context, count_rows
from shuffled.sources.storage import File
from tests.file_job.support import tar

_MOST_KEYS = 4  # So many columns of a file are also read as keys.


@contextlib.contextmanager
def _refusals():
    try:
        yield
    except ValueError as error:
        if type(error) is not ValueError:  # A library's error would not name the file.
            raise
        raise ShuffledError(str(error)) from None


@contextlib.contextmanager
def _read(name, data, keys=()):
    """Yield the format of a file with these bytes, its batches with rows, and their columns."""
    with tempfile.NamedTemporaryFile() as stream, _refusals():
        Path(stream.name).write_bytes(data)
        file, format = File(stream.name, len(data), keys=keys), inputs.new_format(name, Context())
        format.agree(splits := format.splits(file, 256))
        batches = [batch for split in splits for batch in format.read(split) if count_rows(batch)]
        yield format, batches, [format.columns(batch, file) for batch in batches]


def _scan(parts, wanted, *, as_keys=False):
    types = {}
    for part in parts:
        types = part.scan(types, wanted, as_keys=as_keys)
    return types


def _tables(batches, parts):
    """Read all columns as `--to` would, and the first ones as `--sort` and `--by` would."""
    types = _scan(parts, None)
    tables = [part.table(None, types) for part in parts]
    for name in tables[0].column_names[:_MOST_KEYS] if tables else ():
        key_types = _scan(parts, [name], as_keys=True)
        for batch, part in zip(batches, parts, strict=True):
            with contextlib.suppress(ShuffledError), _refusals():  # Not every type is a key.
                values = part.key(name, key_types)
                assert len(columns.sort_keys([values]).lengths) == count_rows(batch)
                assert len(columns.words(values)) == count_rows(batch)
    for batch, table in zip(batches, tables, strict=True):
        table.validate(full=True)
        assert len(table) == count_rows(batch)
    return tables


def _any_file(name, data):
    with _read(name, data, keys=(("key", 1),)) as (_, batches, parts):
        return _tables(batches, parts)


def _equals(found, expected):
    """Tell whether two values of JSON are equal. An integer may have become a float."""
    if isinstance(expected, dict):
        return found.keys() == expected.keys() and all(
            _equals(found[k], expected[k]) for k in found
        )
    if isinstance(expected, list):
        return all(_equals(a, b) for a, b in zip(found, expected, strict=True))
    is_alike = isinstance(found, bool) == isinstance(expected, bool)
    return is_alike and (found == expected or (math.isnan(found) and math.isnan(expected)))


def _without_twins(pairs):
    found = dict(pairs)
    assert len(found) == len(pairs)
    return found


def json_lines(data):
    """Python must take every line that is read, and find the same values."""
    with _read("jsonl", data) as (_, batches, parts):
        lines = [line.decode() for batch in batches for line in streams.separate(batch)]
        with contextlib.suppress(RecursionError):  # The comparison takes more frames than parsing.
            rows = [json.loads(x, strict=False, object_pairs_hook=_without_twins) for x in lines]
            for table in _tables(batches, parts):
                some, rows = rows[: len(table)], rows[len(table) :]
                assert all(row.keys() <= set(table.column_names) for row in some)
                for name, column in zip(table.column_names, table.columns, strict=True):
                    assert _equals(column.to_pylist(), [row.get(name) for row in some])
    _any_file("jsonl", data)


def members(data):
    """Whatever the quick reader of headers accepts, `tarfile` must read alike."""
    for at in range(0, len(data := bytearray(data)) - 511, 512):
        if data[at + 257 : at + 262] == b"ustar":  # A sound checksum lets other changes through.
            data[at + 148 : at + 156] = b" " * 8
            data[at + 148 : at + 155] = b"%06o\0" % sum(data[at : at + 512])
    data = bytes(data)
    if usual := tar_files._usual_members(lambda at, size: data[at : at + size]):
        found = [(m.name, m.offset, m.offset_data, m.size_bytes) for m in usual[0]]
        infos = (info for info in tarfile.TarFile(fileobj=io.BytesIO(data)) if not info.isdir())
        assert found == [(i.name, i.offset, i.offset_data, i.size) for i in infos]
    _any_file("webdataset", data)


def _archive(name, mtime=0):
    (member := tarfile.TarInfo(name)).mtime = mtime
    data = tar([(member, b"1"), ("b.x", b"")])
    return data[: data.rindex(b"b.x") + 1536]


def records(data):
    """Python must find the same records in what was read, and the same texts and numbers."""
    with _read("csv", data) as (format, batches, parts):
        dialect = format.dialect
        quoting = csv.QUOTE_MINIMAL if dialect.quotes else csv.QUOTE_NONE
        for batch, table in zip(batches, _tables(batches, parts), strict=True):
            text = batch.data.tobytes().decode()
            lines = io.StringIO(text, newline="")
            rows = list(csv.reader(lines, delimiter=dialect.separator, quoting=quoting))
            assert [len(row) for row in rows] == [len(dialect.names)] * len(table)
            if '" ' in text:  # Python keeps the spaces behind a quoted cell.
                continue
            for name, column in zip(table.column_names, table.columns, strict=True):
                _check_cells(column, [row[dialect.names.index(name)] for row in rows])
    _any_file("csv", data)


def _check_cells(column, cells):
    if pa.types.is_string(column.type):
        assert column.to_pylist() == [cell or None for cell in cells]
    elif pa.types.is_integer(column.type):
        digits = (re.sub(r"[^-\d]", "", cell) for cell in cells)
        assert column.to_pylist() == [int(each) if each else None for each in digits]
    elif pa.types.is_floating(column.type):
        for found, cell in zip(column.to_pylist(), cells, strict=True):
            if re.search(r"\d", cell):
                readings = cell.replace(",", ""), cell.replace(".", "").replace(",", ".")
                assert any(found == float(each) for each in readings if each.count(".") < 2)


def footer(data):
    with _refusals():
        whole = io.BytesIO(data + len(data).to_bytes(4, "little") + b"PAR1")
        found = parquet_footer.elements(whole).annotations
        parquet_footer.common([("a", found), ("b", found)])


def codec(data):
    with contextlib.suppress(ShuffledError), _refusals():
        ipc.read_codec(pa.BufferReader(data), is_stream=False)
    with _refusals():
        ipc.read_codec(pa.BufferReader(data), is_stream=True)


def _written(write):
    write(sink := io.BytesIO())
    return sink.getvalue()


def _stream(sink):
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_stream(sink, _TABLE.schema, options=options) as writer:
        writer.write_table(_TABLE)


_TABLE = pa.table({"t": pa.array([[1]], pa.list_(pa.time32("ms")))})
_PARQUET = _written(lambda sink: pq.write_table(_TABLE, sink, store_schema=False))
_FOOTER = _PARQUET[-8 - int.from_bytes(_PARQUET[-8:-4], "little") : -8]
_NPY = _written(lambda sink: np.save(sink, np.zeros(3, [("a", "i2"), ("b", "U1", (2,))])))
_JSON_LINES = [
    b'{"a": 1}\n{"a": [2.5, "x"]}\n',
    b'{"a": {"b": [1, null], "c": "\\u00e9\\ud83d\\ude00"}, "t": "2020-01-02T03:04:05Z"}\n'
    b'{"a": {"b": [NaN], "c": ""}, "n": 9223372036854775808, "f": true}\n',
]
_CSV = [
    b'a,b\r\n1,"x\n,""y"" and so on, and on"\n,\n',
    b'sep=;\na;b\n1,5;"2, 3, 4 and so on"\n',
    b'a,b,c,d\n-7,2.5e3,2020-01-02 03:04:05.6+01:00,true\nNA,"1,234.5",5 May 2021 1:00 PM Z,\n',
]

TARGETS = {
    "lines": (functools.partial(_any_file, "text"), [b"\xef\xbb\xbfa\r\n \n\nb"]),
    "jsonl": (json_lines, _JSON_LINES),
    "csv": (records, _CSV),
    "npy": (functools.partial(_any_file, "npy"), [_NPY]),
    "tar": (members, [_archive("é.x"), _archive("a.x"), _archive("a.x", mtime=0.5)]),
    "footer": (footer, [_FOOTER[:90]]),
    "codec": (codec, [_written(_stream)]),
}
