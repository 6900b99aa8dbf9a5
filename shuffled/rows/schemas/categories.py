"""The categories of a dictionary column, gathered from many batches or outputs."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shuffled.base.caching import cached
from shuffled.base.units import KIB
from shuffled.rows.conversion import compute as pc

MAX_CATEGORY_BYTES = 512 * KIB  # One map keeps at most this much.

# A waiting list counts as this much beside its values, which bounds their number.
_LIST_BYTES = 256


@dataclass(frozen=True, eq=False)
class Categories:
    """This gathers lists of categories, and stands for their union.

    A union costs as much as all its categories. So lists wait until they outweigh the union so far,
    which makes the work for any number of lists linear.
    """

    first: pa.Array | None  # None means that they are too many to keep.
    in_order: bool = True  # All lists that went into `first` agree with its order.
    waiting: tuple[pa.Array, ...] = ()
    waiting_bytes: int = 0

    def union(self, other: "Categories") -> "Categories":
        values, in_order = other.settled.first, self.in_order and other.settled.in_order
        if self.first is None or values is None or self.first.type != values.type:
            return Categories(None, False)
        if in_order == self.in_order and not self.waiting and self.first.equals(values):
            return self
        size_bytes = self.waiting_bytes + values.nbytes + _LIST_BYTES
        both = Categories(self.first, in_order, (*self.waiting, values), size_bytes)
        return both.settled if size_bytes > self.first.nbytes else both

    @cached
    def settled(self) -> "Categories":
        """This is the union with no list waiting. It has an order if one list includes all."""
        if not self.waiting:
            return Categories(self.first, self.in_order)
        lists: list[pa.Array] = [self.first, *self.waiting]
        everything = pa.concat_arrays(lists)
        union, longest = pc.unique(everything), max(reversed(lists), key=len)
        if union.nbytes > MAX_CATEGORY_BYTES:
            return Categories(None, False)
        if len(union) > len(longest):
            return Categories(union, False)
        places = pc.index_in(everything, value_set=longest).to_numpy()
        places = places + len(longest) * np.repeat(np.arange(len(lists)), list(map(len, lists)))
        return Categories(longest, self.in_order and bool((np.diff(places) > 0).all()))
