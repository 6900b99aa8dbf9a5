"""Where a job is in its data, and the checkpoint of that. Both count the rows of all ranks."""

import copy
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shuffled.base.checks import check_int

log = logging.getLogger("shuffled")

CHECKPOINT_FORMAT = 1
MAX_POSITION = 2**52


class Position(NamedTuple):
    """A position says which row of one source comes next. All of a dataset is window 0."""

    epoch: int = 0
    window: int = 0
    row: int = 0  # It counts along the window's permutation.
    rows: int = 0  # The window has so many. A checkpoint needs this only if `row` is not 0.


class Bookmark(NamedTuple):
    """A bookmark says where a job is between two steps, and all ranks agree on that."""

    positions: tuple[Position, ...]  # There is one for each source.
    total: int = 0  # A mixture has given so many rows.
    # For each source, these are the types so far if it is a stream that infers them, and else "".
    types: tuple[str, ...] = ()
    # This rank's batch of the step before only repeats a row. No checkpoint has this.
    repeated: bool = False

    @property
    def epoch(self) -> int:
        return min(self.positions).epoch


class Identity(NamedTuple):
    """This is what a source's order depends on besides the seed, so a checkpoint must match it."""

    name: str
    rows: int | None  # It is None for a stream.
    fingerprint: str | None
    origin: dict[str, Any] | None = None  # It names the files, and says how they are read.
    typing: str = ""  # A stream's types so far hold only while this stays the same.

    @property
    def kind(self) -> str:
        return "stream" if self.rows is None else "dataset"

    @property
    def label(self) -> str:
        return f"{self.kind} {self.name!r}"

    def save(self, position: Position, seed: int | None, types: str = "") -> dict[str, Any]:
        state: dict[str, Any] = {"format": CHECKPOINT_FORMAT, "seed": seed, "rows": self.rows}
        state |= {
            "fingerprint": self.fingerprint,
            "epoch": position.epoch,
            "position": position.row,
        }
        state |= {"origin": copy.deepcopy(self.origin)} if self.origin else {}
        if self.rows is None:
            state |= {"kind": "stream", "window": position.window, "window_rows": position.rows}
        return state | ({"types": {"given": self.typing, "so_far": types}} if types else {})

    def load_types(self, state: Any) -> str:
        """After an error, a user may resume with another `schema` or other `format_options`."""
        types = (state or {}).get("types")
        return str(types["so_far"]) if types and types["given"] == self.typing else ""

    def load(self, state: Any, seed: int | None) -> Position:
        _check_form(state, self.kind, mine := self.save(Position(), seed))
        for key in ("seed", "fingerprint"):
            _check_same(key, state[key], mine[key])
        if (origin := state.get("origin")) and not self.origin:
            raise ValueError(f"the checkpoint is of data from files, and {self.name!r} is not")
        for key, value in (self.origin or {}).items():
            _check_same(key, origin.get(key) if isinstance(origin, Mapping) else None, value)
        _check_same("rows", state["rows"], self.rows)
        epoch = _number(state, "epoch", 2**63 - 1)
        if self.rows is None:
            rows = _number(state, "window_rows")
            return Position(epoch, _number(state, "window"), _number(state, "position", rows), rows)
        row = _number(state, "position", self.rows)
        if row and self.fingerprint is None and self.origin is None:
            log.warning(
                "the dataset has no fingerprint, so the checkpoint is only known to fit its number "
                "of rows. If the rows or their order have changed, the rest of epoch %d repeats "
                "some rows and skips others: create the dataset with fingerprint=",
                epoch,
            )
        return Position(epoch, 0, row, self.rows if row else 0)


def _check_form(state: Any, kind: str, example: dict[str, Any]) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"a loader's checkpoint is a dict, not {type(state).__name__}")
    if state.get("format", CHECKPOINT_FORMAT) != CHECKPOINT_FORMAT:
        raise ValueError(
            f"the checkpoint has format {state['format']!r}, and this release reads "
            f"{CHECKPOINT_FORMAT}: upgrade shuffled"
        )
    if "format" in state and (theirs := state.get("kind", "dataset")) != kind:
        raise ValueError(f"the checkpoint is of a {theirs}, and cannot be loaded for a {kind}")
    if absent := example.keys() - state.keys() - {"origin"}:
        raise ValueError(f"this is not a loader's state_dict: it has no {min(absent)!r}")


def _check_same(key: str, theirs: object, mine: object) -> None:
    if theirs == mine:
        return
    if key == "files":
        raise ValueError(
            "the checkpoint was made with other files: one was added, removed or renamed below "
            "the input, or has another size or place in the list. To resume, pass the files as "
            "they were, and mix new ones in as another source; or do not load the loader's state"
        )
    raise ValueError(
        f"the checkpoint was made with {key}={theirs!r}, not {mine!r}, so its place belongs to "
        "another order of rows"
    )


def _number(state: Mapping[str, Any], key: str, most: int = MAX_POSITION) -> int:
    return check_int(state[key], f"the checkpoint's {key}", 0, most)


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
        (epoch, window, row, _), rows = self.bookmark.positions[0], self.sources[0].rows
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
        if bookmark.positions[0].epoch != self._start.positions[0].epoch:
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
            position = self.sources[0].load(state, self._seed)
            return self.jump_to(Bookmark((position,), 0, (self.sources[0].load_types(state),)))
        _check_form(state, "mixture", self.state_dict())
        _check_same("seed", state["seed"], self._seed)
        positions = []
        for source in self.sources:
            saved = state["sources"].get(source.name)
            try:
                positions.append(Position() if saved is None else source.load(saved, self._seed))
            except ValueError as error:
                raise ValueError(f"for {source.label}, {error}") from None
        types = tuple(each.load_types(state["sources"].get(each.name)) for each in self.sources)
        self.jump_to(Bookmark(tuple(positions), _number(state, "position"), types))
        return _log_changes(list(state["sources"]), [source.name for source in self.sources])


def _log_changes(saved: list[str], present: list[str]) -> None:
    new = [name for name in present if name not in saved]
    dropped = [name for name in saved if name not in present]
    if new == present:
        log.warning(
            "ALL DATA BEGINS AGAIN at its first row, as the checkpoint has the sources %s and the "
            "mixture has %s. Positions are saved by name, so keep the names to resume",
            saved,
            present,
        )
        return
    if new:
        log.warning("the sources %s are not in the checkpoint, and begin at their first row", new)
    if dropped:
        log.warning("the checkpoint's sources %s are not in the mixture, and are dropped", dropped)
