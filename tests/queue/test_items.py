"""What goes into a queue comes out again: values, keys and versions."""

import asyncio
import collections
import enum
import pickle

import numpy as np
import pyarrow as pa
import pytest

import shuffled
from tests.queue.support import keys_of, put_keys, value_of
from tests.support import eventually, noise, python, status

Pair = collections.namedtuple("Pair", "left right")


class Verdict(enum.IntEnum):
    GOOD = 1


def drain(queue, batch_size=7):
    queue.finish()
    return [item for items in queue.loader(batch_size) for item in items]


def test_values_come_back_as_a_block_would(client):
    values = [
        b"",
        b"plain",
        None,
        "text",
        {"tokens": np.arange(100, dtype=np.int32), "reward": 0.5, "ids": [1, 2.5, None, "x"]},
        Pair([Verdict.GOOD, 2**70], (np.float32(1.5), b"ab")),
        np.arange(24.0).reshape(2, 3, 4).T,
        pa.table({"a": [1, None], "b": ["x", "y"]}),
    ]
    queue = client.queue("q")
    assert queue.put_many(values) == [True] * len(values)
    assert all(map(queue.put, values))
    for number, item in enumerate(items := drain(queue)):
        client.put(f"b{number}", values[number % len(values)])
        assert repr(item) == repr(shuffled.QueueItem(client.get(f"b{number}"), None, None))
    assert len(items) == 2 * len(values)


def test_large_items_among_small_ones(client):
    large = np.frombuffer(noise(40 << 20), np.uint16).reshape(1024, -1).T
    queue = client.queue("q")
    queue.put_many([b"a", {"x": large}, b"b", noise(9 << 20)])
    queue.put(large)
    a, tree, b, plain, array = (item.value for item in drain(queue, 2))
    assert (a, b, plain) == (b"a", b"b", noise(9 << 20))
    assert np.array_equal(tree["x"], large)
    assert np.array_equal(array, large)


def test_an_iterator_may_reuse_its_memory(client):
    def values():
        buffer, array = bytearray(4), np.zeros(3)
        for number in range(1500):
            buffer[:], array[:] = number.to_bytes(4), number
            yield buffer if number % 2 else array

    queue = client.queue("q", capacity=1500)
    assert queue.put_many(values(), keys=iter(range(1500)), version=3) == [True] * 1500
    items = drain(queue, 100)
    assert [(item.key, item.version) for item in items] == [(n, 3) for n in range(1500)]
    assert [int.from_bytes(item.value) for item in items[1::2]] == list(range(1, 1500, 2))
    assert [item.value[0] for item in items[::2]] == list(range(0, 1500, 2))


def test_a_value_that_is_kept_keeps_no_other(client):
    queue = client.queue("q")
    queue.put_many([np.full(1000, number) for number in range(200)])
    for item in drain(queue):
        owner = item.value
        while getattr(owner, "base", None) is not None:
            owner = owner.base
        assert owner.nbytes < 2 * item.value.nbytes
        assert item.value.flags.aligned
        assert item.value.flags.writeable


def test_a_key_is_stored_once_whatever_has_become_of_its_item(client):
    queue, keys = client.queue("q"), ["1", 1, b"1", (1, "a"), "\udcff", 2**64 - 1]
    assert put_keys(queue, [*keys, 1]) == [True] * 6 + [False]
    batches = queue.loader(2)
    next(batches)
    queue.commit(batches.state_dict())
    next(batches)
    assert put_keys(queue, [*keys, "new"]) == [False] * 6 + [True]
    assert queue.put(b"", key=np.int64(1)) is False
    assert queue.missing(iter([0, *keys, (1, "b"), "new"])) == [0, (1, "b")]
    assert keys_of(drain(queue)) == [*keys[2:], "new"]


def test_small_items_do_not_cost_a_request_each(client):
    queue = client.queue("q", capacity=5000)
    put_keys(queue, range(5000))
    eventually(lambda: sum(node.usage.copies for node in status(client)) == 5)
    assert [item.value for item in drain(queue, 8)] == [value_of(n) for n in range(5000)]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda q: q.put(object()), TypeError, "nothing is pickled"),
        (lambda q: q.put(1, key=1.5), TypeError, "a key must be text"),
        (lambda q: q.put(1, key="k" * 2000), ValueError, "a key may take 1024 bytes"),
        (lambda q: q.put(1, key=2**64), ValueError, "must fit 64 bits"),
        (lambda q: q.put(1, version="3"), TypeError, "version must be an integer"),
        (lambda q: q.put_many([1, 2], keys=[1]), ValueError, "2 values, but 1 keys"),
        (lambda q: q.put_many([1, 2], keys=iter([1])), ValueError, "more values than keys"),
        (lambda q: q.put_many([1], keys=iter([1, 2])), ValueError, "more keys than values"),
        (lambda q: q.put_many([1, 2], keys="ab"), TypeError, "a single key"),
        (lambda q: q.put_many([1, object()]), TypeError, "nothing is pickled"),
        (lambda q: q.put_many({"a": 1}), TypeError, "values is one dict"),
        (lambda q: q.missing("ab"), TypeError, "a single key"),
        (lambda q: q.discard(), ValueError, "pass before, after or lost"),
        (lambda q: q.loader(3, rank=0, world_size=2), ValueError, "a step takes 6 items"),
        (lambda q: q.loader(1, world_size=2), ValueError, "without rank"),
        (lambda q: q.commit({"epoch": 1}), ValueError, "must be what a queue"),
        (lambda q: pickle.dumps(q.loader(1)), TypeError, "same items again"),
    ],
)
def test_a_wrong_argument_stores_nothing(client, call, error, message):
    queue = client.queue("q", capacity=5)
    with pytest.raises(error, match=message):
        call(queue)
    assert len(queue) == 0


def test_a_failure_half_way_says_how_far_it_came(client):
    queue = client.queue("q", capacity=2000)
    with pytest.raises(TypeError) as caught:
        queue.put_many([*range(1030), object()])
    assert caught.value.__notes__ == ["put_many had put the first 1024 items"]
    assert len(queue) == 1024


def test_either_side_may_open_it_first(client):
    trainer = client.queue("q")
    client.queue("q", capacity=3, replicas=2).put(b"")
    with pytest.raises(ValueError, match="holds only 3"):
        trainer.loader(4)
    with pytest.raises(shuffled.ConflictError, match="capacity=3, not 4"):
        client.queue("q", capacity=4)
    client.queue("used").put(b"")
    client.queue("used", replicas=2, ttl=86400)
    eventually(lambda: sum(node.usage.copies for node in status(client)) == 4)
    with pytest.raises(shuffled.ConflictError, match="ttl=86400"):
        client.queue("used", ttl=5)
    with pytest.raises(shuffled.ConflictError, match="name of a queue"):
        client.get("q")


def test_an_item_outlives_the_process_of_a_pickled_handle(client):
    program = "import pickle, sys; pickle.loads(bytes.fromhex(sys.argv[1])).put(b'v', key='k')"
    python(program, pickle.dumps(queue := client.queue("q")).hex())
    assert drain(queue) == [(b"v", "k", None)]


@pytest.mark.usefixtures("client")  # It frees the queue.
async def test_under_asyncio_with_more_puts_than_room(cluster, namespace):
    async def numbers():
        for number in range(300, 320):
            yield number

    async def produce():
        assert all(await asyncio.gather(*(queue.put(n, key=n) for n in range(300))))
        await queue.put_many(numbers())
        await queue.finish()

    options = {"token": cluster.token, "namespace": namespace, "timeout": 30}
    async with await shuffled.aio.connect(cluster.address, **options) as client:
        async with await client.queue("q", capacity=8) as queue:
            producing, values = asyncio.create_task(produce()), []
            async for items in await queue.loader(8):
                assert await queue.unread() <= 8
                values += [item.value for item in items]
            await producing
        assert sorted(values) == list(range(320))
        await queue.release()


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.usefixtures("client")  # It frees the queue.
def test_large_and_small_items_of_one_step_do_not_overlap(cluster, namespace, shared_memory):
    sizes = [0, 2**17 - 100, 2**17, 5, 2**20, 2**17 + 1, 0, 3 * 2**20]
    put = [np.full(size, number, np.uint8) for number, size in enumerate(sizes)] + [
        b"",
        b"x" * 2**18,
    ]
    with cluster.connect(namespace=namespace, shared_memory=shared_memory) as client:
        (queue := client.queue("sizes")).put_many(put)
        found = [item.value for item in next(queue.loader(len(put)))]
    assert list(map(bytes, found)) == list(map(bytes, put))
