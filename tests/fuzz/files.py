"""Targets for the parsers of input files. Their refusals become `ShuffledError`s here."""

import contextlib
import csv
import io
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shuffled import ShuffledError
from shuffled.file_job import columns
from shuffled.sources.formats import delimited, ipc, jsonl, lines, npy, parquet_footer, webdataset
from shuffled.sources.formats.format import NotNumbersError, count_rows
from shuffled.sources.storage import File
from tests.file_job.support import tar


@contextlib.contextmanager
def _refusals():
    try:
        yield
    except ValueError as error:
        if type(error) is not ValueError:  # a library's, which would not name the file
            raise
        raise ShuffledError(str(error)) from None


def _read(format, data, column=None):
    """As `--sort` would. Returns the batches."""
    with tempfile.NamedTemporaryFile() as stream, _refusals():
        Path(stream.name).write_bytes(data)
        file = File(stream.name, len(data), keys=(("key", 1),))
        format.agree(splits := format.splits(file, 256))
        batches = [batch for split in splits for batch in format.read(split)]
        for batch in filter(count_rows, batches if column else ()):
            format.check_column(splits[0], column, "--sort")
            [values] = format.values(batch, [column], file)
            with contextlib.suppress(NotNumbersError):
                values = format.as_numbers(values, column)
            assert len(columns.sort_keys([values]).lengths) == count_rows(batch)
        return batches


def text(data):
    _read(lines.Lines(".txt"), data, "line")


def records(data):
    """Python's parser must find as many records in what was read."""
    batches = _read(format := delimited.Csv(".csv"), data, "a")
    read = b"".join(batch.data.tobytes() for batch in batches).decode("latin-1")
    found = csv.reader(io.StringIO(read, newline=""), delimiter=format.dialect.separator)
    assert len(list(found)) == sum(map(count_rows, batches))


def footer(data):
    with _refusals():
        whole = io.BytesIO(data + len(data).to_bytes(4, "little") + b"PAR1")
        found = parquet_footer.annotations(whole)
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
_ARRAY = np.zeros(3, [("a", "i2"), ("b", "U1", (2,))])

TARGETS = {
    "lines": (text, [b"\xef\xbb\xbfa\r\n \n\nb"]),
    "jsonl": (lambda d: _read(jsonl.JsonLines(""), d, "a"), [b'{"a": 1}\n{"a": [2.5, "x"]}\n']),
    "csv": (
        records,
        [b'a,b\r\n1,"x\n,""y"" and so on, and on"\n,\n', b'sep=;\na;b\n1,5;"2, 3, 4 and so on"\n'],
    ),
    "npy": (lambda d: _read(npy.Npy(""), d), [_written(lambda sink: np.save(sink, _ARRAY))]),
    "tar": (lambda d: _read(webdataset.WebDataset(""), d, "x"), [tar([("é.x", b"1")])[:3072]]),
    "footer": (footer, [_FOOTER[:90]]),
    "codec": (codec, [_written(_stream)]),
}
