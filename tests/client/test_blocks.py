import collections
import concurrent.futures

import numpy as np
import pyarrow as pa
import pytest

import shuffled
from shuffled.base.tasks import in_thread
from shuffled.base.units import MIB
from shuffled.net.connection import Connection
from shuffled.protocol.codec import Answer, replace
from shuffled.protocol.kinds.block import (
    MAX_CACHED_BLOCK_BYTES,
    MIN_BROADCAST_BYTES,
    HoldBlock,
    Peek,
    SmallBlock,
)
from shuffled.protocol.monitoring import Moved, Retried
from shuffled.protocol.node import Attach, Ping
from shuffled.protocol.registry import AskForShortcut, Introduce
from shuffled.transfer.registry_client import RegistryClient
from tests.support import eventually, noise, status


def assert_same(result, value):
    assert type(result) is type(value)
    if isinstance(value, np.ndarray | np.generic):
        assert (result.dtype, result.shape) == (value.dtype, value.shape)
        assert result.tobytes() == value.tobytes()
        assert result.flags.aligned
        assert result.flags.writeable or isinstance(value, np.generic)
    elif isinstance(value, dict):
        assert_same(list(result.items()), list(value.items()))
    elif isinstance(value, list | tuple):
        for pair in zip(result, value, strict=True):
            assert_same(*pair)
    else:
        assert result == value


VALUES = {
    "no bytes": b"",
    "none": None,
    "scalars": [True, -(2**80), 2**64 - 1, 0.1, 1j, "\udcff text", b"\0", np.float32(1), np.True_],
    "arrays": (np.array(5), np.empty((0, 3)), np.arange(6, dtype=">i2").reshape(2, 3).T),
    "odd dtypes": [np.array(["é"]), np.array(["2020"], "M8[D]"), np.ones(2, [("a", "u1", (3,))])],
    "state": {"state": {0: {"step": np.array(3)}}, (1, "a"): collections.OrderedDict(b=1, a=[])},
    "tables": [b"odd", pa.table({"s": ["a", None], "c": pa.array(["x", "y"]).dictionary_encode()})],
}


@pytest.mark.parametrize("value", VALUES.values(), ids=VALUES)
def test_a_value_comes_back_with_the_same_bits_and_types(client, value):
    assert client.put("v", value) == 1
    assert_same(client.get("v"), value)


@pytest.mark.parametrize("size", [1, MIN_BROADCAST_BYTES - 1, MIB - 1, MIB, 16 * MIB, 32 * MIB + 1])
def test_size_changes_nothing(client, size):
    data = noise(size)
    client.put("bytes", data)
    client.put("strided", strided := np.frombuffer(data, np.uint8)[::-1])
    assert client.get("bytes") == data
    assert_same(client.get("strided"), strided)


def test_a_value_may_outgrow_the_limit_of_one_item(client, set_limits):
    set_limits(MAX_ITEMS=1 << 16)
    set_limits(RUN_BYTES=1 << 14)
    client.put("v", data := noise((1 << 16) + 1))
    (shuffle := client.shuffle("s", maps=1, partitions=1)).write_blocks(0, {0: data})
    assert [client.get("v"), *shuffle.read_blocks(0)] == [data, (0, data)]
    with pytest.raises(shuffled.LimitError, match="65537 items, and the limit is 65536"):
        client.shuffle("rows", maps=1, partitions=1, seed=0).write(0, pa.table({"b": [data]}))


def test_what_would_need_pickle_is_refused_with_its_place(client):
    with pytest.raises(TypeError, match=r"the value\['a'\]\[1\] is a set"):
        client.put("v", {"a": [0, {1}]})
    with pytest.raises(TypeError, match="Python objects"):
        client.put("v", np.array([None]))
    (cycle := []).append(cycle)
    with pytest.raises(shuffled.LimitError, match="nested"):
        client.put("v", cycle)
    assert client.list() == []


def test_versions_count_up_also_past_a_delete(client):
    assert [client.put("w", "a"), client.put("w", "a")] == [1, 1]
    with pytest.raises(shuffled.ConflictError, match="overwrite"):
        client.put("w", "b")
    assert client.put("w", "b", overwrite=True) == 2
    assert client.latest("w") == client.latest("w", after=1) == (2, "b")
    with pytest.raises(shuffled.DeadlineError, match="its newest version is 2"):
        client.latest("w", after=2, timeout=0)
    assert [client.delete("w"), client.delete("w")] == [True, False]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        follower = pool.submit(client.latest, "w", after=2)
        client.put("w", "c")
        assert follower.result() == (3, "c")


def test_a_read_that_has_begun_finishes_whatever_overwrites_it(client, tmp_path, set_limits):
    set_limits(READ_STEP_BYTES=MIB)
    client.put("w", old := noise(6 * MIB))
    client.get_file(
        "w", tmp_path / "w", progress=lambda *_: client.put("w", b"new", overwrite=True)
    )
    assert (tmp_path / "w").read_bytes() == old
    assert client.get("w") == b"new"


@pytest.fixture
def asked(monkeypatch):
    """The types of the requests that this process sends about blocks, to whomever."""
    request, types = Connection.request, []

    async def noted(self, message, *args):
        if not isinstance(message, Moved | Retried | Introduce | Ping | Attach | AskForShortcut):
            types.append(type(message))
        return await request(self, message, *args)

    monkeypatch.setattr(Connection, "request", noted)
    return types


@pytest.mark.parametrize("value", [b"", bytes(MAX_CACHED_BLOCK_BYTES), np.ones(8192)], ids=len)
def test_each_version_of_a_small_block_comes_in_one_round_trip(client, asked, value):
    for each in (b"first", value):
        client.put("w", each, overwrite=True)
        asked.clear()
        assert_same(client.get("w"), each)
        assert asked == [Peek]


def test_a_large_block_is_held_by_the_first_request(client, asked):
    client.put("w", value := noise(MIN_BROADCAST_BYTES))
    assert client.get("w") == value
    assert (asked.count(Peek), asked.count(HoldBlock)) == (1, 0)


def test_a_block_that_is_damaged_in_the_registry_is_read_from_its_node(client, monkeypatch):
    client.put("w", b"sound")
    result = Answer.result

    def damaged(self, kind):
        found = result(self, kind)
        return replace(found, content=b"wrong") if isinstance(found, SmallBlock) else found

    monkeypatch.setattr(Answer, "result", damaged)
    assert client.get("w") == b"sound"
    assert client.stats()["retries"] == 1


def test_a_small_block_that_is_overwritten_under_its_read_is_read_again(client, monkeypatch):
    def only_copy_has(least_bytes):
        usages = [node.usage for node in status(client) if node.usage.copies]
        return [(u.copies, u.memory_bytes >= least_bytes) for u in usages] == [(1, True)]

    client.put("w", bytes(MAX_CACHED_BLOCK_BYTES + 1))
    eventually(lambda: only_copy_has(1))
    call, newer = RegistryClient.call, noise(MIB)

    def overwrite():
        client.put("w", newer, overwrite=True)
        eventually(lambda: only_copy_has(MIB))

    async def overtaken(self, request, deadline):
        answer = await call(self, request, deadline)
        if isinstance(answer, SmallBlock):
            await in_thread(overwrite)
        return answer

    monkeypatch.setattr(RegistryClient, "call", overtaken)
    assert client.latest("w", timeout=0) == (2, newer)
    assert client.stats()["retries"] == 1


def test_a_file_arrives_whole_or_not_at_all(client, tmp_path):
    source, target, seen = tmp_path / "source", tmp_path / "target", []
    source.write_bytes(data := noise(40 * MIB))
    client.put_file("f", source, progress=lambda *pair: seen.append(pair))
    target.write_bytes(b"precious")
    with pytest.raises(ZeroDivisionError):
        client.get_file("f", target, progress=lambda *_: 1 / 0)
    assert (target.read_bytes(), sorted(path.name for path in tmp_path.iterdir())) == (
        b"precious",
        ["source", "target"],
    )
    client.get_file("f", target, progress=lambda *pair: seen.append(pair))
    assert target.read_bytes() == client.get("f") == data
    assert seen == [(done * MIB, 40 * MIB) for done in (16, 32, 40)] * 2


def test_wrong_files_and_wrong_kinds_are_named(client, tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        client.put_file("f", tmp_path / "absent")
    client.put("tree", {"a": 1})
    with pytest.raises(shuffled.SchemaError, match="not a file"):
        client.get_file("tree", tmp_path / "tree")
    with pytest.raises(FileNotFoundError, match="nowhere/file"):
        client.get_file("tree", tmp_path / "nowhere" / "file")
    client.shuffle("s", maps=1, partitions=1)
    with pytest.raises(shuffled.ConflictError, match="name of a shuffle"):
        client.get("s")


def test_names_are_any_text_and_live_in_their_namespace(client, cluster):
    names = ["../../etc", "a'; DROP TABLE records", "a/\0\n\udc80", "a%"]
    for name in names:
        client.put(name, name)
    assert [client.get(name) for name in names] == names
    assert (client.list(), client.list("a%")) == (sorted(names), ["a%"])
    with cluster.connect(namespace="elsewhere") as other:
        assert other.list() == []


def test_a_block_expires_after_its_ttl(client):
    client.put("brief", 1, ttl=0.2)
    client.put("lasting", 1)
    eventually(lambda: client.list() == ["lasting"])


@pytest.mark.parametrize(
    ("compression", "shrinks"), [("lz4", True), ("none", False), ("auto", False)]
)
@pytest.mark.usefixtures("over_tcp")
def test_compression_shows_on_the_wire_and_not_in_the_data(
    client, cluster, namespace, compression, shrinks
):
    value = [np.arange(MIB) % 100, noise(2 * MIB)]
    with cluster.connect(namespace=namespace, compression=compression) as other:
        other.put("v", value)
        assert_same(other.get("v"), value)
        stats = other.stats()
    for way in ("sent", "received"):
        assert stats[f"bytes_{way}"] > 10 * MIB
        assert (stats[f"wire_bytes_{way}"] < 3 * MIB) == shrinks
