"""The rules of a shuffle. No I/O."""

import functools
from collections.abc import Sequence

import numpy as np

from shuffled.base.units import format_size
from shuffled.protocol.codec import replace
from shuffled.protocol.common import Seal
from shuffled.protocol.kinds.shuffle import ShuffleSpec
from shuffled.protocol.monitoring import Skew
from shuffled.protocol.registry import Entry
from shuffled.registry.model import Collection, Output
from shuffled.registry.records import CollectionRecord
from shuffled.rows.stored.tally import Tally

SHOWN_BARS = 64


class ShuffleRecord(CollectionRecord, tag="shuffle", kw_only=True):
    """This record keeps the arguments of a shuffle."""

    partitions: int
    by: list[str] | None = None
    seed: int | None = None
    schema: bytes | None = None


class ShuffleState(Collection):
    """This collection is a shuffle.

    It adds up its maps' bytes by partition, so that skew shows early.
    """

    spec_type = ShuffleSpec
    record_type = ShuffleRecord
    lists_gaps = True
    record: ShuffleRecord

    @functools.cached_property
    def _tally(self) -> Tally:
        return Tally(self.record.partitions)

    def admit(self, number: int, seal: Seal) -> None:
        if self.record.partitions > 1:
            self._tally.add_map(seal.tally)

    def entry(self, lost_outputs: Sequence[Output], now: float) -> Entry:
        return replace(super().entry(lost_outputs, now), partitions=self.record.partitions)

    def skew(self) -> Skew | None:
        tally = self._tally
        if (total_bytes := int(tally.sizes.sum())) <= 0:
            return None
        sizes = tally.sizes / np.diff(tally.edges)  # of a partition, on average in its bin
        peak = int(sizes.argmax())
        first, stop = tally.edges[peak : peak + 2].tolist()
        which = f"partition {first} has"
        if stop - first > 1:
            which = f"partitions {first} to {stop - 1} have"
        ratio = sizes[peak] * tally.edges[-1] / total_bytes
        summary = f"{which} {format_size(int(tally.sizes[peak]))}, {ratio:.1f} times the mean"
        if tally.maps < len(self.outputs):  # tallies are not journaled
            summary += f" (from {tally.maps} of the maps)"
        count = min(len(sizes), SHOWN_BARS)
        bars = np.maximum.reduceat(sizes, np.arange(count) * len(sizes) // count)
        return Skew((bars / sizes[peak]).tolist(), summary)
