"""The early part of a blocking call, which runs on the caller's own thread.

Handing a small call to the event loop's thread and back costs more than the call. So some calls
begin on the caller's thread, and may end there. They move to the loop at `await on_loop()`.
Until then they must not wait on the loop, or change anything that belongs to it. Other threads run
beside them, and Ctrl-C may strike anywhere.
"""

import asyncio
import threading
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar

T = TypeVar("T")

_MOVE = object()


class _State(threading.local):
    """This tells whether a thread is running the early part of a call."""

    loop: asyncio.AbstractEventLoop | None = None  # to which the call would move
    caller: Any = None  # which would then run the user's code


_state = _State()


def loop() -> asyncio.AbstractEventLoop | None:
    """Return the event loop of a call that is still in its early part, and else None."""
    return _state.loop


def caller() -> Any:
    """Return the `UserThread` of a call that is still in its early part, and else None."""
    return _state.loop and _state.caller


@types.coroutine
def on_loop() -> Generator[object, None, None]:
    """Go on on the event loop. A coroutine that is there already does not pause."""
    if _state.loop is not None:
        yield _MOVE


def run(
    coroutine: Coroutine[Any, Any, Any], its_loop: asyncio.AbstractEventLoop, its_caller: object
) -> None:
    """Run a coroutine until it must move to its loop. If it ends first, raise `StopIteration`."""
    outer = _state.loop, _state.caller
    try:
        _state.loop, _state.caller = its_loop, its_caller
        while (paused_for := coroutine.send(None)) is None:  # as after `sleep(0)`
            pass
    finally:
        _state.loop, _state.caller = outer
    assert paused_for is _MOVE, "the early part of a call has waited on an event loop"


def aside(job: Callable[[], T]) -> T:
    """Run a user's code, whose own calls are no part of the call that is under way."""
    outer = _state.loop
    try:
        _state.loop = None
        return job()
    finally:
        _state.loop = outer
