"""The row numbers of one epoch of a dataset, for a sampler that leaves the fetching to others."""

from shuffled.loader.batching import Batching
from shuffled.loader.cursor import Cursor, Place, Position
from shuffled.rows.hashing.permutation import EpochOrder
from shuffled.rows.ranges import Ints


class EpochPlan:
    """One rank's steps. They begin where `Cursor.start_of` says."""

    def __init__(self, cursor: Cursor, batching: Batching, epoch: int) -> None:
        self.batching = batching
        self._cursor = cursor
        self._jumps = cursor.jumps
        self.epoch, _, self._start, _ = cursor.start_of(epoch).positions[0]
        self._rows = cursor.sources[0].rows or 0
        self._order = EpochOrder(batching.seed, self.epoch, self._rows)
        self.steps = batching.steps_in(self._rows - self._start)
        self.due = 0  # the step whose batch is the next

    @property
    def remaining(self) -> int:
        return self.steps - self.due

    @property
    def starves_a_rank(self) -> bool:
        tail_rows = (self._rows - self._start) % self.batching.step_rows
        return self.batching.tail == "keep" and 0 < tail_rows < self.batching.world_size

    def _position_of(self, step: int) -> int:
        return self._start + step * self.batching.step_rows

    def select(self, steps: range) -> tuple[Ints, list[int], int]:
        """A `Selection`, with rows in place of positions."""
        first = self._position_of(steps.start)
        positions, bounds, padding = self.batching.select(first, len(steps), self._rows)
        return self._order.rows_at(positions % self._rows), bounds, padding

    def advance(self) -> None:
        """Count a batch as handed out."""
        self._cursor.check_no_jump(self._jumps)
        self.due += 1
        position = Position(self.epoch, 0, self._position_of(self.due), self._rows)
        self._cursor.move_to(Place((position if self.remaining else Position(self.epoch + 1),)))

    def finish(self) -> None:
        """A larger batch can leave a resumed epoch without a step, and it must end all the same."""
        if not self.steps:
            self._cursor.move_to(self._cursor.first_place(self.epoch + 1))
