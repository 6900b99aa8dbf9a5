"""A client that a test steers: each line of JSON on stdin is a call, answered by one on stdout.

It runs under every release, so it uses nothing from `tests`, and only the public API of 0.1.0
unless a method says otherwise.
All data follows from its description, so any process can verify what any other has written.
"""

import faulthandler
import functools
import hashlib
import itertools
import json
import sys
import traceback
from pathlib import Path

import numpy as np
import pyarrow as pa

import shuffled

PARTITIONS = 5
ROUTING = {"keyed": {"by": "key"}, "seeded": {"seed": 7}, "explicit": {}}
BATCH_ROWS = 64
LARGE_BYTES = 17 << 20  # more than one chunk of a write, and than one batch of a read
MOST_CALL_S = 90  # a call that hangs ends the program, with the stacks of its threads

ARROW_SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        "key": pa.string(),
        "text": pa.large_string(),
        "score": pa.float32(),
        "flag": pa.bool_(),
        "time": pa.timestamp("us", "UTC"),
        "category": pa.dictionary(pa.int32(), pa.string()),
        "tokens": pa.list_(pa.int32()),
        "point": pa.struct({"x": pa.int16(), "tags": pa.list_(pa.string())}),
        "nothing": pa.null(),
    }
)


def numpy_rows(ids):
    return {
        "id": ids,
        "key": ids % 97,
        "x": np.sqrt(ids),
        "flag": ids % 3 == 0,
        "time": ids.astype("datetime64[s]"),
        "label": ids.astype("S8"),
        "image": (ids[:, None] + np.arange(6)).astype(np.uint8).reshape(-1, 2, 3),
    }


def wide_rows(ids):
    """A row has a little over 4 KiB."""
    features = np.add.outer(ids.astype(np.int32) * 1024, np.arange(1024, dtype=np.int32))
    return {"id": ids, "key": ids % 97, "features": features}


def arrow_rows(ids):
    return _arrow_rows(tuple(ids.tolist()))


@functools.lru_cache(maxsize=256)
def _arrow_rows(ids):
    return pa.Table.from_pylist([arrow_row(i) for i in ids], ARROW_SCHEMA)


def arrow_row(i):
    return {
        "id": i,
        "key": f"clé {i % 97}" if i % 97 else None,
        "text": "é" * (i % 40) if i % 7 else None,
        "score": i / 4 if i % 5 else None,
        "flag": (True, False, None)[i % 3],
        "time": i * 1_000_003,
        "category": f"kind {i // 90}" if i % 11 else None,  # each map has other categories
        "tokens": [i, None, -i][: i % 4] if i % 13 else None,
        "point": {"x": i % 1000, "tags": ["a", str(i)][: i % 3]} if i % 17 else None,
        "nothing": None,
    }


ROWS = {"numpy": numpy_rows, "wide": wide_rows, "arrow": arrow_rows}


def noise(size_bytes, seed):
    return np.random.default_rng(seed).bytes(size_bytes)


def blocks_of(map_id):
    """Some partitions get no block."""
    partitions = [p for p in range(PARTITIONS) if (p + map_id) % 3]
    return {p: noise(1 + 30_000 * p, [map_id, p]) for p in partitions}


@functools.lru_cache(maxsize=4)
def value_of(kind, seed):
    ids = np.arange(seed, seed + 100)
    match kind:
        case "small":
            return {"step": seed, "plain": [None, True, 1.5, "é", b"\0", (1, 2)], "ids": ids}
        case "table":
            return arrow_rows(ids)
        case "medium":  # large enough to be fetched once for each host
            return {"step": seed, "layers": [wide_rows(ids), np.float32(seed)]}
        case "large":
            return noise(LARGE_BYTES, seed)
    raise ValueError(kind)


def assert_same(actual, expected, where="the data"):
    assert type(actual) is type(expected), f"{where} is a {type(actual)}, not a {type(expected)}"
    if isinstance(expected, dict):
        assert list(actual) == list(expected), f"{where} has {list(actual)}, not {list(expected)}"
        for name in expected:
            assert_same(actual[name], expected[name], f"{where}[{name!r}]")
    elif isinstance(expected, list | tuple):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    elif isinstance(expected, np.ndarray):
        assert actual.dtype == expected.dtype, f"{where} is {actual.dtype}, not {expected.dtype}"
        assert np.array_equal(actual, expected), f"{where} is {actual}, not {expected}"
    elif isinstance(expected, pa.Table):
        assert actual.schema == expected.schema, f"{where} has the schema {actual.schema}"
        for name in expected.column_names:
            assert decoded(actual[name]) == decoded(expected[name]), f"{where}[{name!r}] differs"
    else:
        assert actual == expected, f"{where} is {actual!r:.80}, not {expected!r:.80}"


def decoded(column):
    return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column


def verified_ids(data, batches):
    """The ids of the batches' rows, each of which must be the row that was made for its id."""
    found = [np.empty(0, np.int64)]
    for batch in batches:
        found.append(np.asarray(batch["id"]))
        assert_same(batch, ROWS[data["kind"]](found[-1]))
    return np.concatenate(found)


def ids_of(data, output):
    return np.arange(output * data["rows"], (output + 1) * data["rows"])


def all_ids(data):
    return np.arange(data["outputs"] * data["rows"])


class User:
    """One connection. `data` describes a shuffle or a dataset, as `support.describe` does."""

    def __init__(self, address, **options):
        self.client = shuffled.connect(address, **options)
        self.handles = {}

    def handle(self, data):
        name, outputs, replicas = data["name"], data["outputs"], data["replicas"]
        if name not in self.handles:
            if data["rule"] == "dataset":
                options = {"shards": outputs, "fingerprint": "v1"}
                self.handles[name] = self.client.dataset(name, replicas=replicas, **options)
            else:
                options = {"maps": outputs, "partitions": PARTITIONS, **ROUTING[data["rule"]]}
                self.handles[name] = self.client.shuffle(name, replicas=replicas, **options)
        return self.handles[name]

    def on_client(self, method, *arguments):
        return getattr(self.client, method)(*arguments)

    def from_files(self, kind, name, folder):
        """Returns the ids of an epoch. A release without this call fails at it."""
        self.handles[name] = getattr(self.client, f"{kind}_from_files")(name, folder)
        return self.epoch_of(name)

    def epoch_of(self, name):
        source = self.handles[name] if name in self.handles else self.client.dataset(name)
        batches = source.loader(8, seed=7, tail="keep").epoch(0)
        return [number for batch in batches for number in batch["id"].to_pylist()]

    def open_weights(self, name):
        """A release without this call fails at it."""
        self.handles[name] = self.client.weights(name)

    def create_dataset(self, name):
        self.client.dataset(name, shards=1)

    def on_handle(self, data, method, *arguments, **options):
        return getattr(self.handle(data), method)(*arguments, **options)

    def write(self, data, output, rows_of=None, **options):
        """Writes a map or a shard, with its own rows or with those of the output `rows_of`."""
        source = output if rows_of is None else rows_of
        if data["kind"] == "blocks":
            self.handle(data).write_blocks(output, blocks_of(source), **options)
            return
        ids = ids_of(data, source)
        if data["rule"] == "explicit":
            options["partition_ids"] = ids % PARTITIONS
        batches = map(ROWS[data["kind"]], np.array_split(ids, 3))
        self.handle(data).write(output, list(batches), **options)

    def verify(self, data):
        """Reads everything. Returns what must not depend on the reader: the sizes and the order."""
        if data["kind"] == "blocks":
            order = self.verify_blocks(data)
        elif data["rule"] == "dataset":
            order = self.verify_dataset(data)
        else:
            order = self.verify_shuffle(data)
        sizes = self.handle(data).sizes()
        if data["kind"] != "blocks":
            assert [size.rows for size in sizes] == [len(ids) for ids in order], sizes
        return {"sizes": sizes, "order": hashlib.sha256(np.concatenate(order)).hexdigest()}

    def verify_blocks(self, data):
        order = []
        for partition in range(PARTITIONS):
            written = [(m, blocks_of(m).get(partition)) for m in range(data["outputs"])]
            blocks = [(m, bytes(block)) for m, block in self.handle(data).read_blocks(partition)]
            assert_same(blocks, [pair for pair in written if pair[1] is not None])
            order.append(np.array([m for m, _ in blocks], np.int64))
        return order

    def verify_shuffle(self, data):
        shuffle, batches = self.handle(data), {p: [] for p in range(PARTITIONS)}
        for partition, batch in shuffle.read_many(range(PARTITIONS)):
            batches[partition].append(batch)
        order = [verified_ids(data, batches[p]) for p in range(PARTITIONS)]
        assert_same(np.sort(np.concatenate(order)), all_ids(data), "the ids")
        assert_same(verified_ids(data, shuffle.read(0)), order[0], "read")
        assert_same(verified_ids(data, [shuffle.read_all(1)]), order[1], "read_all")
        for partition, ids in enumerate(order):
            assert (np.diff(ids) > 0).all() == (data["rule"] != "seeded"), f"the order is {ids}"
            if data["rule"] == "explicit":
                assert (ids % PARTITIONS == partition).all(), f"{partition} has {ids}"
        if data["rule"] == "keyed":
            keys = np.concatenate([np.unique(ids % 97) for ids in order])
            assert len(keys) == 97, "equal keys went to different partitions"
        return order

    def verify_dataset(self, data):
        dataset = self.handle(data)
        assert len(dataset) == len(all_ids(data))
        order = [verified_ids(data, dataset.read(shard)) for shard in range(data["outputs"])]
        assert_same(np.concatenate(order), all_ids(data), "the ids")
        wanted = np.random.default_rng(0).integers(len(dataset), size=200)
        assert_same(verified_ids(data, [dataset.take(wanted)]), wanted, "take")
        return order

    def recompute(self, data):
        """Reads once with `recompute`, and returns the outputs that it had to write again."""
        handle, asked = self.handle(data), []

        def write(output):
            asked.append(output)
            self.write(data, output)

        if data["rule"] == "dataset":
            batches = [handle.take(all_ids(data), recompute=write)]
        else:
            batches = [batch for _, batch in handle.read_many(range(PARTITIONS), recompute=write)]
        assert_same(np.sort(verified_ids(data, batches)), all_ids(data), "the ids")
        return sorted(asked)

    def train(self, data, steps=None, checkpoint=None):
        """Runs a loader for `steps`, or to the end of its epoch."""
        loader = self.handle(data).loader(BATCH_ROWS, seed=7, tail="keep")
        if checkpoint is not None:
            loader.load_state_dict(checkpoint)
        ids = verified_ids(data, itertools.islice(loader.epoch(loader.current_epoch), steps))
        return {"ids": ids.tolist(), "checkpoint": loader.state_dict()}

    def put(self, name, kind, seed, **options):
        return self.client.put(name, value_of(kind, seed), **options)

    def verify_value(self, name, kind, seed):
        assert_same(self.client.get(name), value_of(kind, seed))

    def verify_latest(self, name, kind, after=None):
        """Returns the newest version, whose value must have that number as its seed."""
        version, value = self.client.latest(name, after=after)
        assert_same(value, value_of(kind, version))
        return version


def loaded_files():
    modules = [module for name, module in sys.modules.items() if name.split(".")[0] == "shuffled"]
    return [str(Path(module.__file__).resolve()) for module in modules]


def main():
    users = {}

    def answer(user, call, arguments, options):
        if call == "loaded_files":
            return loaded_files()
        if call == "connect":
            users[user] = User(*arguments, **options)
            return None
        if call == "close":
            return users.pop(user).client.close()
        return getattr(users[user], call)(*arguments, **options)

    for line in sys.stdin:
        faulthandler.dump_traceback_later(MOST_CALL_S, exit=True)
        try:
            reply = {"result": answer(**json.loads(line))}
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}\n{traceback.format_exc()}"}
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
