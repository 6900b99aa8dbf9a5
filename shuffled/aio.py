"""The same calls as `shuffled`, with `await`, `async with` and `async for`."""

from shuffled.client.client import Client, connect
from shuffled.client.dataset.handle import Dataset
from shuffled.client.mixture import Mixture, mix
from shuffled.client.queue.handle import Queue
from shuffled.client.queue.loader import QueueItem, QueueLoader
from shuffled.client.shuffle.handle import Shuffle
from shuffled.client.stream import Stream
from shuffled.client.weights.handle import Weights
from shuffled.loader.loader import Loader

__all__ = [
    "Client",
    "Dataset",
    "Loader",
    "Mixture",
    "Queue",
    "QueueItem",
    "QueueLoader",
    "Shuffle",
    "Stream",
    "Weights",
    "connect",
    "mix",
]
