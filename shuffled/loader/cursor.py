"""Where a job is in its data, and the checkpoint of that. Both count the rows of all ranks."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shuffled.base.checks import check_int
from shuffled.loader import checkpoints
from shuffled.loader.checkpoints import CHECKPOINT_FORMAT, Identity, Position

log = logging.getLogger("shuffled")


class Bookmark(NamedTuple):
    """A bookmark says where a job is between two steps, and all ranks agree on that."""

    positions: Sequence[Position]  # There is one for each source.
    total: int = 0  # A mixture has given so many rows.
    # For each source, these are the types so far if it is a stream that infers them, and else "".
    types: tuple[str, ...] = ()
    # This rank's batch of the step before only repeats a row. No checkpoint has this.
    repeated: bool = False

    @property
    def epoch(self) -> int:
        return min(position.epoch for position in self.positions)


class Cursor:
    """A cursor holds a loader's bookmark, and saves and loads it as a checkpoint.

    A `Pass` moves it with each batch. A checkpoint or another epoch makes it jump, which ends the
    passes that have begun.
    """

    def __init__(self, sources: Sequence[Identity], seed: int | None, is_mixture: bool) -> None:
        self.sources = sources
        self.is_mixture = is_mixture
        self.bookmark = self._start = Bookmark((Position(),) * len(sources))
        self.jumps = 0
        self._seed = seed

    def __str__(self) -> str:
        if self.is_mixture:
            return f"row {self.bookmark.total}"
        (epoch, window, row, *_), rows = self.bookmark.positions[0], self.sources[0].rows
        return f"epoch {epoch}, row {row} of {f'window {window}' if rows is None else rows}"

    @property
    def epoch_rows(self) -> int | None:
        """The rows in each epoch of a dataset. It is None for a stream or a mixture."""
        return None if self.is_mixture else self.sources[0].rows

    def count_rows_left(self, start: Bookmark | None = None) -> int:
        """Return the rows of a dataset's epoch from `start` on, or else all of them."""
        if (rows := self.epoch_rows) is None:
            label = "a mixture" if self.is_mixture else self.sources[0].label
            raise TypeError(
                f"{label} has no length: for a framework, give shuffled.torch.DataLoader steps="
            )
        return rows - start.positions[0].row if start else rows

    def first_bookmark(self, epoch: int) -> Bookmark:
        epoch = check_int(epoch, "epoch", 0, 2**63 - 1)
        return Bookmark((Position(epoch),) * len(self.sources), 0, self.bookmark.types)

    def start_of(self, epoch: int) -> Bookmark:
        """Return where an epoch begins. The current one begins at its checkpoint, if it had one."""
        first = self.first_bookmark(epoch)
        return self._start if epoch == self.bookmark.epoch == self._start.epoch else first

    def move_to(self, bookmark: Bookmark) -> None:
        self.bookmark = bookmark
        if not self.is_mixture and bookmark.positions[0].epoch != self._start.positions[0].epoch:
            self._start = self.first_bookmark(bookmark.epoch)

    def jump_to(self, bookmark: Bookmark) -> None:
        self.bookmark = self._start = bookmark
        self.jumps += 1

    def set_epoch(self, epoch: int) -> None:
        first = self.first_bookmark(epoch)
        if first.epoch != self.bookmark.epoch and not self.is_mixture:
            self.jump_to(first)

    def state_dict(self) -> dict[str, Any]:
        types = self.bookmark.types or [""] * len(self.sources)
        saved = zip(self.sources, self.bookmark.positions, types, strict=True)
        states = {source.name: source.save(at, self._seed, kinds) for source, at, kinds in saved}
        if not self.is_mixture:
            return states.popitem()[1]
        head = {"format": CHECKPOINT_FORMAT, "kind": "mixture", "seed": self._seed}
        return {**head, "position": self.bookmark.total, "sources": states}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not self.is_mixture:
            position, types = self.sources[0].load(state, self._seed)
            return self.jump_to(Bookmark((position,), 0, (types,)))
        checkpoints.check_form(state, "mixture", ("seed", "position", "sources"))
        checkpoints.check_same("seed", state["seed"], self._seed)
        saved, names = state["sources"], dict.fromkeys(source.name for source in self.sources)
        if not any(name in saved for name in names):
            raise ValueError(
                f"the checkpoint has the sources {list(saved)}, and the mixture has none of them, "
                "so all data would begin again: positions are saved by name, so give the sources "
                "the names that they had, or do not load the loader's state"
            )
        loaded = [self._load_source(source, saved.get(source.name)) for source in self.sources]
        positions, all_types = zip(*loaded, strict=True)
        self.jump_to(Bookmark(positions, checkpoints.number_in(state, "position"), all_types))
        if new := [name for name in names if name not in saved]:
            log.warning(
                "the sources %s are not in the checkpoint, and begin at their first row", new
            )
        if gone := [name for name in saved if name not in names]:
            log.warning("the checkpoint's sources %s are not in the mixture, and are dropped", gone)
        return None

    def _load_source(self, source: Identity, state: Any) -> tuple[Position, str]:
        if state is None:
            return Position(), ""
        try:
            position, types = source.load(state, self._seed)
        except ValueError as error:
            raise ValueError(f"for {source.label}, {error}") from None
        if checkpoints.is_legacy(
            state
        ):  # Even a dataset's epoch keeps the ranks' rows as they were.
            position = position._replace(legacy_window=position.legacy_window or 0)
        return position, types
