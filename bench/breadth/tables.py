"""Tables of many shapes, and the files that hold them.

Each table has the columns `id`, which numbers its rows, and `user`, which is a key that repeats.
"""

import functools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq


@functools.cache
def words():
    rng = np.random.default_rng(0)
    lengths = rng.integers(2, 10, 30_000)
    return pa.array([rng.integers(97, 123, n, np.uint8).tobytes().decode() for n in lengths])


def _lists(rng, count, shortest, longest, items):
    ends = np.append(0, rng.integers(shortest, longest, count).cumsum())
    return pa.ListArray.from_arrays(ends.astype(np.int32), items(ends[-1]))


def _text(rng, count, shortest, longest):
    """A few of the words are frequent."""

    def some_words(total):
        return words().take((rng.zipf(1.2, total) - 1) % len(words()))

    return pc.binary_join(_lists(rng, count, shortest, longest, some_words), " ")


def _numbers(rng, count):
    return {"a": rng.random(count), "b": rng.random(count)}


def _documents(rng, count):
    return {"text": _text(rng, count, 20, 280)}


def _records(rng, count):
    times = pa.array(rng.integers(16 * 10**8, 17 * 10**8, count), pa.timestamp("s"))
    return {
        "text": _text(rng, count, 1, 6),
        "price": pa.array(rng.integers(0, 10**5, count) / 100, mask=rng.random(count) < 0.05),
        "score": rng.random(count),
        "at": times.cast(pa.string()),
        "city": words().take(rng.integers(0, 200, count)),
    }


def _wide(rng, count):
    return {f"f{number}": rng.random(count, np.float32) for number in range(600)}


def _tokens(rng, count):
    return {"input_ids": _lists(rng, count, 8, 512, lambda n: rng.integers(0, 50_000, n, np.int32))}


def _embeddings(rng, count):
    return {"vector": pa.FixedSizeListArray.from_arrays(rng.random(count * 384, np.float32), 384)}


def _chats(rng, count):
    def turns(total):
        roles = pa.array(["user", "assistant"]).take(np.arange(total) % 2)
        return pa.StructArray.from_arrays([roles, _text(rng, total, 5, 60)], ["role", "content"])

    meta = [words().take(rng.integers(0, 5000, count)), pa.array(rng.random(count))]
    return {
        "messages": _lists(rng, count, 1, 7, turns),
        "meta": pa.StructArray.from_arrays(meta, ["url", "score"]),
    }


def _images(rng, count):
    ends = np.append(0, rng.integers(6_000, 18_000, count).cumsum()).astype(np.int32)
    buffers = [None, pa.py_buffer(ends), pa.py_buffer(rng.bytes(ends[-1]))]
    return {"jpg": pa.Array.from_buffers(pa.binary(), count, buffers)}


SHAPES = {
    make.__name__[1:]: make
    for make in (_numbers, _documents, _records, _wide, _tokens, _embeddings, _chats, _images)
}


def table(shape, count, first=0):
    """Return `count` rows of a shape, whose ids begin at `first`."""
    rng = np.random.default_rng(first)
    keys = {"id": np.arange(first, first + count), "user": rng.integers(0, 10**5, count)}
    return pa.table(keys | SHAPES[shape](rng, count))


def write(folder, shape, suffix, count, rows, codec=None):
    """Write `count` files of `rows` rows each. `codec` is that of Parquet or Arrow."""
    step = 20_000 if shape in ("wide", "images") else 500_000
    for number in range(count):
        starts = range(number * rows, (number + 1) * rows, step)
        whole = pa.concat_tables(table(shape, min(step, starts.stop - at), at) for at in starts)
        _write(folder / f"{number:05}.{suffix}", whole, codec)


def _write(path, rows, codec):
    kind = path.suffixes[0]
    if kind == ".parquet":
        return pq.write_table(rows, path, compression=codec or "snappy")
    with pa.output_stream(path) as file:  # This compresses as the last suffix says.
        if kind == ".arrow":
            options = pa.ipc.IpcWriteOptions(compression=codec)
            with pa.ipc.new_file(file, rows.schema, options=options) as writer:
                writer.write_table(rows, 65_536)
        elif kind == ".jsonl":
            import polars

            for batch in rows.to_batches(65_536):
                file.write(polars.from_arrow(batch).write_ndjson().encode())
        else:
            options = {"delimiter": "\t" if kind == ".tsv" else ",", "quoting_style": "none"}
            pyarrow.csv.write_csv(rows, file, pyarrow.csv.WriteOptions(**options))
    return None
