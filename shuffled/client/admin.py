"""What the command line and the adapters may do beyond the public API. Its calls block."""

import dataclasses
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from shuffled.base.errors import ShuffledError
from shuffled.base.tasks import together
from shuffled.client import client as aio
from shuffled.client import diagnostics, event_loop
from shuffled.client.blocking import Client, Shuffle
from shuffled.client.core import draining
from shuffled.client.core.session import Connector, JobRun, Session
from shuffled.client.diagnostics import Finding
from shuffled.protocol import registry as m
from shuffled.protocol.monitoring import Survey

_DIGESTS_AT_ONCE = 32

T = TypeVar("T")


class Admin:
    def __init__(self, client: Client) -> None:
        self.aio = client._aio
        self._connector = client._aio._connector
        self.options = self._connector.options

    def _run(self, call: Callable[[Session], Awaitable[T]]) -> T:
        async def with_session() -> T:
            return await call(self._connector.session())

        return event_loop.run(with_session())

    def nodes(self) -> list[m.NodeStatus]:
        """Also those that have stopped answering."""
        return self._run(Session.list_nodes)

    def names(self, prefix: str = "", namespace: str | None = None) -> list[m.Entry]:
        """Without a namespace, those of all."""
        return self._run(lambda session: session.list_names(prefix, namespace))

    def leader(self) -> str | None:
        """The name of the registry, if others may stand by for it."""
        survey = self._run(lambda s: s.registry.call(Survey(), s.deadline("asking for the leader")))
        return survey.leader

    def drain(self, node: m.NodeInfo) -> Iterator[int]:
        """Move all copies off a node. Yields how many are left."""
        return event_loop.iterate(draining.drain(self._connector, node))

    def diagnose(self) -> list[Finding]:
        return self._run(diagnostics.examine)

    def in_namespace(self, namespace: str) -> Client:
        """Another client of the same cluster, which connects on first use."""
        return Client(aio.Client(Connector(dataclasses.replace(self.options, namespace=namespace))))

    def join_job(self, job: JobRun) -> None:
        self.options = self._connector.options = dataclasses.replace(self.options, job=job)

    def keep_alive(self, thing: object) -> None:
        """For as long as the client or one of its handles is."""
        self._connector.owned.append(thing)

    def interrupt(self, reason: ShuffledError) -> None:
        """Fail every running and later call of the client with this."""
        event_loop.run(self._connector.close(reason))


def live_digests(shuffle: Shuffle) -> list[bytes | None]:
    """That of each map, or None if the map has no live copy."""

    async def preview_all() -> list[m.OutputPreview]:
        operation, previews = await shuffle._aio._begin("looking at"), []
        for first in range(0, shuffle.maps, _DIGESTS_AT_ONCE):
            page = range(shuffle.maps)[first : first + _DIGESTS_AT_ONCE]
            previews += await together(
                operation.call(m.Preview(operation.collection, n)) for n in page
            )
        return previews

    return [preview.live_digest for preview in event_loop.run(preview_all())]
