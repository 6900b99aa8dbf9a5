"""Kills, freezes and cuts off the leader of three registries, and makes their database fail."""

import argparse
import asyncio
import contextlib
import functools
import logging
import os
import random
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import shuffled
from shuffled import ShuffledError
from shuffled.base.address import Addresses
from shuffled.base.tasks import Background
from shuffled.net.connection import Counters
from shuffled.net.credentials import Credentials
from shuffled.protocol import registry as m
from shuffled.protocol.common import Name
from shuffled.transfer.registry_client import RegistryClient
from tests import postgres
from tests.chaos.queues import QueueRound
from tests.support import TOKEN, Daemons, Proxy, assert_whole, eventually, fill
from tests.web import Site


class Run:
    def __init__(self, stack, seed):
        self.rng = random.Random(seed)
        self.servers = stack.enter_context(contextlib.ExitStack())  # They outlast the workers.
        self.server = self.new_server(None)
        database = self.server.new_database()
        self.server.configure("synchronous_standby_names", "*")  # which each replica inherits
        self.replica = self.new_server(self.server)
        daemons = Daemons(stack, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        self.links = {}  # each registry, with its way to the database
        for _ in range(3):
            link = stack.enter_context(Proxy(self.server.address))
            self.links[daemons.start("--journal", self.server.url(database, link.address))] = link
        addresses = ",".join(registry.address for registry in self.links)
        for _ in range(2):
            daemons.start("--join", addresses)
        self.connect = functools.partial(shuffled.connect, addresses, token=TOKEN, timeout=90)
        self.client = stack.enter_context(self.connect())
        self.queue_rounds = self.acknowledged = self.answers = 0
        self.failures, self.is_over = [], threading.Event()

    def new_server(self, replica_of):
        resources = self.servers.enter_context(contextlib.ExitStack())
        server = postgres.Server(resources, replica_of)
        server.remove = resources.close
        return server

    def work(self):
        """Each round depends on all that the round before was promised."""
        earlier = fill(self.client, "0", maps=2, rows=50)
        while not self.is_over.wait(0.1):
            number = self.acknowledged + 1
            assert self.client.put("count", number, overwrite=True) == number, "a put was forgotten"
            self.acknowledged = number
            later = fill(self.client, str(number), maps=2, rows=50)
            assert_whole(earlier, rows=50)
            earlier.release()
            earlier = later

    def work_on_queues(self):
        while not self.is_over.wait(0.1):
            QueueRound(self.connect, f"queue {self.queue_rounds}", self.queue_rounds, 2).run(
                self.client
            )
            self.queue_rounds += 1

    async def watch(self):
        """Asks each registry alone, even a frozen one. A second leader would give an old answer."""

        async def ask(channel, least):
            with contextlib.suppress(ShuffledError):
                found = await channel.call(m.Lookup(Name("default", "count")))
                self.answers += 1
                if (found.version if found else 0) < least:
                    self.failures.append("a registry answered after it was replaced")

        places = [Addresses.parse(registry.address, "") for registry in self.links]
        clients = [RegistryClient(at, Credentials.load(TOKEN), None, Counters()) for at in places]
        questions = Background()
        for client in clients:
            client.start()
        while not self.is_over.is_set():
            for channel in filter(None, (client.channel for client in clients)):
                questions.start(ask(channel, self.acknowledged))
            await asyncio.sleep(0.1)
        await asyncio.gather(questions.close(), *(client.close() for client in clients))

    def leader(self, but=None):
        others = (registry for registry in self.links if registry is not but)
        return next((r for r in others if Site(r.address).get("/readyz").status == 200), None)

    @contextlib.contextmanager
    def kill(self, leader):
        leader.kill()
        yield
        leader.restart()

    @contextlib.contextmanager
    def freeze(self, leader):
        os.kill(leader.pid, signal.SIGSTOP)
        yield
        os.kill(leader.pid, signal.SIGCONT)

    @contextlib.contextmanager
    def cut_off(self, leader):
        """From the database, and without a sign."""
        link = self.links[leader]
        link.target = None
        for _ in range(2):
            link.spoil("up", 0, "stall")
        yield
        link.target, link.faults = self.server.address, []
        link.cut_all()

    @contextlib.contextmanager
    def restart_database(self, _):
        self.server.stop()
        time.sleep(self.rng.uniform(0, 4))
        self.server.start()
        yield

    @contextlib.contextmanager
    def fail_over_database(self, _):
        """To its synchronous replica, while the old connections stay open and silent."""
        for link in self.links.values():
            link.target = None
            link.silence_all()
        self.server.remove()
        self.replica.promote()
        self.server, self.replica = self.replica, self.new_server(self.replica)
        for link in self.links.values():
            link.target = self.server.address
        yield
        for link in self.links.values():
            link.cut_silent()

    def strike(self):
        """Returns the seconds until a registry was ready, and until a put had gone through."""
        of_database = [self.restart_database, self.fail_over_database]
        fault = self.rng.choice([self.kill, self.freeze, self.cut_off, *of_database])
        leader = eventually(self.leader, 30)
        time.sleep(self.rng.uniform(0, 0.5))
        with fault(leader):
            began, before = time.monotonic(), self.acknowledged
            but = None if fault in of_database else leader
            eventually(lambda: time.sleep(0.1) or self.leader(but), 60)
            ready_s = time.monotonic() - began
            eventually(lambda: self.failures or self.acknowledged > before + 1, 90)
            return fault.__name__, ready_s, time.monotonic() - began

    def guarded(self, job):
        try:
            job()
        except Exception as error:
            self.failures.append(repr(error))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.getLogger("shuffled").setLevel(logging.ERROR)
    with contextlib.ExitStack() as stack:
        run, times = Run(stack, arguments.seed), {}
        for job in (run.work, run.work_on_queues, lambda: asyncio.run(run.watch())):
            (thread := threading.Thread(target=run.guarded, args=[job])).start()
            stack.callback(thread.join)
        stack.callback(run.is_over.set)
        for _ in range(arguments.faults):
            if not run.failures:
                name, *seconds = run.strike()
                times.setdefault(name, []).append(seconds)
    for name, rows in sorted(times.items()):
        ready_s, call_s = map(max, zip(*rows, strict=True))
        worst = f"at worst {ready_s:.1f} s to a leader and {call_s:.1f} s to a whole round"
        print(f"{name}: {len(rows)} times, {worst}")
    rounds = f"{run.acknowledged} rounds, {run.queue_rounds} queues"
    verdict = f"{rounds}, {run.answers} answers: nothing lost, never two leaders"
    print(*run.failures[:10] or [verdict], sep="\n")
    return bool(run.failures)


if __name__ == "__main__":
    sys.exit(main())
