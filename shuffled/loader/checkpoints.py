"""The checkpoint of one source: its position, and what proves that it belongs to these rows.

Format 2 knows the rows by their digest. Format 1, which releases 0.1.0 and 0.2.0 wrote, has only
their number, a fingerprint, and the names and sizes of the files.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from shuffled.base.checks import check_int
from shuffled.base.errors import ConflictError
from shuffled.loader.windows import WindowCutter

CHECKPOINT_FORMAT = 2
MAX_POSITION = 2**52

State = Mapping[str, Any]

_WAY_BACK = (
    "If the checkpoint is of release 0.2.0, a new default may have changed the rows: pass "
    'tail="drop" to shuffled.pack if prepare calls it, or else the earlier types as schema and '
    "format_options"
)
_UNCHECKED = "If you know that the rows are the same, set the checkpoint's 'digest' to None"
_NO_RESUME = "do not load the loader's state, and call set_epoch to begin an epoch"


class OtherRowsError(ConflictError, ValueError):
    """The window of a stream's checkpoint has been loaded, and has other rows than it had."""


class Position(NamedTuple):
    """A position says which row of one source comes next. All of a dataset is window 0."""

    epoch: int = 0
    window: int = 0
    row: int = 0  # It counts along the window's permutation.
    rows: int = 0  # The window has so many. It is 0 if the window has not been loaded.
    digest: str | None = None  # This is that of a stream's window, if it is known.
    # If this is set, the epoch began under release 0.2.0, and keeps the order that it had there. It
    # is the size of a stream's windows then, and 0 for a dataset.
    legacy_window: int | None = None

    def check_window(self, label: str, rows: int, digest: str | None) -> None:
        """Raise unless the window that has been loaded is the one that this position lies in."""
        if self.rows and rows != self.rows:
            found = f"has {rows} rows, but had {self.rows}"
            advice = "" if self.legacy_window is None else _WAY_BACK
        elif self.digest not in (None, digest):
            found, advice = "has other rows than", _UNCHECKED
        else:
            return
        raise OtherRowsError(
            f"window {self.window} of {label} {found} when the checkpoint was made: its files or "
            f"prepare have changed. Bring them back, or {_NO_RESUME}. {advice}".rstrip(". ")
        )


class Identity(NamedTuple):
    """This is what a source's order depends on besides the seed, so a checkpoint must match it."""

    name: str
    rows: int | None  # It is None for a stream.
    fingerprint: str | None
    origin: dict[str, Any] | None = None  # It names the files, and says how they are read.
    digest: str | None = None  # This is that of a dataset's rows.
    windows: WindowCutter | None = None  # A stream has this.
    typing: str = ""  # A stream's types and digests hold only while this stays the same.
    prepare: str | None = None  # This is a digest of a stream's `prepare`, if it has one.
    # This gives the digests that `origin` would have had for these files in format 1.
    former_files: Callable[[], Iterable[str]] = tuple
    # This tries whether a stream's `prepare` leaves `tail` to `pack`, which dropped it in format 1.
    pads_by_default: Callable[[], bool] = bool

    @property
    def kind(self) -> str:
        return "stream" if self.rows is None else "dataset"

    @property
    def label(self) -> str:
        return f"{self.kind} {self.name!r}"

    def save(self, position: Position, seed: int | None, types: str = "") -> dict[str, Any]:
        state: dict[str, Any] = {
            "format": CHECKPOINT_FORMAT,
            "seed": seed,
            "rows": self.rows,
            "fingerprint": self.fingerprint,
            "digest": self.digest or position.digest,
            "epoch": position.epoch,
            "position": position.row,
        }
        if position.legacy_window is not None:
            state["legacy_window"] = position.legacy_window
        if self.rows is None:
            state["kind"], state["origin"], state["typing"] = "stream", self._reading(), self.typing
            state["window"], state["window_rows"] = position.window, position.rows
            state["shards"], state["types"] = self._shards_so_far(position, seed), types
            if self.prepare:
                state["prepare"] = self.prepare
        return state

    def _reading(self) -> dict[str, Any]:
        """Return a copy of the origin without the files, whose names have no say in the rows."""
        pairs = ((key, value) for key, value in (self.origin or {}).items() if key != "files")
        return {key: list(value) if isinstance(value, list) else value for key, value in pairs}

    def _shards_so_far(self, position: Position, seed: int | None) -> str | None:
        assert self.windows is not None
        digests = self.windows.cut(seed, position.epoch, position.legacy_window).digests
        return digests[position.window] if position.window < len(digests) else None

    def load(self, state: Any, seed: int | None) -> tuple[Position, str]:
        """Check a checkpoint, and return its position and a stream's types so far."""
        check_form(state, self.kind, ("seed", "rows", "fingerprint", "epoch", "position"))
        check_same("seed", state["seed"], seed)
        if is_legacy(state) or None not in (state["fingerprint"], self.fingerprint):
            check_same("fingerprint", state["fingerprint"], self.fingerprint)
        if is_legacy(state):
            self._check_former_origin(state)
        position = Position(number_in(state, "epoch", 2**63 - 1))
        if state.get("legacy_window") is not None:
            position = position._replace(legacy_window=number_in(state, "legacy_window", 2**62))
        if self.rows is None:
            return self._load_stream(state, position, seed)
        check_same("rows", state["rows"], self.rows, _WAY_BACK if is_legacy(state) else "")
        if state.get("digest") not in (None, self.digest):
            raise ValueError(
                f"the checkpoint was made with other rows than {self.label} has: their values, "
                f"types, order or shards differ. Bring those back, or {_NO_RESUME}. {_UNCHECKED}"
            )
        return position._replace(row=number_in(state, "position", self.rows)), ""

    def _check_former_origin(self, state: State) -> None:
        if not self.origin:
            if state.get("origin"):
                raise ValueError(f"the checkpoint is of data from files, and {self.name!r} is not")
            return
        origin = _origin_of(state)
        for key in ("cutting", "format", "columns"):
            check_same(key, origin.get(key), self.origin[key])
        files = origin.get("files")
        if files != self.origin["files"] and all(files != each for each in self.former_files()):
            raise ValueError(
                "the checkpoint was made with other files: one was added, removed or renamed below "
                "the input, or has another size or place in the list. It is of release 0.2.0, "
                "which left out .md files, folders such as _name_/, and a second link or mention "
                "of a file. To resume, name the files that it read as inputs, in their order, or "
                "pass a glob that takes only those"
            )

    def _load_stream(self, state: State, start: Position, seed: int | None) -> tuple[Position, str]:
        """After a `SchemaError`, a user may resume with another `schema` or `format_options`.

        The same rows then have another digest, so only their number and shards are compared. If
        `prepare` has changed too, nothing but the digest could show that they are the same.
        """
        check_form(state, "stream", ("window", "window_rows"))
        rows, origin = number_in(state, "window_rows"), _origin_of(state)
        window, row = number_in(state, "window"), number_in(state, "position", rows)
        position = start._replace(window=window, row=row, rows=rows)
        if is_legacy(state):
            size_bytes = check_int(origin.get("window"), "the checkpoint's window", 1, 2**62)
            position, types = position._replace(legacy_window=size_bytes), state.get("types") or {}
            if self._shards_so_far(position, seed) is None:
                raise ValueError(f"the checkpoint is at window {window}, and there are fewer")
            if self.pads_by_default():  # The checkpoint counts the rows of one window at most.
                raise ValueError(
                    "the checkpoint is of release 0.2.0, in which shuffled.pack dropped the short "
                    f"last row of each table, but the prepare of {self.label} now pads that row: "
                    'pass tail="drop" to shuffled.pack, and the checkpoint resumes at its exact row'
                )
            return position, str(types["so_far"]) if types.get("given") == self.typing else ""
        check_form(state, "stream", ("digest", "shards", "typing", "types"))
        for key, value in self._reading().items():
            if key != "window" or position.legacy_window is None:
                check_same(key, origin.get(key), value)
        if state["shards"] != self._shards_so_far(position, seed):
            raise ValueError(
                "the checkpoint was made with other files: some were added or removed, or one that "
                "its epoch had reached has another size or place in the list. To resume, pass the "
                f"files as they were, and mix new ones in as another source; or {_NO_RESUME}"
            )
        is_retyped = state["typing"] != self.typing
        if not is_retyped or state.get("prepare") != self.prepare:
            position = position._replace(digest=state["digest"])
        return position, "" if is_retyped else str(state["types"])


def is_legacy(state: State) -> bool:
    return bool(state["format"] == 1)


def check_form(state: Any, kind: str, keys: Iterable[str]) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"a loader's checkpoint is a dict, not {type(state).__name__}")
    if state.get("format", CHECKPOINT_FORMAT) not in (1, CHECKPOINT_FORMAT):
        raise ValueError(
            f"the checkpoint has format {state['format']!r}, and this release reads up to "
            f"{CHECKPOINT_FORMAT}: upgrade shuffled"
        )
    if "format" in state and (theirs := state.get("kind", "dataset")) != kind:
        raise ValueError(f"the checkpoint is of a {theirs}, and cannot be loaded for a {kind}")
    if absent := {"format", *keys} - state.keys():
        raise ValueError(f"this is not a loader's state_dict: it has no {min(absent)!r}")


def check_same(key: str, theirs: object, mine: object, advice: str = "") -> None:
    if theirs != mine:
        raise ValueError(
            f"the checkpoint was made with {key}={theirs!r}, not {mine!r}, so its place belongs to "
            f"another order of rows. {advice}".rstrip(". ")
        )


def number_in(state: State, key: str, most: int = MAX_POSITION) -> int:
    return check_int(state[key], f"the checkpoint's {key}", 0, most)


def _origin_of(state: State) -> State:
    return origin if isinstance(origin := state.get("origin"), Mapping) else {}
