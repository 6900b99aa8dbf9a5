"""Writes inputs under `in/`, and reads outputs back with other code than the product's."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

PACKERS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}
_UNPACKERS = {
    ".gz": gzip.decompress,
    ".bz2": bz2.decompress,
    ".xz": lzma.decompress,
    ".zst": lambda data: pa.input_stream(pa.py_buffer(data), "zstd").read(),
}
SUFFIXES = ["parquet", "arrow", "npy", "jsonl", "csv", "tar"]  # of the formats that have columns


def put(name, content, **options):
    """Bytes or text, compressed as the name says, or a table in the format of the name."""
    (path := Path("in", name)).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str | bytes):
        data = content.encode() if isinstance(content, str) else content
        path.write_bytes(PACKERS.get(path.suffix, bytes)(data))
    elif path.suffix == ".parquet":
        pq.write_table(content, path, **options)
    else:
        new = pa.ipc.new_stream if options.pop("stream", False) else pa.ipc.new_file
        with new(str(path), content.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(content, 100)
    return path


def tar(members):
    """From pairs of a name or a header, and the content."""
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name) if isinstance(name, str) else name
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return data.getvalue()


def members_of(path):
    with tarfile.open(fileobj=io.BytesIO(content_of(path))) as archive:
        return [(member.name, archive.extractfile(member).read()) for member in archive]


def put_rows(name, rows):
    """Rows of an integer `id`, an integer `key` and a short `text`, in any format."""
    if ".jsonl" in name:
        return put(name, "".join(json.dumps(row) + "\n" for row in rows))
    if ".csv" in name:
        return put(name, "id,key,text\n" + "".join("{id},{key},{text}\n".format(**r) for r in rows))
    if ".tar" in name:
        cells = [(f"{r['id']}.{c}", f"{r[c]:0>4}".encode()) for r in rows for c in ("key", "text")]
        return put(name, tar(cells))
    if ".npy" in name:
        fields = [("id", "i8"), ("key", "i4"), ("text", "U8")]
        return np.save(put(name, b""), np.array([tuple(row.values()) for row in rows], fields))
    options = {"row_group_size": 100} if ".parquet" in name else {}
    return put(name, pa.Table.from_pylist(rows), **options)


def content_of(path):
    return _UNPACKERS.get(path.suffix, bytes)(path.read_bytes())


def lines_of(paths):
    return b"".join(map(content_of, paths)).decode().split("\n")[:-1]


def records_of(path, separator=","):
    return list(csv.reader(io.StringIO(content_of(path).decode(), newline=""), delimiter=separator))


def table_of(paths):
    def read(path):
        if (data := path.read_bytes()).startswith(b"PAR1"):
            return pq.ParquetFile(path).read()
        return (pa.ipc.open_file if data[:6] == b"ARROW1" else pa.ipc.open_stream)(data).read_all()

    return pa.concat_tables(map(read, paths))


def ids_of(paths):
    """Of the rows that `put_rows` wrote, in order."""

    def read(path):
        if ".jsonl" in path.name:
            return [json.loads(line)["id"] for line in lines_of([path])]
        if ".csv" in path.name:
            return [int(record[0]) for record in records_of(path)[1:]]
        if ".tar" in path.name:
            return [int(name.split(".")[0]) for name, _ in members_of(path)[::2]]
        return np.load(path)["id"].tolist() if ".npy" in path.name else table_ids(path)

    def table_ids(path):
        return table_of([path])["id"].to_pylist()

    return [each for path in paths for each in read(path)]
