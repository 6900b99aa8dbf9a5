"""Which rows a rank gets at each step of an epoch, and the checkpoint of how far it has come."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from shuffled import config
from shuffled.rows.permutation import EpochOrder
from shuffled.rows.ranges import Ints

CHECKPOINT_FORMAT = 1
PAD_COLUMN = "_pad"

Tail = Literal["drop", "pad", "keep"]


class Batching(NamedTuple):
    batch_size: int
    seed: int | None
    rank: int
    world_size: int
    tail: Tail

    @property
    def step_rows(self) -> int:
        return self.batch_size * self.world_size


def check_batching(batch_size: Any, seed: Any, rank: Any, world_size: Any, tail: Any) -> Batching:
    if tail not in get_args(Tail):
        raise ValueError(f"tail must be 'drop', 'pad' or 'keep', not {tail!r}")
    world_size = config.check_int(world_size, "world_size", 1, 2**31)
    return Batching(
        config.check_int(batch_size, "batch_size", 1, 2**31),
        config.check_seed(seed),
        config.check_int(rank, "rank", 0, world_size - 1),
        world_size,
        tail,
    )


class Cursor:
    """The place of a job in its epochs. It counts the rows of all ranks, so all agree on it."""

    def __init__(self, rows: int, fingerprint: str | None, batching: Batching) -> None:
        if batching.tail == "drop" and rows < batching.step_rows:
            raise ValueError(
                f"a step takes {batching.step_rows} rows and the dataset has {rows}, so an epoch "
                "would have no step: lower batch_size, or pass tail='pad' or tail='keep'"
            )
        self.rows = rows
        self.batching = batching
        self.epoch = 0
        self._position = 0
        self.loads = 0
        self._start = 0  # of the current epoch: where a checkpoint was loaded, else its first row
        self._identity = {"seed": batching.seed, "rows": rows, "fingerprint": fingerprint}

    def begin(self, epoch: int) -> "Pass":
        epoch = config.check_int(epoch, "epoch", 0, 2**63 - 1)
        return Pass(self, epoch, self._start if epoch == self.epoch else 0)

    def move_to(self, epoch: int, position: int) -> None:
        start = self._start if epoch == self.epoch else 0
        self.epoch, self._position, self._start = epoch, position, start

    def state_dict(self) -> dict[str, Any]:
        place = {"epoch": self.epoch, "position": self._position}
        return {"format": CHECKPOINT_FORMAT, **self._identity, **place}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping):
            raise TypeError(f"a loader's checkpoint is a dict, not {type(state).__name__}")
        if state.get("format", CHECKPOINT_FORMAT) != CHECKPOINT_FORMAT:
            raise ValueError(
                f"the checkpoint has format {state['format']!r}, and this release reads "
                f"{CHECKPOINT_FORMAT}: upgrade shuffled"
            )
        if absent := self.state_dict().keys() - state.keys():
            raise ValueError(f"this is not a loader's state_dict: it has no {min(absent)!r}")
        for key, mine in self._identity.items():
            if state[key] != mine:
                raise ValueError(
                    f"the checkpoint was made with {key}={state[key]!r}, not {mine!r}, "
                    "so its place belongs to another order of rows"
                )
        self.move_to(
            config.check_int(state["epoch"], "the checkpoint's epoch", 0, 2**63 - 1),
            config.check_int(state["position"], "the checkpoint's position", 0, self.rows),
        )
        self._start = self._position
        self.loads += 1


class Selection(NamedTuple):
    """One rank's batches of some steps."""

    rows: Ints
    bounds: list[int]  # of the batches, in `rows`
    padding: int  # how many rows at the end are repeats


class Pass:
    """One rank's way through an epoch, from the row `start` of its order."""

    def __init__(self, cursor: Cursor, epoch: int, start: int) -> None:
        self.batching = batching = cursor.batching
        self._cursor = cursor
        self._loads = cursor.loads
        self._epoch = epoch
        self._start = start
        self._order = EpochOrder(batching.seed, epoch, cursor.rows)
        self._whole_steps, self._tail_rows = divmod(cursor.rows - start, batching.step_rows)
        self.steps = self._whole_steps + bool(self._tail_rows and batching.tail != "drop")
        self.due = 0  # the step whose batch is the next

    @property
    def remaining(self) -> int:
        return self.steps - self.due

    @property
    def starves_a_rank(self) -> bool:
        return self.batching.tail == "keep" and 0 < self._tail_rows < self.batching.world_size

    def position_of(self, step: int) -> int:
        return self._start + step * self.batching.step_rows

    def select(self, steps: range) -> Selection:
        size, _, rank, world_size, tail = self.batching
        firsts = self.position_of(0) + np.arange(steps.start, steps.stop) * size * world_size
        positions = ((firsts + rank * size)[:, None] + np.arange(size)).reshape(-1)
        if steps.stop > self._whole_steps and tail == "keep":
            share, spare = divmod(self._tail_rows, world_size)
            last = firsts[-1] + rank * share + min(rank, spare) + np.arange(share + (rank < spare))
            positions = np.concatenate([positions[:-size], last])
        if padding := len(positions) - int(positions.searchsorted(self._cursor.rows)):
            positions %= self._cursor.rows
        bounds = [*range(0, len(steps) * size, size), len(positions)]
        return Selection(self._order.rows_at(positions), bounds, padding)

    def advance(self) -> None:
        """Count a batch as handed out."""
        if self._loads != self._cursor.loads:
            raise RuntimeError("a checkpoint was loaded after this epoch began: call epoch again")
        if self.remaining > 1:
            self._cursor.move_to(self._epoch, self.position_of(self.due + 1))
        else:
            self._cursor.move_to(self._epoch + 1, 0)
        self.due += 1

    def finish(self) -> None:
        """A larger batch can leave a resumed epoch without a step, and it must end all the same."""
        if not self.steps:
            self._cursor.move_to(self._epoch + 1, 0)
