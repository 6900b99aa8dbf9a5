"""The messages of each kind of data: its spec, and the requests that only it has."""

from shuffled.protocol.kinds.dataset import DatasetSpec
from shuffled.protocol.kinds.queue import QueueSpec
from shuffled.protocol.kinds.shuffle import ShuffleSpec
from shuffled.protocol.kinds.stream import StreamSpec
from shuffled.protocol.kinds.weights import WeightsSpec

# The kinds that `Open` takes. A block is not among them, as it comes into being with its commit.
OpenableSpec = ShuffleSpec | DatasetSpec | StreamSpec | WeightsSpec | QueueSpec
