"""The cases of shuffles and datasets that are written from Python, beside work in one process."""

import asyncio
import itertools
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bench.breadth import tables, values
from bench.breadth.cases import IN_PROCESS, Contest, add

_PARTITIONS = 16


def _maps(setting, library, shape, rows, maps):
    """Return all rows as one table, and as maps in a library's own type."""
    count = setting.scaled(rows * maps)
    step = rows if maps > _PARTITIONS else -(-count // maps)  # Tiny maps grow in their number.
    parts = [tables.table(shape, min(step, count - at), at) for at in range(0, count, step)]
    if library == "Polars":
        import polars

        return pa.concat_tables(parts), list(map(polars.from_arrow, parts))
    convert = {"Arrow": pa.table, "pandas": pa.Table.to_pandas, "NumPy": _to_arrays}[library]
    return pa.concat_tables(parts), list(map(convert, parts))


def _to_arrays(table):
    arrays = {name: table[name].combine_chunks() for name in table.column_names}
    return {
        name: each.flatten().to_numpy().reshape(len(each), -1)
        if pa.types.is_fixed_size_list(each.type)
        else each.to_numpy()
        for name, each in arrays.items()
    }


def _to_table(batch):
    if not isinstance(batch, dict):
        return pa.table(batch)
    return pa.table(
        {
            name: pa.FixedSizeListArray.from_arrays(each.ravel(), each.shape[1])
            if each.ndim > 1
            else each
            for name, each in batch.items()
        }
    )


def _verifier(whole, by=None, *, is_random=False):
    def verify(partitions):
        found = [_to_table(each).select(whole.column_names) for each in partitions]
        joined = pa.concat_tables(each.cast(whole.schema) for each in found)
        assert joined.sort_by("id").equals(whole)
        if by:
            keys = sum(len(pc.unique(each.cast(whole.schema)[by])) for each in found)
            assert keys == len(pc.unique(whole[by]))
        if is_random and len(whole) > 100:
            assert 0.3 < (np.diff(joined["id"].to_numpy()) > 0).mean() < 0.7

    return verify


def _split(maps, by):
    """Partition the maps with their own library, by the hash of a column or else at random."""
    first, rng = maps[0], np.random.default_rng(0)
    if hasattr(first, "partition_by"):
        import polars

        whole = polars.concat(maps)
        if not by:
            return list(whole.sample(fraction=1, shuffle=True).iter_slices(-(-len(whole) // 16)))
        numbered = whole.with_columns(partition=polars.col(by).hash() % _PARTITIONS)
        return numbered.partition_by("partition", include_key=False)
    if hasattr(first, "iloc"):
        import pandas

        whole = pandas.concat(maps, ignore_index=True)
        numbers = pandas.util.hash_pandas_object(whole[by], index=False) % _PARTITIONS
        return [part for _, part in whole.groupby(numbers.to_numpy(np.uint8))]
    if isinstance(first, dict):
        whole = {name: np.concatenate([each[name] for each in maps]) for name in first}
    else:
        whole = pa.concat_tables(maps).combine_chunks()
    if by:
        numbers = (np.asarray(whole[by]) % _PARTITIONS).astype(np.uint8)
        ends = np.bincount(numbers).cumsum()[:-1]
        orders = np.split(numbers.argsort(kind="stable"), ends)
    else:
        orders = np.array_split(rng.permutation(len(whole["id"])), _PARTITIONS)
    if isinstance(whole, dict):
        return [{name: each.take(order, 0) for name, each in whole.items()} for order in orders]
    return [whole.take(order) for order in orders]


_READS = {
    "read_many": lambda shuffle: [batch for _, batch in shuffle.read_many(range(_PARTITIONS))],
    "read_all": lambda shuffle: list(map(shuffle.read_all, range(_PARTITIONS))),
    "read": lambda shuffle: [pa.concat_tables(shuffle.read(each)) for each in range(_PARTITIONS)],
}


def _shuffle(setting, read, library, shape, rows, by, maps=4):
    (whole, maps), client = _maps(setting, library, shape, rows, maps), setting.client()
    rule, names = {"by": by} if by else {"seed": 1}, map(str, itertools.count())

    def ours():
        shuffle = client.shuffle(next(names), maps=len(maps), partitions=_PARTITIONS, **rule)
        for number, each in enumerate(maps):
            shuffle.write(number, each)
        found = _READS[read](shuffle)
        shuffle.release()
        return found

    peers = {f"{library} in the process": lambda: _split(maps, by)}
    return Contest(ours, peers, _verifier(whole, by, is_random=not by))


for _read, _what, *_input in [
    ("read_many", "Polars frames, by a text key", "Polars", "records", 400_000, "text"),
    ("read_many", "Polars frames of numbers, by a key", "Polars", "numbers", 1_000_000, "user"),
    ("read_many", "Polars frames, with a seed", "Polars", "records", 300_000, None),
    ("read_all", "pandas frames, by a text key", "pandas", "records", 250_000, "city"),
    ("read_many", "NumPy arrays, by a key", "NumPy", "numbers", 1_000_000, "user"),
    ("read_all", "NumPy embeddings, with a seed", "NumPy", "embeddings", 25_000, None),
    ("read", "Arrow tables with text and nulls, by a key", "Arrow", "records", 400_000, "user"),
    ("read", "Arrow documents, with a seed", "Arrow", "documents", 30_000, None),
    ("read_many", "nested Arrow tables, by a key", "Arrow", "chats", 30_000, "user"),
    ("read_many", "Arrow lists of tokens, with a seed", "Arrow", "tokens", 25_000, None),
    ("read_all", "Arrow images, by a key", "Arrow", "images", 2500, "user"),
    ("read_many", "Arrow tables of 600 columns, by a key", "Arrow", "wide", 10_000, "user"),
    ("read_many", "200 tiny Arrow maps, by a key", "Arrow", "records", 2000, "user", 200),
]:
    add(f"`write` and `{_read}`: {_what}", IN_PROCESS, _shuffle, _read, *_input)


def _shuffle_async(setting):
    whole, maps = _maps(setting, "Arrow", "records", 200_000, 8)
    (client, run), names = values.async_client(setting), map(str, itertools.count())

    async def ours():
        shuffle = await client.shuffle(next(names), maps=len(maps), partitions=_PARTITIONS)
        await asyncio.gather(
            *(
                shuffle.write(number, each, partition_ids=each["user"].to_numpy() % _PARTITIONS)
                for number, each in enumerate(maps)
            )
        )
        found = await asyncio.gather(*map(shuffle.read_all, range(_PARTITIONS)))
        await shuffle.release()
        return found

    peers = {"Arrow in the process": lambda: _split(maps, "user")}
    return Contest(lambda: run(ours()), peers, _verifier(whole, "user"))


add("`write(partition_ids=)` and `read_all` under asyncio", IN_PROCESS, _shuffle_async)


def _raw(setting):
    rng, client, names = np.random.default_rng(0), setting.client(), map(str, itertools.count())
    size_bytes, partitions = setting.scaled(2**19), range(_PARTITIONS)
    maps = [{each: rng.bytes(size_bytes) for each in partitions} for _ in range(16)]

    def ours():
        shuffle = client.shuffle(next(names), maps=len(maps), partitions=_PARTITIONS)
        for number, blocks in enumerate(maps):
            shuffle.write_blocks(number, blocks)
        found = [[data for _, data in shuffle.read_blocks(each)] for each in partitions]
        shuffle.release()
        return found

    def transposed(maps):
        return [[blocks[each] for blocks in maps] for each in partitions]

    peers = {"pickle": lambda: transposed(pickle.loads(pickle.dumps(maps, 5)))}
    return Contest(ours, peers, lambda found: values.check_same(found, transposed(maps)))


add("`write_blocks` and `read_blocks`: 16 maps", IN_PROCESS, _raw)


def _dataset(setting, library, shape, rows):
    (whole, shards), client = _maps(setting, library, shape, rows, 4), setting.client()
    names = map(str, itertools.count())

    def ours():
        dataset = client.dataset(next(names), shards=len(shards))
        for number, shard in enumerate(shards):
            dataset.write(number, shard)
        found = [batch for number in range(len(shards)) for batch in dataset.read(number)]
        dataset.release()
        return found

    peers = {"pickle": lambda: [pickle.loads(pickle.dumps(shard, 5)) for shard in shards]}
    return Contest(ours, peers, _verifier(whole))


for _what, *_input in [
    ("pandas frames", "pandas", "records", 300_000),
    ("NumPy embeddings", "NumPy", "embeddings", 25_000),
    ("Arrow lists of tokens", "Arrow", "tokens", 30_000),
]:
    add(f"`Dataset.write` and `read`: {_what}", IN_PROCESS, _dataset, *_input)
