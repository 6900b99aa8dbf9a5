"""What a process shows of itself to its HTTP side."""

from collections.abc import Callable
from dataclasses import dataclass

from shuffled.config import Address
from shuffled.registry.service import RegistryService
from shuffled.server.node import Node
from shuffled.server.relay import Relay
from shuffled.wire.tls import Credentials


@dataclass(frozen=True)
class RegistryParts:
    service: RegistryService
    relay: Relay
    address: Address  # at which its own process reaches it


@dataclass(frozen=True)
class Parts:
    credentials: Credentials
    host_id: str
    why_not_ready: Callable[[], str | None]
    node: Node | None
    registry: RegistryParts | None
