"""Large memory is used again once it is dropped, and never while anything can still see it."""

import gc
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from shuffled.base.units import MIB
from shuffled.rows import ranges, recycling


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(recycling, "_RSS_WATCHERS", ("a watching engine",))
    monkeypatch.setattr(recycling, "take", (pool := recycling.Pool()).take)
    return pool


def mapped_bytes(pool):
    return sum(block.size_bytes for block in pool._blocks)


@pytest.mark.parametrize(
    "view_of", [lambda a: a[8:].view("i8")[::2], memoryview, pa.py_buffer, pa.array]
)
def test_memory_is_used_again_only_after_its_last_view(pool, view_of):
    address = (array := ranges.allocate(3 * MIB)).ctypes.data
    cycle = [view_of(array)]
    cycle.append(cycle)
    del array
    assert (other := ranges.allocate(3 * MIB)).ctypes.data != address
    del cycle
    gc.collect()
    assert ranges.allocate(len(other) + 100).ctypes.data == address


def test_a_drop_runs_no_code_that_could_swallow_an_interrupt(pool):
    array, events = ranges.allocate(MIB), []
    sys.setprofile(lambda _, event, __: events.append(event))
    del array
    sys.setprofile(None)
    assert "call" not in events
    assert len(pool._spares) == 1


def test_spares_make_way_for_blocks_of_other_sizes(pool):
    for size_mib in (200, 3, 50, 7, 100, 20):
        held = [ranges.allocate(size_mib * MIB) for _ in range(200 // size_mib)]
        assert mapped_bytes(pool) < 200 * MIB * 1.25 + recycling.SLACK_BYTES
        assert all(each.base._owner.size_bytes <= 1.25 * len(each) for each in held)
        del held


def test_idle_spares_are_unmapped_and_the_thread_ends(pool, monkeypatch):
    monkeypatch.setattr(recycling, "KEEP_SPARES_S", 0.01)
    before = set(threading.enumerate())
    for _ in range(2):
        held = ranges.allocate(MIB)
        [thread] = set(threading.enumerate()) - before
        time.sleep(0.02)
        held[:] = 1
        del held
        thread.join(30)
        assert not any([thread.is_alive(), pool._blocks, pool._spares])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_kernel_may_take_the_pages_of_a_spare(pool):
    def offered_bytes():
        return (
            int(Path("/proc/self/smaps_rollup").read_text().split("LazyFree:")[1].split()[0]) << 10
        )

    (array := ranges.allocate(32 * MIB))[:] = 1
    before = offered_bytes()
    del array
    assert offered_bytes() > before + 16 * MIB


def test_little_is_kept_beside_an_engine_that_watches_the_rss(pool, monkeypatch):
    monkeypatch.setitem(sys.modules, "a watching engine", sys)
    held = [ranges.allocate(size_mib * MIB) for size_mib in (100, *[10] * 20)]
    del held
    assert 0 < mapped_bytes(pool) <= 64 * MIB


def test_threads_never_share_a_block(pool):
    def work(mark):
        for turn in range(300):
            (array := ranges.allocate((1 + turn % 3) * MIB))[:64] = mark
            time.sleep(0)
            assert (array[:64] == mark).all()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_has_its_own_memory_and_no_spares(pool):
    (held := ranges.allocate(MIB))[:] = 1
    ranges.allocate(2 * MIB)
    if not (pid := os.fork()):
        pool.forget()
        held[:] = 2
        del held
        os._exit(len(pool._spares))
    assert os.waitpid(pid, 0)[1] == 0
    assert (held == 1).all()


def test_too_much_is_a_memory_error(pool):
    with pytest.raises(MemoryError):
        ranges.allocate(1 << 60)


def test_without_a_thread_nothing_is_kept(pool, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert ranges.allocate(MIB).dtype == np.uint8
    assert not any([pool._blocks, pool._spares])
