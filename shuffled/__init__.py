"""A peer-to-peer shuffle and block transfer service.

The public interface is the names in this module and in `shuffled.aio`. All else is private.
"""

from shuffled import aio
from shuffled.client.blocking import Client, Shuffle, connect
from shuffled.client.client import Node
from shuffled.client.cluster import LocalCluster
from shuffled.config import VERSION as __version__  # noqa: N811
from shuffled.errors import (
    AbortedError,
    AuthError,
    ConflictError,
    CorruptionError,
    DataLostError,
    DeadlineError,
    LimitError,
    OutOfSpaceError,
    ReleasedError,
    SchemaError,
    ShuffledError,
    UnreachableError,
)

__all__ = [
    "AbortedError",
    "AuthError",
    "Client",
    "ConflictError",
    "CorruptionError",
    "DataLostError",
    "DeadlineError",
    "LimitError",
    "LocalCluster",
    "Node",
    "OutOfSpaceError",
    "ReleasedError",
    "SchemaError",
    "Shuffle",
    "ShuffledError",
    "UnreachableError",
    "__version__",
    "aio",
    "connect",
]
