"""How the readers of a Dask shuffle wait for lost maps.

`recompute=` would not do: readers that wait for its claim would take up all of Dask's threads. So
on each worker one reader waits, on a thread outside Dask's pool, and the others go back to the
scheduler. That is one for each shuffle, as a lost map may itself read an earlier shuffle.

The lost maps bypass the scheduler's queue (see `computations`), and a worker runs them ahead of
its readers. So readers come and go only on threads that have no map to write.
"""

import contextlib
import logging
import threading
import time

import distributed
from dask.task_spec import TaskRef

from shuffled.base.errors import DeadlineError
from shuffled.client.blocking import Shuffle

log = logging.getLogger("shuffled")

_PAUSE_S = 0.2  # A reader waits before it goes back, as the scheduler may send it again at once.
_LOOK_S = 10.0

_waiters: dict[str, int] = {}  # This has the waiting thread for each shuffle's name.


def write_again(shuffle: Shuffle, missing: list[int], write_name: str, timeout_s: float) -> None:
    if _waiters.setdefault(shuffle.name, thread := threading.get_ident()) != thread:
        time.sleep(_PAUSE_S)
        raise distributed.Reschedule
    with contextlib.ExitStack() as stack:
        stack.callback(_waiters.pop, shuffle.name)
        # The scheduler still knows these tasks, and runs each once for all who now depend on it.
        writes = [TaskRef((write_name, map_id)) for map_id in missing]
        written = distributed.get_client().submit(_after, *writes, pure=False)
        stack.callback(written.release)
        # It never rejoins the pool, which would wait for a thread that a stuck map may hold.
        with contextlib.suppress(KeyError):  # It has left the pool already.
            distributed.secede()
        _wait(written, shuffle, len(missing), timeout_s)


def _after(*_: None) -> None:
    pass


def _wait(written: distributed.Future, shuffle: Shuffle, fewest: int, timeout_s: float) -> None:
    progress_at = time.monotonic()
    while not _ends_within(written, min(timeout_s, _LOOK_S)):
        if len(missing := shuffle.missing()) < fewest:
            fewest, progress_at = len(missing), time.monotonic()
        elif time.monotonic() - progress_at >= timeout_s:
            raise DeadlineError(
                f"{shuffle.name} lost {len(missing)} of its maps with a node, and Dask has written "
                f"none of them again in {timeout_s:g} s: look at its tasks named shuffled-write, "
                "or give shuffled.dask.shuffle a longer timeout",
                missing,
            )
        log.warning("%s waits for Dask to write %d lost maps again", shuffle.name, len(missing))
    written.result()


def _ends_within(future: distributed.Future, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        distributed.wait(future, seconds)
    return bool(future.done())
