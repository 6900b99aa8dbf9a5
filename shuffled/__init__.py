"""A peer-to-peer shuffle and block transfer service.

The public interface is the names in this module, in `shuffled.aio`, and in the adapters
`shuffled.torch`, `shuffled.spark`, `shuffled.dask` and `shuffled.ray`. All else is private.
"""

import concurrent.futures.thread  # noqa: F401 (it cannot be imported once the main thread has ended)
import importlib
from typing import TYPE_CHECKING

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
    from shuffled import aio
    from shuffled import dask as dask
    from shuffled import ray as ray
    from shuffled import spark as spark
    from shuffled import torch as torch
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
else:
    # Names are imported on first use, so that a command, a node or a worker starts without those
    # that it does not need. All that are not listed here are in `client.blocking`.
    _HOMES = {
        "Batch": "rows.schemas.schema",
        "LocalCluster": "cluster.local",
        "Node": "client.client",
        "QueueItem": "client.queue.loader",
        "pack": "loader.packing.rows",
    }

    def __getattr__(name: str) -> object:
        if name in ("aio", "torch", "spark", "dask", "ray"):
            return importlib.import_module(f"shuffled.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'shuffled' has no attribute {name!r}")
        home = importlib.import_module(f"shuffled.{_HOMES.get(name, 'client.blocking')}")
        return globals().setdefault(name, getattr(home, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
