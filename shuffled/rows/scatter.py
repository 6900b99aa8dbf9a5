"""Fetching wide rows straight to their places in a new order, which spares them a copy."""

from collections.abc import Sequence
from typing import NamedTuple

from shuffled.rows.ranges import Bytes, Ints

MIN_LANE_BYTES = 128  # on average. Narrower rows are faster to fetch in order, and to copy again.
MAX_LANES = 64  # Each extent is compared with every lane, and each lane may have its own extents.


class Scatter(NamedTuple):
    """This stands in for a buffer that would hold rows of fixed width in their stored order.

    In that buffer, row `i` of a lane would begin at `start + i * stride`, by the lane's items of
    `starts` and `strides`. Its bytes go to row `places[i]` of the lane instead.
    """

    places: Ints
    starts: Ints
    strides: Ints
    lanes: list[Bytes]


Target = Bytes | Scatter


def pays_for(widths: Sequence[int]) -> bool:
    """Tell whether rows with lanes of these widths are worth a scatter."""
    least_bytes = MIN_LANE_BYTES * max(2, len(widths) - widths.count(0))
    return len(widths) <= MAX_LANES and sum(widths) >= least_bytes
