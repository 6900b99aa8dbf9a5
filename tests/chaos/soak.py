"""Runs a queue for a million items, and checks that no process and no journal grows.

A queue remembers 1,048,576 keys, so that many items pass before the measurement begins.
"""

import argparse
import contextlib
import sys
import tempfile
import threading
from pathlib import Path

import psutil

from shuffled.base.units import MIB
from shuffled.protocol.kinds.queue import MAX_KEYS
from tests.support import Daemons

BATCH_SIZE, COMMIT_EVERY, SAMPLES = 50, 20, 10
MOST_GROWTH_MIB = 8


def produce(queue, count):
    with queue:
        for start in range(0, count, 100):
            keys = range(start, start + 100)
            queue.put_many([key.to_bytes(8) * 32 for key in keys[:-1]], keys=keys[:-1])
            queue.put(keys[-1].to_bytes(8) * 32, key=keys[-1])
        queue.finish()


def soak(daemons, warm_up, count):
    registry = daemons.start("--registry-only")
    node = daemons.start("--join", registry.address, "--memory", "64MiB")
    queue = daemons.connect(registry).queue("soak")
    processes = {"registry": registry.pid, "node": node.pid, "client": None}
    producer = threading.Thread(target=produce, args=[queue, warm_up + count])
    producer.start()
    with queue:
        batches = queue.loader(BATCH_SIZE)
        for step, items in enumerate(batches, 1):
            keys = range((done := step * BATCH_SIZE) - BATCH_SIZE, done)
            assert items == [(key.to_bytes(8) * 32, key, None) for key in keys], "wrong rows"
            if step % COMMIT_EVERY == 0:
                queue.commit(batches.state_dict())
            if done >= warm_up and (done - warm_up) % (count // SAMPLES) == 0:
                sizes = {k: psutil.Process(pid).memory_info().rss for k, pid in processes.items()}
                journal = (file.stat().st_size for file in daemons.folder.glob("dir/*.sqlite*"))
                yield done, {k: v / MIB for k, v in (sizes | {"journal": sum(journal)}).items()}
    producer.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=1_000_000, help="a multiple of 1000")
    parser.add_argument("--warm-up", type=int, default=MAX_KEYS // 100_000 * 100_000 + 100_000)
    arguments, samples = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for done, sizes in soak(Daemons(stack, Path(folder)), arguments.warm_up, arguments.items):
            print(f"{done:9} items", *(f"{k} {v:6.1f} MiB" for k, v in sizes.items()), sep="  ")
            samples.append(sizes)
    grown = [name for name, size in sizes.items() if size > samples[0][name] + MOST_GROWTH_MIB]
    print(f"these have grown: {grown}" if grown else "each item once, and nothing has grown")
    return bool(grown)


if __name__ == "__main__":
    sys.exit(main())
