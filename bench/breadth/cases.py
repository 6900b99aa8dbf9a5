"""What a case is, and how a module declares one."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import shuffled

# A case must reach this share of its peer's speed. A tool does the same job for the user. Work
# inside one process moves nothing to another, so it is only a yardstick.
TOOL, IN_PROCESS = 0.8, 0.5


class Contest(NamedTuple):
    """These are the contenders of a case. What each returns goes to `verify`, off the clock."""

    ours: Callable[[], Any]
    peers: dict[str, Callable[[], Any]]  # The fastest one counts.
    verify: Callable[[Any], None]
    reset: Callable[[], None] = lambda: None  # This runs before each contender, off the clock.


class Setting:
    """This is what a case gets: its size, a place for files, and a cluster if it asks for one."""

    def __init__(self, scale: float, inputs: Path, scratch: Path, stack: contextlib.ExitStack):
        self.scale, self.scratch, self.stack, self._inputs = scale, scratch, stack, inputs

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))

    def made(self, make: Callable, *arguments) -> Path:
        """Return the folder that `make(folder, *arguments)` has filled, once for all cases."""
        folder = self._inputs / "-".join(map(str, [make.__name__, *arguments]))
        if not folder.exists():
            (partial := self.scratch / "making").mkdir()
            make(partial, *arguments)
            partial.rename(folder)
        return folder

    def cluster(self, nodes: int = 1) -> shuffled.LocalCluster:
        """Start a cluster with room for the case, so that nothing spills."""
        memory = f"{max(2, round(self.scale))}GiB"
        return self.stack.enter_context(shuffled.LocalCluster(nodes=nodes, memory=memory))

    def client(self) -> shuffled.Client:
        return self.stack.enter_context(self.cluster().connect())


class Case(NamedTuple):
    """A case is one job on one shape of input."""

    name: str
    floor: float
    set_up: Callable[[Setting], Contest]


CASES: dict[str, Case] = {}


def add(name: str, floor: float, set_up: Callable[..., Contest], *arguments, **options) -> None:
    """Declare a case, whose contest is `set_up(setting, *arguments, **options)`."""
    assert name not in CASES, name
    CASES[name] = Case(name, floor, lambda setting: set_up(setting, *arguments, **options))
