"""Keeps Python's collector of cycles out of work that makes objects by the thousand.

The collector starts whenever enough new objects live, and every so often looks at all objects of
the process. In one that has imported torch, that takes longer than the work itself.
"""

import functools
import gc
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_pauses: list[None] = []


def paused(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function that makes many objects that last, and that soon returns."""

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        if not gc.isenabled():
            return function(*args, **kwargs)
        try:
            _pauses.append(None)
            gc.disable()
            return function(*args, **kwargs)
        finally:
            gc.enable()
            del _pauses[-1:]

    return run


def _resume_in_child() -> None:
    """The thread that has paused the collector does not exist after a fork."""
    if _pauses:
        _pauses.clear()
        gc.enable()


os.register_at_fork(after_in_child=_resume_in_child)
