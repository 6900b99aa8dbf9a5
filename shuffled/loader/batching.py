"""Which positions of an epoch's order a rank gets at each step."""

from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from shuffled.base.checks import check_int, check_seed
from shuffled.loader.launchers import check_ranks
from shuffled.rows.ranges import Ints, offsets_of

PAD_COLUMN = "_pad"

Tail = Literal["even", "drop", "pad", "keep"]

NO_ROWS_ADVICE = "if it has a prepare, look at what that returns"


class Selection(NamedTuple):
    """A selection has the positions that go into one rank's batches of some steps."""

    positions: Ints
    bounds: list[int]  # Each batch has the positions between two of these.
    padding: int  # So many of the positions lie past the end, and stand for repeated rows.


class Batching(NamedTuple):
    """This says how an order is cut into steps, and which batch of each step is this rank's."""

    batch_size: int
    seed: int | None
    rank: int
    world_size: int
    tail: Tail

    def __str__(self) -> str:
        size, seed, rank, world_size, _ = self
        return f"batches of {size}, seed {seed}, rank {rank} of {world_size}"

    @property
    def step_rows(self) -> int:
        return self.batch_size * self.world_size

    def steps_in(self, rows: int) -> int:
        return rows // self.step_rows if self.tail == "drop" else -(-rows // self.step_rows)

    @property
    def lookahead_rows(self) -> int:
        """So many rows must be known to follow a step, to tell that the tail leaves it as it is."""
        if self.tail == "drop":
            return self.step_rows
        return self.world_size if self.tail == "even" and self.batch_size > 1 else 1

    def check_has_a_step(self, rows: int, noun: str = "dataset") -> None:
        if self.tail in ("even", "drop") and not self.steps_in(rows):
            advice = "lower batch_size, or leave tail at 'even'"
            raise ValueError(
                f"a step takes {self.step_rows} rows and the {noun} has {rows}, so an epoch "
                f"would have no step: {advice if rows else NO_ROWS_ADVICE}"
            )

    def has_an_empty_batch(self, rows: int) -> bool:
        """Return whether the last step over so many rows leaves some rank without any."""
        return self.tail == "keep" and 0 < rows % self.step_rows < self.world_size

    def step_bounds(self, first: int, steps: int, end: int | None) -> Ints:
        """Return the position before each of some steps, and the one after the last.

        They begin at `first`, in an epoch that may have an `end`. An "even" step leaves a row for
        each rank of the last step. That rule looks only at the rows that remain, so it holds
        wherever a checkpoint begins.
        """
        bounds = first + np.arange(steps + 1) * self.step_rows
        if end is not None and self.tail in ("even", "keep"):
            later = bounds[1:]
            later[(end - self.lookahead_rows < later) & (later < end)] = end - self.lookahead_rows
            later[later > end] = end
        return bounds

    def select(self, bounds: Ints, end: int | None) -> Selection:
        """Select this rank's share of each step between these `step_bounds`."""
        share, spare = np.divmod(np.diff(bounds), self.world_size)
        firsts = bounds[:-1] + self.rank * share + np.minimum(self.rank, spare)
        sizes = share + (self.rank < spare)
        if self.tail == "even" and not sizes[-1]:
            firsts[-1], sizes[-1] = bounds[-2] + self.rank, 1
        starts = offsets_of(sizes)
        positions = np.repeat(firsts - starts[:-1], sizes) + np.arange(starts[-1])
        padding = 0 if end is None else len(positions) - int(positions.searchsorted(end))
        return Selection(positions, starts.tolist(), padding)


def check_batching(batch_size: Any, seed: Any, rank: Any, world_size: Any, tail: Any) -> Batching:
    """Check a loader's arguments. `rank` and `world_size` are None if the caller gave none."""
    if tail not in get_args(Tail):
        raise ValueError(f"tail must be 'even', 'drop', 'pad' or 'keep', not {tail!r}")
    size = check_int(batch_size, "batch_size", 1, 2**31)
    return Batching(size, check_seed(seed), *check_ranks(rank, world_size), tail)
