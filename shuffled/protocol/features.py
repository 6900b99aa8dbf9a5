"""What each side of a connection can do beyond release 0.1.0. No I/O.

Release 0.1.0 refuses every protocol version but 1, and ignores fields that it does not know. So the
version stays 1, and each side lists its features in the handshake.
"""

from dataclasses import field
from typing import Self

from shuffled.base.version import VERSION
from shuffled.protocol.codec import Feature, message

# A registry that knows how writers are getting on, and answers a release once nodes have obeyed it.
PROGRESS = Feature("progress", "0.2.0")

# A node whose chunks can carry the checksums of `rows/checksums.py`.
CHECKSUMS = Feature("checksums", "0.2.0")
# A node that may offer its memory on a Unix socket.
SHARED_MEMORY = Feature("shm", "0.2.0")

# A registry that knows the files behind a dataset, streams and their windows, and who loads what.
LOADING = Feature("loading", "0.2.0")

# A registry that keeps series of weights.
WEIGHTS = Feature("weights", "0.2.0")
# A node that can send the difference between two of its copies.
DIFFERENCES = Feature("diff", "0.2.0")

# A node that takes no orders from a leader that is earlier than one that it has seen.
EPOCHS = Feature("epochs", "0.2.0")

FEATURES = (PROGRESS, CHECKSUMS, SHARED_MEMORY, LOADING, WEIGHTS, DIFFERENCES, EPOCHS)


@message
class Capabilities:
    """The defaults are those of release 0.1.0, which sends none."""

    release: str = "0.1.0"
    features: list[str] = field(default_factory=list)

    @classmethod
    def own(cls) -> Self:
        return cls(VERSION, [feature.name for feature in FEATURES])

    def has(self, feature: Feature) -> bool:
        return feature.name in self.features
