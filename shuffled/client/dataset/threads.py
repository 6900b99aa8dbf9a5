"""The threads that read files and wait for `prepare`, and how they end."""

import atexit
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator

from shuffled.base.deadline import MAX_PEER_TIMEOUT_S
from shuffled.base.errors import ShuffledError
from shuffled.client.core.user_thread import UserThread

MAX_LOADS = 4  # of one shard by one wait, if it is lost again and again

_threads = weakref.WeakSet[threading.Thread]()
_exiting = threading.Event()


@contextlib.contextmanager
def loading_thread() -> Iterator[tuple[UserThread, Callable[[], None]]]:
    """Give a thread, and a function for its jobs that raises once they are no longer wanted."""
    if _exiting.is_set():
        raise ShuffledError("nothing can be loaded while Python exits")
    jobs, stopping = UserThread(), threading.Event()

    def check() -> None:
        if stopping.is_set() or _exiting.is_set():
            raise ShuffledError("the loading was stopped")

    thread = threading.Thread(None, jobs.serve, "shuffled-loading", [BaseException], daemon=True)
    thread.start()
    _threads.add(thread)
    try:
        yield jobs, check
    finally:
        stopping.set()
        jobs.close()


@atexit.register
def _stop_threads() -> None:
    """Python would end the threads wherever they are, which inside pyarrow aborts the process."""
    _exiting.set()
    for thread in list(_threads):
        thread.join(MAX_PEER_TIMEOUT_S)


os.register_at_fork(after_in_child=_threads.clear)
