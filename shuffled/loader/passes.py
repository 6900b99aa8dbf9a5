"""The pass, through which every kind of loader hands out its batches."""

import os
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from shuffled.loader.cursor import Bookmark, Cursor

# A loader's batches from some bookmark on. Each comes with the bookmark after it.
Steps = Iterator[tuple[Any, Bookmark]]
AsyncSteps = AsyncIterator[tuple[Any, Bookmark]]


class Pass:
    """A pass hands out batches from a bookmark on, and moves the cursor past each.

    Batches are fetched and transformed long before they are used, but a checkpoint must count only
    those that the caller has got. So they wait in an iterator of steps, which `begin` makes when
    the first is due. After an error or Ctrl-C that iterator is dropped, and the next call makes a
    new one at the batch that was due.

    A pass ends with its epoch, unless it `repeats` or reads a mixture.
    """

    def __init__(self, cursor: Cursor, start: Bookmark, *, repeats: bool = False) -> None:
        self.epoch = start.epoch
        self.bookmark = start  # The next batch begins here.
        self.is_done = False
        self._cursor = cursor
        self._has_end = not (repeats or cursor.is_mixture)
        self._jumps = cursor.jumps
        self._pid = os.getpid()
        self._steps: Any = None
        self._busy: dict[None, object] = {}  # This has the caller whose call is running.

    @property
    def began_before_fork(self) -> bool:
        return self._pid != os.getpid()

    @property
    def can_go_on(self) -> bool:
        """Whether a new loop may take up this pass, with the batches that it has fetched ahead."""
        is_at_cursor = self._jumps == self._cursor.jumps and self.bookmark == self._cursor.bookmark
        return is_at_cursor and not (self.is_done or self.began_before_fork)

    def check_no_jump(self) -> None:
        if self._jumps != self._cursor.jumps:
            raise RuntimeError(
                "a checkpoint was loaded after this epoch began, or another epoch was set: call "
                "epoch again, or begin a new loop"
            )

    def next(self, begin: Callable[[Bookmark], Steps]) -> Any:
        """Return the next batch, or raise `StopIteration`."""
        self._enter(threading.get_ident())
        try:
            if not self.is_done:
                steps, self._steps = self._steps or begin(self.bookmark), None
                if step := next(steps, None):
                    return self._hand_out(steps, *step)
                self._skip_to_next_epoch()
        finally:
            self._busy.clear()
        raise StopIteration

    async def anext(self, begin: Callable[[Bookmark], AsyncSteps]) -> Any:
        """Return the next batch, or raise `StopAsyncIteration`."""
        self._enter(object())
        try:
            if not self.is_done:
                steps, self._steps = self._steps or begin(self.bookmark), None
                if step := await anext(steps, None):
                    return self._hand_out(steps, *step)
                self._skip_to_next_epoch()
        finally:
            self._busy.clear()
        raise StopAsyncIteration

    def _enter(self, caller: object) -> None:
        """Refuse a second caller, who would begin again at the same bookmark and repeat rows.

        Unlike a lock that Ctrl-C has left taken, this never shuts out the same thread.
        """
        if self._busy.setdefault(None, caller) != caller:
            raise RuntimeError(
                "another thread or task is waiting for the next batch of this epoch: take the "
                "batches in one place, and pass them on from there"
            )

    def _hand_out(self, steps: Steps | AsyncSteps, batch: Any, bookmark: Bookmark) -> Any:
        self.check_no_jump()
        self._move_to(bookmark)
        self._steps = None if self.is_done else steps
        return batch

    def _skip_to_next_epoch(self) -> None:
        """A larger batch can leave a resumed epoch without a step, and it must end all the same."""
        self._move_to(self._cursor.first_bookmark(self.epoch + 1))

    def _move_to(self, bookmark: Bookmark) -> None:
        self.bookmark = bookmark
        self.is_done = self._has_end and bookmark.positions[0].epoch != self.epoch
        self._cursor.move_to(bookmark)
