"""A peer-to-peer shuffle and block transfer service.

The public interface is the names in this module, in `shuffled.aio`, and in the adapters
`shuffled.torch`, `shuffled.spark`, `shuffled.dask` and `shuffled.ray`. All else is private.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from shuffled import aio
from shuffled.base.errors import (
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
from shuffled.base.version import VERSION as __version__  # noqa: N811
from shuffled.client.blocking import (
    Client,
    Dataset,
    Loader,
    Mixture,
    Queue,
    QueueLoader,
    Shuffle,
    Stream,
    Weights,
    connect,
    mix,
)
from shuffled.client.client import Node
from shuffled.client.queue.loader import QueueItem
from shuffled.cluster.local import LocalCluster
from shuffled.loader.packing.rows import pack
from shuffled.rows.schemas.schema import Batch

__all__ = [
    "AbortedError",
    "AuthError",
    "Batch",
    "Client",
    "ConflictError",
    "CorruptionError",
    "DataLostError",
    "Dataset",
    "DeadlineError",
    "LimitError",
    "Loader",
    "LocalCluster",
    "Mixture",
    "Node",
    "OutOfSpaceError",
    "Queue",
    "QueueItem",
    "QueueLoader",
    "ReleasedError",
    "SchemaError",
    "Shuffle",
    "ShuffledError",
    "Stream",
    "UnreachableError",
    "Weights",
    "__version__",
    "aio",
    "connect",
    "mix",
    "pack",
]


if TYPE_CHECKING:
    from shuffled import dask as dask
    from shuffled import ray as ray
    from shuffled import spark as spark
    from shuffled import torch as torch
else:

    def __getattr__(name: str) -> ModuleType:
        """An adapter is imported on first use, and with it its engine."""
        if name not in ("torch", "spark", "dask", "ray"):
            raise AttributeError(f"module 'shuffled' has no attribute {name!r}")
        return importlib.import_module(f"shuffled.{name}")
