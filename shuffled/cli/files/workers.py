"""A pool of worker processes that stops at once on an error, on Ctrl-C, or with its parent."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar

from shuffled.cli import console
from shuffled.errors import ShuffledError

T = TypeVar("T")


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _end_with_parent() -> None:
    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextlib.contextmanager
def pool(size: int) -> Iterator[Executor]:
    before = set(multiprocessing.active_children())
    executor = ProcessPoolExecutor(size, multiprocessing.get_context("spawn"), _end_with_parent)
    try:
        yield executor
    except BaseException:
        for worker in set(multiprocessing.active_children()) - before:
            worker.kill()
        raise
    finally:
        executor.shutdown(cancel_futures=True)


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Puts signals off, as a worker that is left half started would print a traceback.

    Workers inherit the mask, so Ctrl-C never reaches them.
    """
    arrived: list[int] = []
    handlers = {
        number: signal.signal(number, lambda which, _: arrived.append(which))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for which in arrived:
            signal.raise_signal(which)


def run_all(executor: Executor, tasks: Sequence[Callable[[], T]], label: str) -> list[T]:
    futures: list[Future[T]] = []
    try:
        for task in tasks:
            with _undisturbed():  # any task may start a worker
                futures.append(executor.submit(task))
        with console.progress(label, "task") as progress:
            progress(0, len(futures))
            for done, future in enumerate(as_completed(futures), 1):
                future.result()
                progress(done, len(futures))
    except BrokenProcessPool:
        raise ShuffledError(
            "a worker process was killed, most likely for lack of memory: "
            "try more --partitions or a lower --memory"
        ) from None
    return [future.result() for future in futures]
