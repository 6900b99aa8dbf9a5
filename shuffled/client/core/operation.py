"""One call on a shuffle or a dataset."""

from typing import NamedTuple

from shuffled.base.deadline import Deadline
from shuffled.client.core.session import Session
from shuffled.protocol import registry as m
from shuffled.protocol.codec import Reply, Request
from shuffled.transfer.locations import Locator


class Operation(NamedTuple):
    session: Session
    locator: Locator
    collection: bytes
    spec: m.Spec
    doing: str  # such as "reading shuffle 'x'"
    timeout: float | None

    def deadline(self) -> Deadline:
        """A new one. A read has one for each fetch, as the consumer's time does not count."""
        return self.session.deadline(self.doing, self.timeout)

    async def call(self, request: Request[Reply]) -> Reply:
        return await self.session.registry.call(request, self.deadline())
