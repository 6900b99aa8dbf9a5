"""From files to datasets and streams, with nothing loaded or noted by an earlier run."""

import asyncio
import itertools
import logging
import os
import shutil
import tarfile
import time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import shuffled
from bench.breadth import tables
from bench.breadth.cases import IN_PROCESS, TOOL, Contest, add
from shuffled.sources.contents import SETTLED_S
from tools import s3_server

BATCH = 256
BUFFER_ROWS = 10_000  # Hugging Face's stream shuffles within so many.
_BUILDERS = {"jsonl": "json", "txt": "text"}


def write_others(folder, shape, suffix, count, rows):
    """Write the formats that hold only one or two columns of a table."""
    for number in range(count):
        table, path = tables.table(shape, rows, number * rows), folder / f"{number:05}.{suffix}"
        if suffix == "npy":
            np.save(path, table["vector"].chunk(0).values.to_numpy().reshape(rows, -1))
        elif suffix == "txt":
            path.write_text("\n".join(table["text"].to_pylist()) + "\n")
        elif suffix == "jpg":
            path.write_bytes(table["jpg"][0].as_py())
        else:
            with tarfile.open(path, "w") as archive:
                for row in table.to_pylist():
                    for end, data in ("jpg", row["jpg"]), ("cls", b"%d" % row["user"]):
                        member = tarfile.TarInfo(f"{row['id']:08}.{end}")
                        member.size = len(data)
                        archive.addfile(member, pa.BufferReader(data))


class Files:
    """These are the files of a case, and the table that they hold.

    Many files grow in their number, and a few in their size.
    """

    def __init__(self, setting, shape, suffix, count, rows, on_s3=False):
        count, rows = (setting.scaled(count), rows) if count > 99 else (count, setting.scaled(rows))
        is_other = suffix in ("npy", "txt", "jpg", "tar")
        folder = setting.made(
            write_others if is_other else tables.write, shape, suffix, count, rows
        )
        self.paths = sorted(map(str, folder.iterdir()))
        self.place, self.format = str(folder), suffix.partition(".")[0]
        self._as_parquet = lambda: setting.made(tables.write, shape, "parquet", count, rows)
        time.sleep(max(0, folder.stat().st_ctime + SETTLED_S - time.time()))
        if on_s3:
            os.environ |= s3_server.variables()
            (server := setting.scratch / "server").mkdir()
            system = setting.stack.enter_context(s3_server.running(server))
            self.place = "s3://bucket/files"
            urls = [f"{self.place}/{number:05}.{suffix}" for number in range(count)]
            system.put(self.paths, urls, batch_size=8)
            self.paths = urls

    def table(self):
        return pq.read_table(self._as_parquet())


class Runs:
    """This gives each run a client in a new namespace, and an empty folder for a cache."""

    def __init__(self, setting):
        self.cluster, self.client, self.folder = setting.cluster(), None, setting.scratch / "run"
        self._numbers, self._opened = itertools.count(), None
        setting.stack.callback(lambda: self.client and self.client.close())
        os.environ["HF_HOME"] = str(setting.scratch / "hf")

    def open(self, place, method="dataset_from_files", **options):
        self._opened = getattr(self.client, method)("rows", place, **options)
        return self._opened

    def reset(self):
        if self._opened is not None:
            self._opened.release()
        if self.client:
            self.client.close()
        self._opened = None
        self.namespace = f"run-{next(self._numbers)}"
        self.client = self.cluster.connect(namespace=self.namespace)
        shutil.rmtree(self.folder, ignore_errors=True)


def hugging_face():
    import datasets

    datasets.disable_progress_bars()
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # It would sleep for 5 s after a stream.
    logging.disable(logging.WARNING)
    return datasets


def _load_dataset(files, folder, **options):
    builder = _BUILDERS.get(files.format, files.format)
    return hugging_face().load_dataset(
        builder, data_files=files.paths, split="train", cache_dir=str(folder), **options
    )


def _as_table(result):
    if isinstance(result, shuffled.Dataset):
        return result.take(np.arange(result.count()))
    return result if isinstance(result, pa.Table) else result.data.table


def check_rows(found, expected):
    """Readers of text formats differ in the types of times, and in the last digit of a float."""
    assert sorted(found.column_names) == sorted(expected.column_names), found.column_names
    for name, column in zip(expected.column_names, expected.columns, strict=True):
        if pa.types.is_floating(column.type):
            np.testing.assert_allclose(found[name].to_numpy(), column.to_numpy(), 1e-6, 1e-9)
        elif name == "meta":
            check_rows(*(pa.table({name: each}).flatten() for each in (found[name], column)))
        else:
            assert found[name].cast(column.type).equals(column), name


def tabular(setting, peer, *shape, columns=None, on_s3=False):
    files, runs = Files(setting, *shape, on_s3), Runs(setting)
    only = {"columns": columns} if columns else {}

    def read_table():
        import fsspec

        system, place = fsspec.url_to_fs(files.place) if on_s3 else (None, files.place)
        return pq.read_table(place, filesystem=system, **only)

    def verify(result):
        found, expected = _as_table(result), files.table()
        if files.format == "txt":
            found, expected = found.rename_columns(["text"]), expected.select(["text"])
        check_rows(found, expected.select(columns or expected.column_names))

    peers = {"load_dataset": lambda: _load_dataset(files, runs.folder, **only)}
    return Contest(
        lambda: runs.open(files.place, **only),
        {peer: peers.get(peer, read_table)},
        verify,
        runs.reset,
    )


def _untar(path):
    samples = {}
    with tarfile.open(path) as archive:
        for member in archive:
            key, _, suffix = member.name.partition(".")
            samples.setdefault(key, {"__key__": key})[suffix] = archive.extractfile(member).read()
    return pa.Table.from_pylist(list(samples.values()))


def _load_array(path):
    rows = np.load(path)
    return pa.table({"value": pa.FixedSizeListArray.from_arrays(rows.reshape(-1), rows.shape[1])})


def _read_file(path):
    with open(path, "rb") as file:  # noqa: PTH123
        return {"path": path.rpartition("/")[2], "bytes": file.read()}


def by_hand(setting, peer, read, names, *shape, format=None):
    """`names` leads from a column of the files to that of the table which they were made of."""
    files, runs = Files(setting, *shape), Runs(setting)
    join = pa.Table.from_pylist if format == "files" else pa.concat_tables

    def verify(result):
        found = _as_table(result).select(list(names)).rename_columns(names)
        check_rows(found, files.table().select(found.column_names))

    return Contest(
        lambda: runs.open(files.place, format=format),
        {peer: lambda: join(list(map(read, files.paths)))},
        verify,
        runs.reset,
    )


def _tokens_of(texts):
    return [[len(word) + ord(word[0]) for word in text.split()] for text in texts]


def _tokenize(table):
    return {"id": table["id"], "input_ids": _tokens_of(table["text"].to_pylist())}


def _tokenize_batch(batch):
    return {"input_ids": _tokens_of(batch["text"])}


def prepared(setting, *shape, is_warm):
    """With a warm cache, a new cluster would do the same as this client in its new namespace."""
    files, runs = Files(setting, *shape), Runs(setting)
    folder = setting.scratch / "warm" if is_warm else runs.folder
    options = {"prepare": _tokenize, "cache": folder / "ours" if is_warm else None}

    def mapped(processes):
        loaded = _load_dataset(files, folder)
        return loaded.map(
            _tokenize_batch, batched=True, remove_columns=["user", "text"], num_proc=processes
        )

    return Contest(
        lambda: runs.open(files.place, **options),
        {
            "load_dataset, map": lambda: mapped(None),
            "load_dataset, map in processes": lambda: mapped(len(os.sched_getaffinity(0))),
        },
        lambda result: check_rows(_as_table(result), pa.table(_tokenize(files.table()))),
        runs.reset,
    )


def opened_again(setting, *shape):
    files, client = Files(setting, *shape), setting.client()
    held = client.dataset_from_files("rows", files.place)
    return Contest(
        lambda: client.dataset_from_files(held.name, files.place),
        {"load_dataset, cached": lambda: _load_dataset(files, setting.scratch / "warm")},
        lambda result: check_rows(_as_table(result), files.table()),
    )


def with_asyncio(setting, *shape):
    files, runs = Files(setting, *shape), Runs(setting)
    runner, clients, opened = setting.stack.enter_context(asyncio.Runner()), [], []

    async def connect():
        for dataset in opened:
            await dataset.release()
        opened.clear()
        if clients:
            await clients.pop().close()
        options = {"token": runs.cluster.token, "namespace": runs.namespace}
        clients.append(await shuffled.aio.connect(runs.cluster.address, **options))

    def ours():
        opened.append(runner.run(clients[0].dataset_from_files("rows", files.place)))
        return opened[0]

    def verify(result):
        expected = files.table()
        if isinstance(result, shuffled.aio.Dataset):
            result = runner.run(result.take(np.arange(len(expected))))
        check_rows(_as_table(result), expected)

    setting.stack.callback(lambda: runner.run(clients.pop().close()))
    return Contest(
        ours,
        {"load_dataset": lambda: _load_dataset(files, runs.folder)},
        verify,
        lambda: (runs.reset(), runner.run(connect())),
    )


def first_epoch(setting, method, *shape, steps=None, on_s3=False):
    """With `steps`, the run ends after so many batches."""
    files, runs = Files(setting, *shape, on_s3), Runs(setting)

    def used(batches):
        """A trainer needs the text as Python's strings, and keeps no batch."""
        ids, sizes = [], []
        for batch in itertools.islice(batches, steps):
            ids += batch["id"].to_pylist()
            sizes += map(len, batch["text"].to_pylist())
        return ids, sizes

    def ours():
        return used(runs.open(files.place, method).loader(BATCH, seed=7))

    def streamed():
        stream = _load_dataset(files, runs.folder, streaming=True).with_format("arrow")
        return used(stream.shuffle(7, buffer_size=BUFFER_ROWS).iter(BATCH))

    def verify(result):
        (ids, sizes), texts = result, files.table()["text"]
        assert len(ids) == len(set(ids)) == min(len(texts), BATCH * (steps or len(texts)))
        assert sizes == pc.binary_length(texts).take(ids).to_pylist()

    return Contest(ours, {"load_dataset, streaming": streamed}, verify, runs.reset)


SMALL_FILES = "records", "parquet", 2000, 300
TEXT_FILES = "documents", "parquet", 8, 15_000

for title, shape, options in [
    ("one small Parquet file", ("records", "parquet", 1, 1000), {}),
    ("one large Parquet file", ("documents", "parquet", 1, 150_000), {}),
    ("Parquet with 600 columns", ("wide", "parquet", 2, 15_000), {}),
    ("Parquet with lists of tokens", ("tokens", "parquet", 4, 20_000), {}),
    ("Parquet with nested chats", ("chats", "parquet", 4, 40_000), {}),
    ("Parquet, 2 of 7 columns", ("records", "parquet", 4, 500_000), {"columns": ["id", "text"]}),
    ("one CSV", ("records", "csv", 1, 600_000), {}),
    ("200 small CSV files", ("records", "csv", 200, 300), {}),
    ("JSON Lines", ("records", "jsonl", 1, 500_000), {}),
    ("nested JSON Lines", ("chats", "jsonl", 2, 40_000), {}),
    ("JSON Lines in gzip", ("documents", "jsonl.gz", 4, 10_000), {}),
    ("JSON Lines in zstd", ("documents", "jsonl.zst", 1, 60_000), {}),
    ("Arrow with embeddings", ("embeddings", "arrow", 2, 50_000), {}),
    ("text", ("documents", "txt", 2, 60_000), {}),
]:
    add(f"`dataset_from_files`: {title}", TOOL, tabular, "load_dataset", *shape, **options)

for title, shape, options in [
    ("2,000 small Parquet files", SMALL_FILES, {}),
    ("Parquet of numbers", ("numbers", "parquet", 4, 1_000_000), {}),
    ("200 small Parquet files on S3", ("records", "parquet", 200, 300), {"on_s3": True}),
]:
    add(f"`dataset_from_files`: {title}", IN_PROCESS, tabular, "pq.read_table", *shape, **options)

add(
    "`dataset_from_files`: WebDataset with members of 12 KB",
    *(IN_PROCESS, by_hand, "tarfile", _untar, {"jpg": "jpg"}, "images", "tar", 4, 1500),
)
add(
    "`dataset_from_files`: .npy",
    *(IN_PROCESS, by_hand, "np.load", _load_array, {"value": "vector"}),
    *("embeddings", "npy", 2, 50_000),
)
add(
    "`dataset_from_files`: 3,000 images, each a row",
    *(IN_PROCESS, by_hand, "open, read", _read_file, {"bytes": "jpg"}, "images", "jpg", 3000, 1),
    format="files",
)
for title, is_warm in ("`prepare`", False), ("`prepare` with a warm `cache`", True):
    shape = "documents", "parquet", 4, 10_000
    add(f"`dataset_from_files`: {title}", TOOL, prepared, *shape, is_warm=is_warm)
add("`dataset_from_files`: loaded already", TOOL, opened_again, "records", "parquet", 300, 300)
add("`dataset_from_files`: asyncio", TOOL, with_asyncio, *TEXT_FILES)

# A dataset shuffles all its rows, and should still be through an epoch as soon as a stream is.
add("`dataset_from_files`: the first epoch", 1, first_epoch, "dataset_from_files", *TEXT_FILES)
for title, shape, options in [
    ("the first batch", TEXT_FILES, {"steps": 1}),
    ("an epoch of Parquet on S3", ("documents", "parquet", 8, 8_000), {"on_s3": True}),
    ("an epoch of 300 small Parquet files", ("records", "parquet", 300, 300), {}),
    ("an epoch of JSON Lines", ("documents", "jsonl", 4, 20_000), {}),
]:
    add(f"`stream_from_files`: {title}", TOOL, first_epoch, "stream_from_files", *shape, **options)
