"""Which positions of an epoch's order a rank gets at each step."""

import contextlib
import logging
import sys
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from shuffled.base.checks import Unstated, check_int, check_seed
from shuffled.loader.launchers import UnknownJobError, find_rank
from shuffled.rows.ranges import Ints

log = logging.getLogger("shuffled")

PAD_COLUMN = "_pad"

Tail = Literal["drop", "pad", "keep"]


DEFAULT_RANK: int = Unstated(0)

NO_ROWS_ADVICE = (
    "if it has a prepare, look at what that returns; pack gives no row for a table with fewer "
    "tokens than its length, unless pack itself is given tail='pad'"
)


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

    def check_has_a_step(self, rows: int, noun: str = "dataset") -> None:
        if self.tail == "drop" and rows < self.step_rows:
            advice = "lower batch_size, or pass tail='pad' or tail='keep'"
            raise ValueError(
                f"a step takes {self.step_rows} rows and the {noun} has {rows}, so an epoch "
                f"would have no step: {advice if rows else NO_ROWS_ADVICE}"
            )

    def has_an_empty_batch(self, rows: int) -> bool:
        """Return whether the last step over so many rows leaves some rank without any."""
        return self.tail == "keep" and 0 < rows % self.step_rows < self.world_size

    def select(self, first: int, steps: int, end: int | None) -> Selection:
        """Select some steps from the position `first` on, in an epoch that may have an `end`."""
        size, _, rank, world_size, tail = self
        firsts = first + np.arange(steps) * self.step_rows
        positions = ((firsts + rank * size)[:, None] + np.arange(size)).reshape(-1)
        if end is not None and tail == "keep" and end - firsts[-1] < self.step_rows:
            share, spare = divmod(end - firsts[-1], world_size)
            last = firsts[-1] + rank * share + min(rank, spare) + np.arange(share + (rank < spare))
            positions = np.concatenate([positions[:-size], last])
        padding = 0 if end is None else len(positions) - int(positions.searchsorted(end))
        return Selection(positions, [*range(0, steps * size, size), len(positions)], padding)


def check_batching(batch_size: Any, seed: Any, rank: Any, world_size: Any, tail: Any) -> Batching:
    if tail not in get_args(Tail):
        raise ValueError(f"tail must be 'drop', 'pad' or 'keep', not {tail!r}")
    world_size = check_int(world_size, "world_size", 1, 2**31)
    if isinstance(rank, Unstated) and world_size > 1:
        _warn_unless_rank_0(world_size)
    return Batching(
        check_int(batch_size, "batch_size", 1, 2**31),
        check_seed(seed),
        check_int(rank, "rank", 0, world_size - 1),
        world_size,
        tail,
    )


def _warn_unless_rank_0(world_size: int) -> None:
    found, dist = None, sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        found = "its rank in the process group", dist.get_rank()
    with contextlib.suppress(UnknownJobError):
        found = found or find_rank()
    if found and found[1]:
        log.warning(
            "world_size=%d was given without rank, so this process gets the rows of rank 0, though "
            "%s is %d: pass rank, or the other ranks' rows are never seen",
            world_size,
            *found,
        )
