"""`shuffled shuffle` on what DuckDB does not read, each beside the tool that does."""

import contextlib
import io
import os
import sys
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bench.breadth import tables
from bench.breadth.cases import TOOL, Contest, add
from bench.breadth.of_command import check_random, files_in, fresh_output, run, shuffled

_OURS = f"{sys.executable} -m shuffled shuffle"
_POLARS = """
import polars, sys
source, out, codec = sys.argv[1:]
rows = polars.read_ipc(source + "/*").sample(fraction=1, shuffle=True)
rows.write_ipc(out + "/all", compression=codec)
"""
_NUMPY = """
import numpy, pathlib, sys
rows = numpy.concatenate([numpy.load(each) for each in sorted(pathlib.Path(sys.argv[1]).iterdir())])
numpy.save(sys.argv[2] + "/all.npy", rows[numpy.random.permutation(len(rows))])
"""
_TARFILE = """
import io, pathlib, random, sys, tarfile
samples = {}
for path in pathlib.Path(sys.argv[1]).iterdir():
    with tarfile.open(path) as source:
        for member in source:
            content = source.extractfile(member).read()
            samples.setdefault(member.name.partition(".")[0], []).append((member, content))
with tarfile.open(sys.argv[2] + "/all.tar", "w") as out:
    for sample in random.sample([*samples.values()], len(samples)):
        for member, content in sample:
            out.addfile(member, io.BytesIO(content))
"""
_ON_S3 = """
import polars, sys
rows = polars.read_parquet(sys.argv[1] + "/*.parquet", hive_partitioning=False)
rows = rows.sample(fraction=1, shuffle=True)
rows.write_parquet(sys.argv[2] + "/all.parquet", compression="snappy")
"""


def numbered_lines(folder, shape, count, rows, encoding):
    for number in range(count):
        table = tables.table(shape, rows, number * rows).select(["id", "text"]).to_pydict()
        lines = (f"{n} {text} é\n" for n, text in zip(*table.values(), strict=True))
        (folder / f"{number}.txt").write_text("".join(lines), encoding)


def _lines_in(folder, encoding="utf-8"):
    return [line for each in files_in(folder) for line in each.read_text(encoding).splitlines()]


def _lines(setting, shape, rows, ours, peer, script, encoding="utf-8"):
    """In the two scripts, $1 is the input's folder and $2 the output's."""
    source = setting.made(numbered_lines, shape, 4, setting.scaled(rows), encoding)
    out, reset = fresh_output(setting)

    def verify(_):
        expected, found = sorted(_lines_in(source, encoding)), _lines_in(out)
        assert (found if "--sort" in ours else sorted(found)) == expected, "the lines differ"
        if "--sort" not in ours:
            check_random([int(line.partition(" ")[0]) for line in found])

    def shell(text):
        return lambda: run("sh", "-ec", text, "-", source, out, env=os.environ | {"LC_ALL": "C"})

    return Contest(shell(ours.replace("OURS", _OURS)), {peer: shell(script)}, verify, reset)


_PLAIN, _SHUF = 'OURS "$1" --out "$2"', 'cat "$1"/* | shuf -o "$2"/all'
for name, *arguments in [
    ("short lines of text", "records", 1_000_000, _PLAIN, "GNU shuf", _SHUF),
    ("long lines of text", "documents", 100_000, _PLAIN, "GNU shuf", _SHUF),
    (
        "lines through pipes",
        *("records", 1_000_000, 'cat "$1"/* | OURS - --out - | cat > "$2"/all', "GNU shuf"),
        'cat "$1"/* | shuf | cat > "$2"/all',
    ),
    (
        "lines, `--sort` and `--unique`",
        *("records", 1_000_000, f"{_PLAIN} --sort line --unique line", "GNU sort"),
        'sort --unique "$1"/* -o "$2"/all',
    ),
    (
        "lines, `--encoding`",
        *("documents", 50_000, f"{_PLAIN} --encoding utf-16", "iconv and shuf"),
        *('iconv -f utf-16 -t utf-8 "$1"/* | shuf -o "$2"/all', "utf-16"),
    ),
]:
    add(f"`shuffle`: {name}", TOOL, _lines, *arguments)


def _check_tables(expected, found):
    found = pa.concat_tables(found)
    check_random(found["id"].to_numpy())
    assert found.sort_by("id").cast(expected.schema) == expected, "the rows differ"


def _python(program, *arguments):
    return lambda: run(sys.executable, "-c", program, *arguments)


def _arrow(setting, shape, count, rows, codec):
    source = setting.made(tables.write, shape, "arrow", count, setting.scaled(rows), codec)
    out, reset = fresh_output(setting)

    def read(folder):
        schema = tables.table(shape, 1).schema
        return [pa.ipc.open_file(each).read_all().cast(schema) for each in files_in(folder)]

    return Contest(
        lambda: shuffled(source, "--out", out),
        {"Polars": _python(_POLARS, source, out, codec or "uncompressed")},
        lambda _: _check_tables(pa.concat_tables(read(source)), read(out)),
        reset,
    )


add("`shuffle`: one Arrow file", TOOL, _arrow, "numbers", 1, 6_000_000, None)
add("`shuffle`: Arrow files in lz4", TOOL, _arrow, "documents", 4, 50_000, "lz4")


def numbered_arrays(folder, count, rows, width):
    for number in range(count):
        array = np.random.default_rng(number).integers(0, 50_000, (rows, width), np.int32)
        array[:, 0] = np.arange(number * rows, (number + 1) * rows)
        np.save(folder / f"{number:05}.npy", array)


def _npy(setting, rows, width):
    source = setting.made(numbered_arrays, 4, setting.scaled(rows), width)
    out, reset = fresh_output(setting)

    def verify(_):
        expected, found = (np.concatenate([*map(np.load, files_in(f))]) for f in (source, out))
        check_random(found[:, 0])
        assert np.array_equal(found[found[:, 0].argsort()], expected), "the rows differ"

    peers = {"NumPy": _python(_NUMPY, source, out)}
    return Contest(lambda: shuffled(source, "--out", out), peers, verify, reset)


add("`shuffle`: .npy with rows of 16 B", TOOL, _npy, 4_000_000, 4)
add("`shuffle`: .npy with rows of 8 KiB", TOOL, _npy, 15_000, 2048)


def samples(folder, count, rows):
    for number in range(count):
        with tarfile.open(folder / f"{number}.tar", "w") as archive:
            for row in tables.table("images", rows, number * rows).to_pylist():
                for suffix, content in ("jpg", row["jpg"]), ("cls", b"%d" % row["user"]):
                    member = tarfile.TarInfo(f"{row['id']}.{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))


def _members(folder):
    for path in files_in(folder):
        with tarfile.open(path) as archive:
            yield from ((each.name, hash(archive.extractfile(each).read())) for each in archive)


def _webdataset(setting):
    source = setting.made(samples, 4, setting.scaled(2000))
    out, reset = fresh_output(setting)

    def verify(_):
        found = [*_members(out)]
        assert sorted(found) == sorted(_members(source)), "the members differ"
        ids = [int(name.partition(".")[0]) for name, _ in found]
        assert ids[::2] == ids[1::2], "a sample is split"
        check_random(ids[::2])

    peers = {"tarfile": _python(_TARFILE, source, out)}
    return Contest(lambda: shuffled(source, "--out", out), peers, verify, reset)


add("`shuffle`: WebDataset", TOOL, _webdataset)


def _s3(setting, shape, count, rows):
    from tools import s3_server

    count, rows = (setting.scaled(count), rows) if count > 100 else (count, setting.scaled(rows))
    source = setting.made(tables.write, shape, "parquet", count, rows, None)
    os.environ.update(s3_server.variables(), AWS_ALLOW_HTTP="true", AWS_REGION="us-east-1")
    store = setting.stack.enter_context(s3_server.running(setting.scratch))
    store.put(f"{source}/", "bucket/in/", recursive=True)

    def reset():
        with contextlib.suppress(FileNotFoundError):
            store.rm("bucket/out", recursive=True)

    def verify(_):
        expected = pq.read_table(source)
        found = (store.cat_file(each) for each in sorted(store.glob("bucket/out/*.parquet")))
        _check_tables(expected, [pq.read_table(pa.BufferReader(each)) for each in found])

    places = "s3://bucket/in", "s3://bucket/out"
    peers = {"Polars": _python(_ON_S3, *places)}
    return Contest(lambda: shuffled(places[0], "--out", places[1]), peers, verify, reset)


add("`shuffle`: Parquet on S3", TOOL, _s3, "documents", 4, 50_000)
add("`shuffle`: 500 small Parquet files on S3", TOOL, _s3, "records", 500, 300)
