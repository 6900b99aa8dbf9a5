"""From a dataset to batches, and from sequences to packed rows, each beside the same by hand."""

import bisect
import itertools
import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import shuffled
from bench.breadth import tables
from bench.breadth.cases import IN_PROCESS, Contest, add

SHARDS = 4
LENGTH = 2048


def _loaded(setting, shape, rows, client=None, first=0):
    """Return a table, and a dataset of its rows."""
    table = tables.table(shape, setting.scaled(rows), first)
    dataset = (client or setting.client()).dataset(f"from-{first}", shards=SHARDS)
    bounds = np.linspace(0, len(table), SHARDS + 1).astype(int)
    for shard, (start, stop) in enumerate(itertools.pairwise(bounds)):
        dataset.write(shard, table[start:stop])
    return table, dataset


def _orders(count, size):
    order = np.random.default_rng(7).permutation(count)
    return (order[start : start + size] for start in range(0, count, size))


def _used(batches):
    """Drop most batches, as a trainer does, and keep the ids of all."""
    ids, kept = [], []
    for number, batch in enumerate(batches):
        ids.append(batch["id"].chunk(0).to_numpy().copy())
        kept += [] if number % 1000 else [batch]
    return ids, kept


def _check_used(result, table, repeats=0):
    ids, kept = np.concatenate(result[0]), pa.concat_tables(result[1])
    assert len(ids) == len(table)
    assert np.count_nonzero(np.bincount(ids)[: len(table)]) >= len(table) - repeats
    assert kept.equals(table.take(kept["id"]))


def taken(setting, shape, rows, size, calls):
    table, dataset = _loaded(setting, shape, rows)
    wanted = np.random.default_rng(7).integers(0, len(table), (calls, size))

    def verify(batches):
        assert pa.concat_tables(batches).equals(table.take(wanted.reshape(-1)))

    peers = {"Table.take": lambda: list(map(table.take, wanted))}
    return Contest(lambda: list(map(dataset.take, wanted)), peers, verify)


def plain_loader(setting, shape, rows, size):
    table, dataset = _loaded(setting, shape, rows)
    return Contest(
        lambda: _used(dataset.loader(size, seed=7)),
        {"Table.take": lambda: _used(map(table.take, _orders(len(table), size)))},
        lambda result: _check_used(result, table),
    )


def _tensors(table, pad=None):
    """Make a batch as a user would who knows Arrow and NumPy well."""
    import torch

    batch = {}
    for name, chunks in zip(table.column_names, table.columns, strict=True):
        column = chunks.chunk(0)
        if pa.types.is_primitive(column.type):
            batch[name] = torch.from_numpy(column.to_numpy(False, writable=True))
        elif pa.types.is_fixed_size_list(column.type):
            values = column.flatten().to_numpy(False, writable=True)
            batch[name] = torch.from_numpy(values.reshape(len(column), -1))
        elif name in (pad or ()):
            lengths = pc.list_value_length(column).to_numpy()
            mask = np.arange(lengths.max()) < lengths[:, None]
            (padded := np.zeros(mask.shape, np.int64))[mask] = column.flatten().to_numpy()
            batch[name] = torch.from_numpy(padded)
            batch["attention_mask"] = torch.from_numpy(mask.astype(np.int64))
        else:
            batch[name] = column.to_pylist()
    return batch


def _sums(batches):
    """Use up batches as a trainer does, and keep only the ids and one of the batches."""
    ids, last = [], None
    for last in batches:
        ids.append(last["id"].tolist())
    return np.concatenate(ids), last


def _check_batches(result, table, expected_of):
    ids, last = result
    assert np.array_equal(np.sort(ids), np.arange(len(table)))
    expected = expected_of(table.take(last["id"].tolist()))
    assert last.keys() == expected.keys()
    for name, column in expected.items():
        assert last[name] == column if isinstance(column, list) else last[name].equal(column), name


def data_loader(setting, shape, rows, size, pad=None):
    table, dataset = _loaded(setting, shape, rows)

    def by_hand():
        return _sums(_tensors(table.take(some), pad) for some in _orders(len(table), size))

    return Contest(
        lambda: _sums(shuffled.torch.DataLoader(dataset, size, seed=7, pad=pad)),
        {"Table.take, by hand": by_hand},
        lambda result: _check_batches(result, table, lambda some: _tensors(some, pad)),
    )


def _encode(row):
    head = row["text"].encode()[:64].ljust(64)
    return {"id": row["id"], "tokens": np.frombuffer(head, np.uint8).astype(np.int64)}


class _TableRows:
    """This is a table in memory as a dataset for torch's `DataLoader`."""

    def __init__(self, table):
        self._table = table

    def __len__(self):
        return len(self._table)

    def __getitems__(self, indices):
        return list(map(_encode, self._table.take(indices).to_pylist()))


def transformed(setting, rows, size, workers=0, has_sampler=False):
    from torch.utils.data import DataLoader, default_collate

    table, dataset = _loaded(setting, "documents", rows)
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    theirs = DataLoader(_TableRows(table), size, shuffle=True, **options)
    if has_sampler:
        sampler = shuffled.torch.BatchSampler(dataset, size, seed=7)
        ours = DataLoader(shuffled.torch.RowDataset(dataset, _encode), batch_sampler=sampler)
    else:
        ours = shuffled.torch.DataLoader(
            dataset, size, seed=7, transform=_encode, num_workers=workers
        )

    def expected_of(some):
        return default_collate(list(map(_encode, some.to_pylist())))

    return Contest(
        lambda: _sums(ours),
        {"torch's DataLoader on a table": lambda: _sums(theirs)},
        lambda result: _check_batches(result, table, expected_of),
    )


def mixed(setting, sources, rows, size):
    """Each source has the same weight, so that all end their epochs together."""
    client, count = setting.client(), setting.scaled(rows)
    pairs = [_loaded(setting, "documents", rows, client, n * count) for n in range(sources)]
    table = pa.concat_tables(part for part, _ in pairs).combine_chunks()
    mixture = shuffled.mix({dataset: 1 for _, dataset in pairs})
    size = math.gcd(size, len(table))

    def by_hand():
        rng = np.random.default_rng(7)
        orders = [n * count + rng.permutation(count) for n in range(sources)]
        return _used(map(table.take, np.stack(orders, axis=1).reshape(-1, size)))

    return Contest(
        lambda: _used(itertools.islice(mixture.loader(size, seed=7), len(table) // size)),
        {"Table.take, by hand": by_hand},
        lambda result: _check_used(result, table, 2 * sources),
    )


def _fitted(lengths):
    """Return the sequences of each row, by best fit from the longest down."""
    rows, rooms = [], []
    for number in np.argsort(-lengths, kind="stable").tolist():
        size = lengths.item(number)
        if (at := bisect.bisect_left(rooms, (size, 0))) == len(rooms):
            rooms.append((LENGTH, len(rows)))
            rows.append([])
        room, row = rooms.pop(at)
        rows[row].append(number)
        if room > size:
            bisect.insort(rooms, (room - size, row))
    return rows


def _packed_by_hand(sequences, whole=False, positions=False):
    if isinstance(sequences, list):
        lengths = np.fromiter(map(len, sequences), np.int64)
        values = np.fromiter(itertools.chain.from_iterable(sequences), np.int64)
    else:
        lengths, values = pc.list_value_length(sequences).to_numpy(), sequences.flatten().to_numpy()
    used = np.minimum(len(values) - np.arange(0, len(values), LENGTH), LENGTH)
    if whole:
        rows = _fitted(lengths)
        order = np.concatenate(rows)
        used = np.add.reduceat(lengths[order], np.cumsum([0, *map(len, rows[:-1])]))
        values = sequences.take(order).flatten().to_numpy()
    mask = np.arange(LENGTH) < used[:, None]
    (ids := np.zeros(mask.shape, np.int64))[mask] = values
    packed = {"input_ids": ids, "labels": np.where(mask, ids, -100)}
    if not positions:
        return packed | {"attention_mask": mask.astype(np.int64)}
    cuts = np.union1d(np.cumsum(lengths), np.arange(0, ids.size + 1, LENGTH))
    places = (np.arange(ids.size) - np.repeat(cuts[:-1], np.diff(cuts))).reshape(ids.shape)
    packed["labels"][places == 0] = -100
    return packed | {"position_ids": places}


def packed(setting, rows, as_lists=False, **options):
    column = tables.table("tokens", setting.scaled(rows))["input_ids"].chunk(0)
    sequences = column.to_pylist() if as_lists else column

    def verify(found):
        expected = _packed_by_hand(column, **options)
        assert found.keys() == expected.keys()
        for name, values in expected.items():
            # Rows with equal room may be chosen in either order.
            same = (
                np.sort(each, None) if "whole" in options else each
                for each in (found[name], values)
            )
            assert np.array_equal(*same), name

    return Contest(
        lambda: shuffled.pack(sequences, LENGTH, **options),
        {"NumPy": lambda: _packed_by_hand(sequences, **options)},
        verify,
    )


for title, arguments in {
    "8 rows at a time": ("records", 200_000, 8, 1000),
    "100,000 rows of text": ("documents", 100_000, 100_000, 1),
    "1,000,000 rows of numbers": ("numbers", 2_000_000, 1_000_000, 2),
    "64 rows of 600 columns": ("wide", 20_000, 64, 50),
}.items():
    add(f"`Dataset.take`: {title}", IN_PROCESS, taken, *arguments)

for title, arguments in {
    "numbers, in batches of 4,096": ("numbers", 3_000_000, 4096),
    "records, in batches of 16": ("records", 100_000, 16),
    "nested chats": ("chats", 150_000, 64),
    "images": ("images", 15_000, 32),
}.items():
    add(f"`Dataset.loader`: {title}", IN_PROCESS, plain_loader, *arguments)

for title, arguments in {
    "token lists with `pad`": ("tokens", 100_000, 32, {"input_ids": 0}),
    "batches of 16": ("numbers", 100_000, 16),
    "600 columns": ("wide", 20_000, 256),
    "text": ("documents", 100_000, 64),
    "embeddings": ("embeddings", 100_000, 256),
    "nested chats": ("chats", 40_000, 32),
}.items():
    add(f"`DataLoader`: {title}", IN_PROCESS, data_loader, *arguments)

add("`DataLoader`: `transform`", IN_PROCESS, transformed, 20_000, 32)
add("`DataLoader`: `transform` in 2 workers", IN_PROCESS, transformed, 20_000, 64, workers=2)
add("`BatchSampler`, `RowDataset`: text", IN_PROCESS, transformed, 20_000, 32, has_sampler=True)
add("`mix`: 3 datasets", IN_PROCESS, mixed, 3, 40_000, 64)
add("`mix`: 50 datasets", IN_PROCESS, mixed, 50, 1920, 64)
add("`pack`: an Arrow column", IN_PROCESS, packed, 40_000)
add("`pack`: Python lists", IN_PROCESS, packed, 20_000, as_lists=True)
add("`pack`: `whole`", IN_PROCESS, packed, 40_000, whole=True)
add("`pack`: `positions`", IN_PROCESS, packed, 40_000, positions=True)
