"""What surviving restarts costs: persisted copies, and a journal in PostgreSQL."""

import asyncio
import contextlib
import itertools
import tempfile
import time
from pathlib import Path

import numpy as np

import shuffled
from bench.contenders import bulk_words
from shuffled.base.units import MIB
from tests import postgres
from tests.support import TOKEN, Daemons, eventually, status

BLOCKS, BLOCK_BYTES = 64, 16 * MIB
COPIES = 10_000
COMMITS = 1000


@contextlib.contextmanager
def _daemons():
    with contextlib.ExitStack() as stack:
        yield Daemons(stack, Path(stack.enter_context(tempfile.TemporaryDirectory())))


@contextlib.contextmanager
def writes(*flags, pause_s=0.0):
    """The seconds within `put`, for 1 GiB. With pauses, the disk keeps up with the writer."""
    words = bulk_words(BLOCK_BYTES)

    def run():
        seconds = 0.0
        for number in range(BLOCKS):
            began = time.perf_counter()
            client.put(str(number), words)
            seconds += time.perf_counter() - began
            time.sleep(pause_s)
        assert client.get("0").sum() == words.sum()
        for name in client.list():
            client.delete(name)
        eventually(lambda: not status(client)[0].usage.disk_bytes, 60)
        return seconds

    with _daemons() as daemons:
        client = daemons.connect(daemons.start(*flags))
        yield run


@contextlib.contextmanager
def start(copies):
    """The seconds from the start of a node's process until its last copy has been read."""

    def run():
        node.process.terminate()
        node.process.wait()
        began = time.perf_counter()
        node.restart()
        assert client.get(str(copies - 1)) == copies - 1
        return time.perf_counter() - began

    with _daemons() as daemons:
        client = daemons.connect(registry := daemons.start("--registry-only"))
        node = daemons.start("--join", registry.address, "--persist", "--grace", 300)
        for number in range(copies):
            client.put(str(number), number)
        yield run


@contextlib.contextmanager
def commits(writers, *, in_postgres):
    """The seconds for many tiny writes. Both journals are in the temporary folder."""
    names = itertools.count()

    async def run():
        async with await shuffled.aio.connect(registry.address, token=TOKEN) as client:
            shuffle = await client.shuffle(f"s{next(names)}", maps=COMMITS, partitions=1, by="id")

            async def write(first):
                for number in range(first, COMMITS, writers):
                    await shuffle.write(number, {"id": np.array([number])})

            began = time.perf_counter()
            await asyncio.gather(*map(write, range(writers)))
            seconds = time.perf_counter() - began
            assert await shuffle.missing() == []
            await shuffle.release()
            return seconds

    with _daemons() as daemons:
        flags = ["--registry-only"]
        if in_postgres:
            server = postgres.Server(daemons.stack)
            flags = ["--journal", server.url(server.new_database())]
        daemons.start("--join", (registry := daemons.start(*flags)).address)
        yield lambda: asyncio.run(run())
