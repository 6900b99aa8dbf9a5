"""The same interface as `shuffled`, with `await`, `async with` and `async for`."""

from shuffled.client.client import Client, connect
from shuffled.client.dataset import Dataset
from shuffled.client.loader import Loader
from shuffled.client.shuffle import Shuffle

__all__ = ["Client", "Dataset", "Loader", "Shuffle", "connect"]
