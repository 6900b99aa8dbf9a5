"""A peer-to-peer shuffle and block transfer service.

The public interface is the names in this module, in `shuffled.aio`, and in the adapters
`shuffled.torch`, `shuffled.spark`, `shuffled.dask` and `shuffled.ray`. All else is private.
"""

import importlib
from types import ModuleType

from shuffled import aio
from shuffled.client.blocking import Client, Dataset, Loader, Shuffle, connect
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
    "Dataset",
    "DeadlineError",
    "LimitError",
    "Loader",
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


def __getattr__(name: str) -> ModuleType:
    """An adapter is imported on first use, and with it its engine."""
    if name not in ("torch", "spark", "dask", "ray"):
        raise AttributeError(f"module 'shuffled' has no attribute {name!r}")
    return importlib.import_module(f"shuffled.{name}")
