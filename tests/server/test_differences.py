"""Only what changed travels between hosts, and the result is right whatever the base holds."""

import asyncio
import functools

import numpy as np
import pytest

from shuffled.base.units import MIB
from shuffled.protocol.node import Differ
from shuffled.server.differences import Links, _is_unlike, _Patch, _Recent
from shuffled.server.store.store import Copy, CopyStore
from tests.limits import command_with, limits
from tests.memory import flip
from tests.support import Proxy, eventually, status

SIZE_BYTES = 20 * MIB


class Hosts:
    """A publisher's host, whose node is reached through a proxy, and a reader's."""

    def __init__(self, daemons, stack, *flags, **options):
        stack.enter_context(limits(PIECE_BYTES=16 * MIB))  # so that the values take two
        registry, self.proxy = daemons.start("--registry-only"), stack.enter_context(Proxy())
        join = "--join", registry.address, *flags, "--host-id"
        self.registry, self.start = registry, functools.partial(daemons.start, *join, **options)
        self.source = self.start("a", "--advertise", self.proxy.address)
        self.proxy.target, self.target = self.source.address, self.start("b")
        self.writer, self.reader = (daemons.connect(registry, host_id=host) for host in "ab")
        self.values = np.random.default_rng(0).integers(0, 2**16, SIZE_BYTES // 2, np.uint16)
        self._version = 0

    def change(self, share):
        self.values[np.random.default_rng(self._version).random(len(self.values)) < share] ^= 1

    def hand_over(self, how, **options):
        """Returns the share of the bytes that crossed between the hosts."""
        before, self._version = self.proxy.passed["down"], self._version + 1
        if how == "put":
            self.writer.put("w", {"w": self.values}, overwrite=True, **options)
            found = self.reader.get("w")
        else:
            self.writer.weights("w", keep=how, **options).publish(self._version, {"w": self.values})
            found = self.reader.weights("w").load()[1]
        assert np.array_equal(found["w"], self.values)
        return (self.proxy.passed["down"] - before) / SIZE_BYTES


@pytest.mark.parametrize(
    ("how", "options"),
    [(2, {}), (1, {}), ("put", {}), ("put", {"replicas": 2}), (1, {"replicas": 2})],
)
def test_the_bytes_on_the_link_follow_what_has_changed(daemons, stack, how, options):
    hosts = Hosts(daemons, stack)
    assert 1 <= hosts.hand_over(how, **options) < 1.01
    for share, most in [(0.02, 0.04), (0, 0.001), (1, 1.01), (0.3, 0.5)]:
        hosts.change(share)
        assert hosts.hand_over(how, **options) < most
    hosts.values = np.append(hosts.values, np.ones(MIB + 1, np.uint16))
    assert hosts.hand_over(how, **options) < 0.35
    if how == "put":
        eventually(lambda: sum(node.usage.copies for node in status(hosts.reader)) == 2)


@pytest.mark.parametrize(("kept_bytes", "is_unlike"), [(0, True), (2048, False)])
def test_a_range_counts_as_unlike_its_base_only_if_all_of_it_is(tmp_path, kept_bytes, is_unlike):
    async def compare():
        store, data = CopyStore(tmp_path, MIB, None), np.full(1 << 16, 7, np.uint8)
        for id in (1, 2):
            copy = store.copies[id] = Copy(id)
            copy.add(segment := await store.reserve(copy, len(data)))
            segment.view[:] = data.data
            segment.sums.add(0, [segment.view])
            data[: len(data) - kept_bytes] += 1
        try:
            return await _is_unlike(store, Differ("", 2, 1, 0, len(data)))
        finally:
            await store.close()

    assert asyncio.run(compare()) == is_unlike


@pytest.mark.parametrize("memory", [0, "1GiB"])
def test_only_the_steps_without_a_patch_come_plain(daemons, stack, memory):
    """A copy then has three segments, of which the base has only two."""
    hosts = Hosts(daemons, stack, "--memory", memory, command=command_with(RUN_BYTES=6 * MIB))
    hosts.hand_over("put")
    hosts.change(0.02)
    assert hosts.hand_over("put") < 0.04
    hosts.values[2 * MIB : 4 * MIB] += 1
    hosts.values = np.append(hosts.values, hosts.values[: 5 * MIB // 2])
    assert 0.45 <= hosts.hand_over("put") < 0.46


def test_a_patch_is_made_once_for_all_hosts(daemons, stack):
    """The nodes that could make it again have damaged their bases by then."""
    hosts = Hosts(daemons, stack, command=command_with(KEEP_RECENT_S=600))
    last = hosts.start("c")
    reader = daemons.connect(hosts.registry, host_id="c").weights("w")
    hosts.hand_over(2)
    reader.load()
    marker = hosts.values[1000:1032].tobytes()
    hosts.values[1000] ^= 4 << 8
    hosts.hand_over(2)
    for node in (hosts.source, hosts.target):
        flip(node.pid, marker)
    assert np.array_equal(reader.load()[1]["w"], hosts.values)
    assert "gave other bytes" not in last.log.read_text()


def test_recent_patches_have_a_bound():
    recent = _Recent()
    for number in range(100):
        recent.add((number, 0, 0, 0), _Patch(np.empty(MIB, np.uint8), 0))
    assert [key[0] for key in recent.patches] == list(range(69, 100))


@pytest.mark.parametrize("side", ["source", "target"])
def test_a_damaged_base_costs_bytes_and_no_value(daemons, stack, side):
    hosts = Hosts(daemons, stack)
    hosts.hand_over("put")
    flip(getattr(hosts, side).pid, hosts.values[1000:1032].tobytes())
    if side == "source":
        hosts.values[1000] ^= 4 << 8  # which the damaged source takes for no change
    assert hosts.hand_over("put") >= 1
    assert "gave other bytes" in (log := hosts.target.log.read_text())
    assert ("failed its checksum" in log) == (side == "target")


def test_a_reader_of_one_tensor_fetches_little_else(daemons, stack):
    hosts = Hosts(daemons, stack)
    hosts.writer.weights("w").publish(1, {"large": hosts.values, "small": np.ones(1000)})
    hosts.reader.weights("w").load(into := {"small": np.zeros(1000)})
    assert into["small"].all()
    assert hosts.proxy.passed["down"] < 20_000


@pytest.mark.parametrize(
    ("seconds", "asked"), [(0.001, []), (0.1, [0, 1, 8, 9, 10]), (0.4, list(range(11)))]
)
def test_the_faster_a_link_the_less_it_is_asked_for_patches(monkeypatch, seconds, asked):
    """A link's speed is that of all its fetches together. Only range 8 has a patch."""
    links, now, found = Links(), [0.0], []
    monkeypatch.setattr(
        "shuffled.server.differences.time", type("Clock", (), {"monotonic": lambda: now[0]})
    )
    with links.timing("a", 32 * MIB), links.timing("a", 32 * MIB):
        now[0] += seconds
    for number in range(11):
        found += [number] * links.should_ask("a", b"version")
        links.note(b"version", was_patched=number == 8)
    assert found == asked
    assert links.should_ask("b", b"version")


def test_after_prefetch_a_load_needs_no_other_host_whatever_is_published(daemons, stack):
    hosts = Hosts(daemons, stack)
    writer, reader = hosts.writer.weights("w", keep=1), hosts.reader.weights("w")
    writer.publish(1, {"w": hosts.values})
    assert reader.prefetch() == 1
    assert (before := hosts.proxy.passed["down"]) >= SIZE_BYTES
    for version in (2, 3):
        writer.publish(version, {})
    assert np.array_equal(reader.load(version=1)[1]["w"], hosts.values)
    assert hosts.proxy.passed["down"] - before < 20_000
    eventually(lambda: sum(node.usage.copies for node in status(hosts.reader)) == 2)


def test_without_a_node_prefetch_holds_the_last_version_that_it_has_returned(daemons, caplog):
    daemon = daemons.start()
    writer = daemons.connect(daemon).weights("w", keep=1)
    reader = (client := daemons.connect(daemon, host_id="no node")).weights("w")
    for version in (1, 2):
        writer.publish(version, {"step": version})
        assert reader.prefetch(after=version - 1) == version
    writer.publish(3, {})
    eventually(lambda: sum(node.usage.copies for node in status(client)) == 4)
    assert reader.load(version=2) == (2, {"step": 2})
    assert caplog.text.count("this host has no node") == 1


@pytest.mark.parametrize("form", [dict, dict.items])
def test_a_small_step_of_wide_masters_sends_little_once_they_are_cast(daemons, stack, form):
    hosts, rng = Hosts(daemons, stack), np.random.default_rng(0)
    writer, reader = hosts.writer.weights("w"), hosts.reader.weights("w")
    masters = {f"layer {number}": rng.random(MIB + 1, np.float32) + 1 for number in range(9)}
    for version, (least, most) in enumerate([(1, 1.01), (0.005, 0.03)]):
        before, masters = hosts.proxy.passed["down"], {n: m + 1e-5 for n, m in masters.items()}
        writer.publish(version, form(masters), dtype=np.float16)
        assert np.array_equal(reader.load()[1]["layer 8"], masters["layer 8"].astype(np.float16))
        assert least < (hosts.proxy.passed["down"] - before) / (18 * MIB) < most
