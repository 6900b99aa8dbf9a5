"""Runs one case, in a process that has run no other."""

import contextlib
import gc
import os
import statistics
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

from bench.breadth.cases import Case, Contest, Setting

_SHORTEST_S = 1.0  # Quick cases get more rounds, until they have taken this long.
_MOST_ROUNDS = 15
_WARM_BYTES = 1 << 30


@contextlib.contextmanager
def _contest(case: Case, scale: float, inputs: Path):
    with tempfile.TemporaryDirectory(dir=inputs) as scratch, contextlib.ExitStack() as stack:
        yield case.set_up(Setting(scale, inputs, Path(scratch), stack))


def _seconds(contest: Contest, run, *, verifies: bool, around=contextlib.nullcontext) -> float:
    contest.reset()
    gc.collect(2 if verifies else 1)  # A full one takes long once torch is imported.
    os.sync()  # Otherwise the last contender's files would be written out on this one's clock.
    with around():
        began = time.perf_counter()
        result = run()
        seconds = time.perf_counter() - began
    if verifies:
        contest.verify(result)
    return seconds


def beside_peers(case: Case, scale: float, inputs: Path, rounds: int) -> dict:
    """Return the median seconds of each contender, after a first round that is only verified."""
    with _contest(case, scale, inputs) as contest:
        runs = {"shuffled": contest.ours, **contest.peers}
        np.ones(_WARM_BYTES, np.uint8)  # A virtual machine is slow to get idle memory back.
        for run in runs.values():
            _seconds(contest, run, verifies=True)
        timed: list[list[float]] = []
        while len(timed) < rounds or (np.sum(timed) < _SHORTEST_S and len(timed) < _MOST_ROUNDS):
            timed.append([_seconds(contest, run, verifies=False) for run in runs.values()])
    return dict(zip(runs, map(statistics.median, zip(*timed, strict=True)), strict=True))


def _resident_bytes() -> int:
    total = 0
    for process in [me := psutil.Process(), *me.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def alone(case: Case, scale: float, inputs: Path) -> dict:
    """Return the peak of memory of a first run with all its processes, and the time of a second."""
    sizes, done = [], threading.Event()

    def watch():
        while not done.wait(0.05):
            sizes.append(_resident_bytes())

    @contextlib.contextmanager
    def watching():
        sizes.append(_resident_bytes())
        (thread := threading.Thread(target=watch)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()
        sizes.append(_resident_bytes())

    with _contest(case, scale, inputs) as contest:
        _seconds(contest, contest.ours, verifies=True, around=watching)
        seconds = _seconds(contest, contest.ours, verifies=False)
    return {"s": seconds, "MiB": max(sizes) / 2**20}
