"""shuffled's own parts, put together as the daemon does, but in the simulated world."""

import asyncio
import itertools
import secrets
from pathlib import Path

from shuffled.client.caller import blocked_caller
from shuffled.client.client import Client
from shuffled.client.session import Options
from shuffled.config import Address, ServeSettings
from shuffled.registry.messages import NodeInfo
from shuffled.registry.service import RegistryService
from shuffled.server.node import Node
from shuffled.server.relay import Relay
from shuffled.tasks import Background, cancel
from shuffled.wire import messages
from shuffled.wire.connection import Connection
from shuffled.wire.tls import Credentials
from tests.simulation.world import Process

PORT = 7733
REGISTRY = Address("10.0.0.1", PORT)
CREDENTIALS = Credentials("token")


class Disk:
    """The journal's records. A dead process writes nothing more to it."""

    def __init__(self):
        self.rows = {}

    def journal(self, process):
        disk = self

        class Journal:
            def read(self):
                return [messages.unpack(kind, row) for (kind, _), row in disk.rows.items()]

            def write(self, changes):
                for record, saved in changes if not process.dead else ():
                    if saved:
                        disk.rows[type(record), record.key] = messages.pack(record)
                    else:
                        disk.rows.pop((type(record), record.key), None)

        return Journal()


class InlineThread:
    async def run(self, job):
        await asyncio.sleep(0)
        return job()


class Cluster:
    def __init__(self, loop, lease_s):
        self.loop, self.lease_s = loop, lease_s
        self.disk = Disk()
        self.nodes = {}  # by IP, those that run
        self.graveyard = []  # what each ended node held at its end
        self.registry = None
        self._numbers = itertools.count()
        self._settings = ServeSettings.from_flags(host_id="-", has_token=True)

    def _listen(self, process, services, main):
        connections = Background()

        async def serve(stream):
            async with (connection := Connection(stream)).serving():
                await services[await connection.admit(services, CREDENTIALS.token)](connection)

        async def live():
            try:
                await main
            finally:
                await connections.close()

        def accept(stream):
            if not process.dead:
                connections.start(serve(stream))

        self.loop.listeners[process.ip, PORT] = process, accept
        process.task = process.start(live())

    def start_registry(self):
        process = self.registry = Process("registry", REGISTRY.host)
        process.service = RegistryService(self.disk.journal(process), self.lease_s)
        relay = Relay(process.service)
        services = {
            "registry": process.service.serve,
            "relay": relay.serve_dialler,
            "tunnel": relay.serve_node,
        }
        self._listen(process, services, process.service.run())

    def start_node(self, ip, host_id):
        process = self.nodes[ip] = Process(f"node-{next(self._numbers)}", ip)
        info = process.info = NodeInfo(secrets.token_hex(8), process.name, ip, PORT, host_id)
        node = process.node = Node(
            info.incarnation, Path("unused"), self._settings, REGISTRY, CREDENTIALS, lambda _: info
        )
        self._listen(process, {"node": node.serve}, node.run(lambda: None))
        return process

    async def kill(self, process, silently=False):
        if process is self.registry:
            self.registry = None
        else:
            del self.nodes[process.ip]
            self.graveyard += [copy.held for copy in process.node.store.copies.values()]
        self.loop.kill(process, silently=silently)
        await asyncio.sleep(0)  # lets a task that has only just been made begin
        await cancel([process.task])

    def client(self, ip, host_id=None, timeout_s=60):
        process = Process("client", ip)
        process.context.run(blocked_caller.set, InlineThread())
        options = Options(REGISTRY, CREDENTIALS, "ns", timeout_s, "none", None, host_id)
        return process, Client(options)
