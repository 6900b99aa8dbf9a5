"""Runs contenders in turns, so that each meets the machine in the same state."""

import contextlib
import os
import statistics
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import psutil

WARM_BYTES = 4 << 30


class Sleeper(NamedTuple):
    """A run whose contender can work only within the context `awake()`."""

    run: Callable
    awake: Callable


def _warmed(run, warm_bytes):
    """A virtual machine gives idle memory back to its host, and is slow to get it again."""
    run, awake = run if isinstance(run, Sleeper) else (run, contextlib.nullcontext)
    with awake():
        os.sync()  # or the last contender's files would be written out on this one's clock
        np.ones(min(warm_bytes, psutil.virtual_memory().available // 2), np.uint8)
        return run()


def rounds(*runs, warm_bytes=WARM_BYTES):
    """The results of each of `runs`, round after round, for as long as they are asked for."""
    while True:
        yield [_warmed(run, warm_bytes) for run in runs]


def compare(case, baseline, repeats):
    """The medians of two contenders, after one round to warm up."""
    with case as run_case, baseline as run_baseline:
        turns = rounds(run_case, run_baseline)
        _, *timed = (next(turns) for _ in range(1 + repeats))
    return [statistics.median(seconds) for seconds in zip(*timed, strict=True)]
