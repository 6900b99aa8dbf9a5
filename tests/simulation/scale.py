"""What a large cluster costs its registry."""

import asyncio
import gc
import random
import sys
import types

import numpy as np

from shuffled.base.units import format_size
from shuffled.protocol import codec
from tests.simulation import world
from tests.simulation.cluster import Cluster


def deep_bytes(root):
    seen, left, total = set(), [root], 0
    while left:
        item = left.pop()
        if id(item) not in seen and not isinstance(
            item, type | types.ModuleType | types.FunctionType
        ):
            seen.add(id(item))
            total += sys.getsizeof(item)
            left += gc.get_referents(item)
    return total


async def _measure(loop, nodes, maps, report):
    cluster = Cluster(loop, lease_s=30)
    cluster.start_registry()
    process, client = cluster.client("10.1.0.0")

    def phase(name):
        report(f"{name:<52}{cluster.registry.cpu_s:8.2f} s")
        cluster.registry.cpu_s = 0.0

    async def write(shuffle, first):
        for map_id in range(first, maps, nodes):
            await shuffle.write(map_id, {"id": np.array([map_id])})

    async def read(shuffle):
        ids = await shuffle.read_all(0, recompute=lambda n: shuffle.write(n, {"id": np.array([n])}))
        assert np.array_equal(ids["id"], np.arange(maps))

    async def main():
        for number in range(nodes):
            cluster.start_node(f"10.2.{number // 256}.{number % 256}", f"host-{number}")
        await client.wait_for_nodes(nodes)
        phase(f"{nodes:,} nodes join")
        await asyncio.sleep(10)
        phase("10 s of their heartbeats")
        shuffle = await client.shuffle("s", maps=maps, partitions=1, by="id")
        for first in range(0, nodes, 50):
            await asyncio.gather(*(write(shuffle, n) for n in range(first, min(first + 50, nodes))))
        phase(f"{maps:,} commits")
        await read(shuffle)
        phase("a read of all maps")
        state = cluster.registry.service.state
        table = codec.pack(state.collections.all[shuffle._id].table())
        await cluster.kill(next(iter(cluster.nodes.values())))
        await shuffle.missing()
        await read(shuffle)
        phase("a node is lost, and its maps are written again")
        memory_bytes = deep_bytes(state)
        await cluster.kill(cluster.registry)
        cluster.start_registry()
        await client.wait_for_nodes(nodes - 1)
        assert await shuffle.missing() == []
        phase("a restart, until all nodes have reported")
        await shuffle.release()
        phase("the release")
        report(f"{'its state in memory':<52}{format_size(memory_bytes):>10}")
        report(f"{'the location table':<52}{format_size(len(table)):>10}")
        await client.close()

    await process.start(main())


def measure(nodes, maps, report=print):
    """The times are the registry's own CPU time, without SQLite and sockets."""
    loop = world.Loop(random.Random(0), latency_s=0.0002)
    gc.disable()  # else the registry would pay for walking the objects of a thousand nodes
    try:
        world.run(loop, _measure(loop, nodes, maps, report))
    finally:
        gc.enable()
