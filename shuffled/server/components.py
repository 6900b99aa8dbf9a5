"""What a process shows of itself to its HTTP side."""

from collections.abc import Callable
from dataclasses import dataclass

from shuffled.base.address import Address
from shuffled.base.watched import Watched
from shuffled.net.credentials import Credentials
from shuffled.net.tls import Certified
from shuffled.registry.service import RegistryService
from shuffled.server.node import StorageNode
from shuffled.server.relay import Relay


@dataclass(frozen=True)
class RegistryComponents:
    service: RegistryService
    relay: Relay
    address: Address  # at which its own process reaches it


@dataclass(frozen=True)
class Components:
    credentials: Credentials
    monitoring_token: Watched[str] | None
    certified: Watched[Certified] | None
    host_id: str
    why_not_ready: Callable[[], str | None]
    node: StorageNode | None
    registry: RegistryComponents | None

    @property
    def is_standby(self) -> bool:
        return self.registry is not None and not self.registry.service.is_leading
