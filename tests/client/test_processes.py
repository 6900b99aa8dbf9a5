"""The client among threads, loops, forks and signals."""

import asyncio
import concurrent.futures
import gc
import multiprocessing
import pickle
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
import uvloop

import shuffled
from shuffled.base.units import MIB
from shuffled.client import event_loop
from tests.support import (
    assert_whole,
    eventually,
    fill,
    free_port,
    has_ended,
    numbered,
    python,
    status,
)


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_the_asyncio_client_has_the_same_interface(client, cluster, namespace, run):
    async def batches(map_id):
        yield numbered(map_id, 100_000)

    async def main():
        options = {"token": cluster.token, "namespace": namespace}
        async with await shuffled.aio.connect(cluster.address, **options) as client:
            shuffle = await client.shuffle("s", maps=40, partitions=3, by="key")
            reading = asyncio.create_task(shuffle.read_all(0))
            await asyncio.gather(*(shuffle.write(m, batches(m)) for m in range(40)))
            rows = sum([len(batch["id"]) async for batch in shuffle.read(0)])
            assert rows == len((await reading)["id"]) == (await shuffle.sizes())[0].rows
            await client.put("v", [1])
            assert await client.get("v") == [1]
        assert len(asyncio.all_tasks()) == 1

    run(main())
    assert_whole(client.shuffle("s", maps=40, partitions=3), 100_000)


def test_both_clients_have_the_same_methods():
    for name in ("Client", "Shuffle"):
        blocking, asynchronous = (dir(getattr(module, name)) for module in (shuffled, shuffled.aio))
        assert [n for n in blocking if n[0] != "_"] == [n for n in asynchronous if n[0] != "_"]


async def test_the_blocking_client_works_inside_a_running_loop(client):
    assert_whole(fill(client))


def test_one_client_serves_many_threads(client):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: assert_whole(fill(client, f"s{n}")), range(16)))
    assert len(client.list()) == 16


def write_and_close(client, shuffle, map_id):
    shuffle.write(map_id, numbered(map_id))
    client.close()


@pytest.mark.filterwarnings("ignore:.*use of fork.. may lead:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_copy_in_another_process_owns_nothing_of_its_parents(new_cluster, stack, method):
    cluster, other = new_cluster(nodes=0)
    other.close()  # or the only node would wait for it at the end
    client = stack.enter_context(cluster.connect(serve=True, timeout=30))
    shuffle = client.shuffle("s", maps=3, partitions=2, by="key")
    shuffle.write(0, numbered(0))
    for map_id in (1, 2):
        context = multiprocessing.get_context(method)
        child = context.Process(target=write_and_close, args=(client, shuffle, map_id))
        child.start()
        child.join()
        assert child.exitcode == 0
    assert_whole(shuffle)
    assert client.stats()["retries"] == 0


def test_a_fork_does_not_keep_its_dead_parents_data_alive(client, cluster, namespace):
    program = """if True:
        import os, sys, shuffled
        client = shuffled.connect(sys.argv[1], token=sys.argv[2], namespace=sys.argv[3])
        shuffle = client.shuffle("s", maps=1, partitions=1, ttl=0)
        if os.fork() == 0:
            print("forked", flush=True)
            sys.stdin.read()
        os._exit(0)
    """
    command = [sys.executable, "-Wignore", "-c", program, cluster.address, cluster.token, namespace]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"forked\n"
        eventually(lambda: client.list() == [])


def test_dropped_copies_and_abandoned_reads_leave_nothing_behind(client, cluster):
    shuffle = client.shuffle("s", maps=4, partitions=1, by="key")
    for map_id in range(4):
        shuffle.write(map_id, {"key": np.arange(24), "x": np.zeros((24, MIB), np.uint8)})
    processes = [psutil.Process(), *(psutil.Process(node.pid) for node in cluster.nodes)]

    async def count_tasks():
        return len(asyncio.all_tasks())

    def resources():
        gc.collect()
        return np.array(
            [event_loop.run(count_tasks()), *(process.num_fds() for process in processes)]
        )

    next(shuffle.read(0))
    before, before_bytes = resources(), processes[0].memory_info().rss
    for _ in range(100):
        next(shuffle.read(0))
        next(pickle.loads(pickle.dumps(shuffle)).read(0))
    eventually(lambda: (resources() <= before + np.array([0, 16, 8, 8])).all())  # idle connections
    assert processes[0].memory_info().rss < before_bytes + 400 * MIB


@pytest.mark.parametrize("name", [name for name in shuffled.__all__ if name.endswith("Error")])
def test_errors_survive_pickling(name):
    kind = getattr(shuffled, name)
    has_ids = kind in (shuffled.DeadlineError, shuffled.DataLostError)
    copy = pickle.loads(pickle.dumps(kind("why", [3]) if has_ids else kind("why")))
    assert (type(copy), str(copy)) == (kind, "why")
    assert isinstance(copy, shuffled.ShuffledError)
    assert not has_ids or copy.missing == [3]


def test_the_library_leaves_its_host_alone(tmp_path):
    program = """if True:
        import asyncio, logging, random, signal, sys
        def state():
            handlers = list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)))
            loop = asyncio.new_event_loop()
            loop.close()
            return handlers, type(loop), logging.root.handlers[:], random.getstate()
        before = state()
        import shuffled
        with shuffled.LocalCluster(1) as cluster, cluster.connect() as client:
            client.put("v", 1)
        print(state() == before, {"pyarrow", "torch", "pandas", "aiohttp"} & set(sys.modules))
    """
    assert python(program, env={"ALL_PROXY": f"http://127.0.0.1:{free_port()}"}) == "True set()"


@pytest.mark.parametrize(
    "start",
    ["atexit.register(job)", "Thread(target=lambda: main_thread().join() or job()).start()"],
)
def test_the_first_call_may_come_after_the_main_thread_has_ended(start):
    program = f"""if True:
        import atexit, shuffled
        from threading import Thread, main_thread
        def job():
            with shuffled.LocalCluster(1) as cluster, cluster.connect() as client:
                client.put("v", 1)
                print(client.get("v"))
        {start}
    """
    assert python(program) == "1"


def test_a_client_works_after_the_main_thread_has_ended(client, cluster, namespace):
    program = """if True:
        import atexit, sys, numpy, shuffled
        client = shuffled.connect(sys.argv[1], token=sys.argv[2], namespace=sys.argv[3])
        atexit.register(lambda: print(client.get("v").sum()))
        client.put("v", numpy.ones(1 << 20, int))
    """
    assert python(program, cluster.address, cluster.token, namespace) == str(1 << 20)


def test_an_event_after_python_has_ended_does_not_crash_the_process():
    """The loop's timer falls due while an exit handler of a C library runs, as those of CUDA do."""
    program = """if True:
        import asyncio, atexit, ctypes, time
        atexit.register(lambda: (print(event_loop.run(asyncio.sleep(0, "last"))), time.sleep(0.05)))
        from shuffled.client import event_loop
        libc = ctypes.CDLL(None)
        libc.__cxa_atexit(libc.usleep, ctypes.c_void_p(900_000), None)
        async def tick():
            asyncio.get_running_loop().call_later(0.6, print)
        event_loop.run(tick())
    """
    assert python(program) == "last"


def test_a_client_works_after_a_program_has_run_the_exit_handlers_itself():
    program = """if True:
        import asyncio, atexit
        from shuffled.client import event_loop
        for step in range(3):
            print(event_loop.run(asyncio.sleep(0, step)), end="")
            atexit._run_exitfuncs()
    """
    assert python(program) == "012"


def test_ctrl_c_ends_a_wait_and_leaves_the_client_and_its_cluster_usable():
    program = """if True:
        import logging, os, signal, shuffled
        class Interrupt(logging.Handler):
            def emit(self, record):
                os.killpg(0, signal.SIGINT)
        os.setsid()
        logging.root.addHandler(Interrupt())
        with shuffled.LocalCluster(1) as cluster, cluster.connect() as client:
            try:
                client.get("never", timeout=4)
            except KeyboardInterrupt:
                print(client.put("v", 1))
    """
    assert python(program) == "1"


def test_the_event_loop_goes_on_wherever_ctrl_c_strikes_a_read():
    program = """
import asyncio
from shuffled.client import event_loop
from tests.interrupts import interrupts

async def numbers():
    for number in range(3):
        yield await asyncio.sleep(0.001, number)

for iterate in (event_loop.iterate, event_loop.iterate_ahead):
    for interrupted in interrupts():
        event_loop.run(asyncio.sleep(0.003))
        with interrupted:
            found = list(iterate(numbers()))
    print(found)
"""
    assert python(program, env={"PYTHONWARNINGS": "ignore"}).splitlines() == ["[0, 1, 2]"] * 2


def test_ctrl_c_during_a_clusters_start_ends_its_children_quietly():
    program = """if True:
        import time, psutil, shuffled
        from shuffled.server.child import Child
        def interrupted(_):
            time.sleep(0.05)
            raise KeyboardInterrupt
        Child.wait_until_ready = interrupted
        try:
            shuffled.LocalCluster(2)
        except KeyboardInterrupt:
            print(psutil.Process().children())
    """
    assert python(program) == "[]"


def test_a_cluster_starts_in_a_process_without_standard_input():
    program = """if True:
        import os, shuffled
        os.close(0)
        with shuffled.LocalCluster(1) as cluster, cluster.connect() as client:
            print(client.put("v", 1))
    """
    assert python(program) == "1"


def test_children_end_with_a_parent_that_is_killed(tmp_path):
    program = """if True:
        import sys, shuffled
        cluster = shuffled.LocalCluster(1, dir=sys.argv[1])
        client = cluster.connect(serve=True, dir=sys.argv[1])
        print(flush=True)
        sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, tmp_path], **pipes) as parent:
        parent.stdout.readline()
        children = psutil.Process(parent.pid).children()
        parent.send_signal(signal.SIGKILL)
    assert len(children) == 3
    eventually(lambda: all(has_ended(child.pid) for child in children))
    assert list(tmp_path.iterdir()) == []


def copies(client):
    return {node.info.name: node.usage.copies for node in status(client)}


def test_writes_go_to_the_named_node_else_the_own_else_the_daemons_on_this_host(daemons):
    registry = daemons.start("--name", "far", "--host-id", "another machine")
    for name in ("a", "b"):
        daemons.start("--join", registry.address, "--name", name)
    own = daemons.connect(registry, serve=True, name="own")
    fill(own, "own", maps=1)
    fill(daemons.connect(registry), "spread", maps=4)
    fill(daemons.connect(registry, node="far"), "named", maps=3)
    eventually(lambda: copies(own) == {"own": 1, "a": 2, "b": 2, "far": 3})


def test_a_wait_for_nodes_says_which_came(client):
    assert [node.state for node in client.wait_for_nodes(2)] == ["live", "live"]
    with pytest.raises(shuffled.DeadlineError, match="for 8 nodes.*2 came.*'node-0'.*'node-1'"):
        client.wait_for_nodes(8, timeout=0.1)


def test_a_write_without_nodes_says_so(new_cluster):
    with pytest.raises(shuffled.DeadlineError, match="no live node"):
        new_cluster(nodes=0, timeout=0.2)[1].put("v", 1)


def test_closing_a_client_ends_its_waits(cluster):
    client = cluster.connect()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.get, "never")
        client.nodes()
        client.close()
        with pytest.raises(shuffled.ShuffledError, match="closed"):
            waiting.result()


def test_connecting_goes_wrong_clearly(cluster, tmp_path):
    with pytest.raises(ValueError, match="LocalCluster"):
        shuffled.connect()
    with pytest.raises(shuffled.UnreachableError, match="refused.*shuffled serve"):
        shuffled.connect(f"127.0.0.1:{free_port()}", timeout=0.1)
    with pytest.raises(TypeError, match="serve=True"):
        cluster.connect(memory="1GiB")
    with pytest.raises(TypeError, match="'memroy'"):
        shuffled.LocalCluster(memroy=1)
    with pytest.raises(ValueError, match="--memory must be a size"):
        shuffled.LocalCluster(memory="lots")
    (tmp_path / "file").touch()
    with pytest.raises(shuffled.ShuffledError, match="could not start.*file"):
        cluster.connect(serve=True, dir=tmp_path / "file")
