"""A pool of threads whose tasks stop soon after an error or Ctrl-C.

Threads are enough, as pyarrow, NumPy, the kernels and the compressors all release the GIL.
"""

import collections
import contextlib
import functools
import itertools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

Progress = Callable[[int, int], None]  # It is told how many tasks are done, and how many there are.

# Only so many tasks are submitted at a time, since a million futures would take gigabytes.
_SUBMITTED = 4096
_AHEAD = 4  # `alongside` yields at most so many items that have not been looked at.

_this_thread = threading.local()


def check() -> None:
    """End the calling task if its pool is closing. Long loops call this."""
    if (closing := getattr(_this_thread, "closing", None)) and closing.is_set():
        raise CancelledError


@contextlib.contextmanager
def pool(size: int) -> Iterator[Executor]:
    """Open a pool of threads. No task runs any more once the context has ended."""
    closing = threading.Event()
    executor = ThreadPoolExecutor(
        size, "shuffled-worker", lambda: setattr(_this_thread, "closing", closing)
    )
    try:
        yield executor
    finally:
        closing.set()
        executor.shutdown(cancel_futures=True)


def alongside(look: Callable[[T], None], items: Iterator[T], *, in_parallel: bool) -> Iterator[T]:
    """Yield items, and have a function look at each in turn, perhaps on a thread of its own."""
    if not in_parallel:
        for item in items:
            look(item)
            yield item
        return
    with pool(1) as helper:
        looking = collections.deque[Future[None]]()
        for item in items:
            looking.append(helper.submit(look, item))
            if len(looking) > _AHEAD:
                looking.popleft().result()
            yield item
        for future in looking:
            future.result()


def ahead(function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """Do what `map` does. With several threads, they work on the next items meanwhile."""
    if threads < 2:
        yield from map(function, items)
        return
    with pool(threads) as helpers:
        started = collections.deque[Callable[[], R]]()
        for item in items:
            try:
                started.append(helpers.submit(function, item).result)
            except RuntimeError:  # A pool takes no work once the main thread has ended.
                started.append(functools.partial(function, item))
            if len(started) > threads:
                yield started.popleft()()
        while started:
            yield started.popleft()()


def results(
    executor: Executor, tasks: Iterable[Callable[[], T]], progress: Progress | None = None
) -> Iterator[T]:
    """Run tasks, and yield their results in order. An error comes as soon as any task has one."""
    tasks = list(tasks)
    wanted, finished = queue.SimpleQueue[int](), queue.SimpleQueue[tuple[int, Future[T]]]()
    early, due = dict[int, Future[T]](), 0
    try:
        wanted.put(_SUBMITTED)
        arguments = executor, enumerate(tasks), wanted, finished
        threading.Thread(target=_submit, args=arguments, name="shuffled-tasks", daemon=True).start()
        for done in range(1, len(tasks) + 1):
            number, early[number] = finished.get()
            early[number].result()
            wanted.put(1)
            if progress:
                progress(done, len(tasks))
            while due in early:
                yield early.pop(due).result()
                due += 1
    finally:
        wanted.put(0)


def _submit(
    executor: Executor,
    tasks: Iterator[tuple[int, Callable[[], T]]],
    wanted: queue.SimpleQueue[int],
    finished: queue.SimpleQueue[tuple[int, Future[T]]],
) -> None:
    """Submit as many tasks as are `wanted`, and cancel the unfinished ones when that is 0.

    This needs a thread of its own. Ctrl-C could leave the main thread holding a lock of the pool or
    of a future, for which a worker would then wait forever. A `SimpleQueue` has no such lock.
    """

    def report(number: int, future: Future[T]) -> None:
        unfinished.discard(future)
        finished.put((number, future))

    unfinished = set[Future[T]]()
    while count := wanted.get():
        for number, task in itertools.islice(tasks, count):
            try:
                future = executor.submit(task)
            except Exception as error:
                (future := Future()).set_exception(error)
            unfinished.add(future)
            future.add_done_callback(functools.partial(report, number))
    for future in unfinished.copy():
        future.cancel()
