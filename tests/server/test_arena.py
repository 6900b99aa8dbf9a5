"""Who pays for a node's arena, and who keeps it."""

import asyncio
import ctypes
import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import shuffled
from shuffled.base.units import KIB, MIB
from shuffled.net import shared_memory
from shuffled.server.store.memory import MemoryTier
from tests.limits import command_with
from tests.memory import arena_descriptors, borrower
from tests.support import eventually, fill_dataset, has_ended, python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

PR_SET_THP_DISABLE = 41


@pytest.fixture(params=["as it is", "without huge pages", "an old kernel", "a sandbox"])
def kernel(request, monkeypatch):
    if request.param in ("an old kernel", "a sandbox"):
        for advice in ("_MADV_COLLAPSE", "_MADV_POPULATE_READ"):
            monkeypatch.setattr(shared_memory, advice, 9999)
    if request.param == "a sandbox":  # which releases no page
        monkeypatch.setattr(shared_memory, "_PUNCH_HOLE_AND_KEEP_SIZE", 1 << 20)
    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_THP_DISABLE, request.param == "without huge pages", 0, 0, 0)
    yield request.param
    prctl(PR_SET_THP_DISABLE, 0, 0, 0, 0)


async def test_the_node_touches_each_page_first_and_stays_within_its_limit(kernel):
    tier, rng, held = MemoryTier(16 * MIB, asyncio.Event(), shared=True), random.Random(0), {}
    used = tier.arena.shared_bytes
    try:
        for number in range(150):
            sizes = [rng.randint(1, rng.choice([9 * KIB, 300 * KIB, 4 * MIB])) for _ in range(3)]
            made = await asyncio.gather(*(tier.allocate(number, 0, size) for size in sizes))
            await tier.pages._background.wait()
            before = used()
            for segment in filter(None, made):
                np.asarray(segment.view)[:] = held[segment] = rng.randint(1, 255)
            assert used() == before <= 16 * MIB
            if None in made:
                assert kernel == "a sandbox" or tier.used_bytes > 11 * MIB
                for segment in rng.sample(list(held), len(held) // 3):
                    assert (np.asarray(segment.view) == held.pop(segment)).all()
                    tier.free([segment])
        tier.free(list(held))
        assert await tier.allocate(1, 0, 15 * MIB)
    finally:
        await tier.close()


@pytest.mark.parametrize("step", [100, 50_000], ids=["on the loop", "on the caller's thread"])
def test_a_read_of_released_data_leaves_no_pages_behind(daemons, step):
    node = daemons.start(command=command_with(IDLE_S=0.2))
    reader, [arena] = daemons.connect(node), arena_descriptors(node.pid)
    dataset = fill_dataset(reader, sizes=[500_000])
    dataset.take([0])
    daemons.connect(node).delete("d")
    eventually(lambda: arena.stat().st_blocks == 0)
    with pytest.raises(shuffled.ReleasedError):
        dataset.take(np.arange(0, 500_000, step))
    eventually(lambda: arena.stat().st_blocks == 0)


def arena_fields(pid, field):
    """The words after this field, for each arena that a process has mapped."""
    mappings = Path(f"/proc/{pid}/smaps").read_text().split("memfd:shuffled")[1:]
    return [each.split(f"\n{field}:")[1].split("\n")[0].split() for each in mappings]


def test_no_core_dump_has_the_arena(daemons):
    daemons.connect(node := daemons.start()).put("v", bytes(MIB))
    for pid in (node.pid, os.getpid()):
        assert {"dd" in flags for flags in arena_fields(pid, "VmFlags")} == {True}


@pytest.mark.parametrize("end", [signal.SIGINT, signal.SIGKILL], ids=["stopped", "killed"])
def test_the_arena_ends_with_its_node_although_a_client_is_stopped(daemons, end):
    node = daemons.start("--host-id", "here")
    daemons.connect(node, host_id="here").put("v", bytes(8 * MIB))
    [link], [sweeper] = arena_descriptors(node.pid), psutil.Process(node.pid).children()
    with borrower(node.address, "here"), link.open("rb") as arena:
        assert os.fstat(arena.fileno()).st_blocks * 512 > 8 * MIB
        os.kill(node.pid, end)
        eventually(lambda: os.fstat(arena.fileno()).st_blocks == 0)
    eventually(lambda: has_ended(sweeper.pid))


TOUCHING = """
import sys, numpy as np, shuffled
from tests.server.test_arena import MIB, arena_fields, eventually
from tests.support import TOKEN
from shuffled.transfer import arenas, footprint
arenas.MAX_TOUCHED_BYTES = footprint.MAX_TOUCHED_BYTES = 8 * MIB
clear, peaks = footprint.Footprint.clear, []
def mapped():
    return sum(int(size) for size, _ in arena_fields("self", "Rss")) // 1024
footprint.Footprint.clear = lambda self: (peaks.append(mapped()), clear(self))
with shuffled.connect(sys.argv[1], token=TOKEN) as client:
    shuffle = client.shuffle("s", maps=24, partitions=8, by="x")
    dataset = client.dataset("d", shards=24)
    for number in range(24):
        for each in (shuffle, dataset):
            each.write(number, {"x": np.arange(300_000)})
    client.put("v", bytes(60 * MIB))
    client.get("v")
    peak = max(*peaks, mapped())
    dataset.take(rows := np.arange(0, len(dataset), 1000))
    eventually(lambda: mapped() == 0)
    sys.modules["distributed.worker"] = sys
    peaks.clear()
    dataset.take(rows), shuffle.read_all(0)
    print(max(peak, *peaks, mapped()))
"""


def test_the_pages_that_a_client_touches_do_not_pile_up_in_its_rss(daemons):
    assert int(python(TOUCHING, daemons.start("--memory", "300MiB").address)) <= 40
