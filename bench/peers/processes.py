"""The processes of one contender: freezing them between its turns, and measuring their memory."""

import contextlib
import re
import threading
import time
from multiprocessing import resource_tracker
from pathlib import Path

import psutil

from bench.turns import Sleeper

SETTLE_S = 0.5  # to free what a run has left
SAMPLE_S = 0.02


@contextlib.contextmanager
def _tracked(contender):
    """Gives the contender's run, and a function that lists its processes."""
    resource_tracker.ensure_running()  # or it would count as the first contender's
    before = set(psutil.Process().children())
    with contender as run:
        roots = set(psutil.Process().children()) - before
        yield run, lambda: [each for root in roots for each in (root, *root.children(True))]


def _each(action, processes):
    results = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):
            results.append(action(process))
    return results


@contextlib.contextmanager
def frozen_between_turns(contender):
    with _tracked(contender) as (run, processes):

        @contextlib.contextmanager
        def awake():
            _each(psutil.Process.resume, processes())
            yield
            time.sleep(SETTLE_S)
            _each(psutil.Process.suspend, processes())

        _each(psutil.Process.suspend, processes())
        try:
            yield Sleeper(run, awake)
        finally:
            _each(psutil.Process.resume, processes())


def peak_resident_mib(pid):
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) / 1024 if found else 0


@contextlib.contextmanager
def with_resident_peaks(contender):
    """Adds the sum of its processes' peaks, which the kernel keeps at no cost to the run."""
    with _tracked(contender) as (run, processes):
        yield lambda: {
            "s": run(),
            "MiB": sum(_each(lambda p: peak_resident_mib(p.pid), processes())),
        }


@contextlib.contextmanager
def _sampling(processes, samples):
    def sample():
        is_last = False
        while not is_last:
            is_last = ended.wait(SAMPLE_S)
            samples.append(sum(_each(lambda p: p.memory_full_info().pss, processes())))

    ended, thread = threading.Event(), threading.Thread(target=sample)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


@contextlib.contextmanager
def peak_memory(make_contender):
    """MiB of all its processes at once, with shared pages counted once, in a first run."""

    def measure():
        with _tracked(make_contender()) as (run, processes):
            run(_sampling(processes, samples := []))
        return max(samples) / 2**20

    yield measure
