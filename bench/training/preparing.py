"""From raw text to the end of an epoch: at first, after a restart, and after a file has changed."""

import functools
import importlib
import logging
import os
import shutil
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

from bench import turns
from bench.ranks import in_new_process
from bench.training import texts
from bench.training.texts import LENGTH, VOCABULARY
from bench.training.tokenizing import CONTENDERS, OURS, Job
from shuffled.base.units import GIB, MIB

FILES, FILE_BYTES = 100, MIB
WARM_UP = 2, 20_000
STARTS = FIRST, RESTART, CHANGE = "raw text", "a restart", "one changed file"


def _run(name, paths, cache, is_stale, room):
    os.environ |= {"HF_DATASETS_CACHE": str(cache), "TQDM_DISABLE": "1"}
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # LitData's workers print as they go.
    import torch

    importlib.import_module(CONTENDERS[name].library)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    job, done = Job(paths, cache, is_stale, texts.load_tokenizer()), 0
    rows = np.ones((room, LENGTH), np.int32)  # Each batch is copied here, as if to a device.
    began = time.perf_counter()
    with CONTENDERS[name].epoch(job) as batches:
        for batch in batches:
            assert isinstance(batch, torch.Tensor)
            rows[done : done + len(batch)] = batch.numpy()
            done += len(batch)
        seconds = time.perf_counter() - began
    return seconds, np.bincount(rows[:done].ravel(), minlength=VOCABULARY)


class _Text:
    """This is a folder of text with the caches of all contenders."""

    def __init__(self, scratch, files, file_bytes):
        self._folder, self._file_bytes = Path(tempfile.mkdtemp(dir=scratch)), file_bytes
        self._paths = texts.write_folder(self._folder / "text", files, file_bytes)
        self._seed = files
        self.counts = texts.token_counts(self._paths)

    def change_a_file(self):
        path, self._seed = self._paths[len(self._paths) // 2], self._seed + 1
        self.counts -= texts.token_counts([path])
        texts.write(path, self._file_bytes, self._seed)
        self.counts += texts.token_counts([path])

    def run(self, name, start):
        """Return the seconds that a new process takes, once its tokens are verified."""
        cache = self._folder / name
        if start == FIRST:
            shutil.rmtree(cache, ignore_errors=True)
        room = self.counts.sum() // LENGTH * 11 // 10 + 2 * len(self._paths)
        seconds, counts = in_new_process(_run, name, self._paths, cache, start == CHANGE, room)
        texts.verify(counts, self.counts, name)
        return seconds


def _in_turns(text, names, start):
    runs = (functools.partial(text.run, name, start) for name in names)
    return dict(zip(names, next(turns.rounds(*runs, warm_bytes=GIB)), strict=True))


def _finalists(seconds):
    """Of the contenders that differ only in their number of processes, keep the fastest."""
    by_kind = {name.rstrip("-12"): name for name in sorted(seconds, key=seconds.get, reverse=True)}
    return [name for name in seconds if name in by_kind.values()]


def epochs(bench, starts):
    """Every round begins with raw text, which fills the caches for the other `starts`."""
    names, file_bytes = bench.contenders, round(FILE_BYTES * bench.size)
    warm_up = _Text(bench.scratch, *WARM_UP)
    for name in {CONTENDERS[name].library: name for name in names}.values():
        warm_up.run(name, FIRST)
    text, found, finalists = _Text(bench.scratch, FILES, file_bytes), {}, None
    for _ in range(bench.repeats):
        found.setdefault(FIRST, []).append(_in_turns(text, names, FIRST))
        finalists = finalists or _finalists(found[FIRST][0])
        for start in (each for each in (RESTART, CHANGE) if each in starts):
            if start == CHANGE:
                text.change_a_file()
            found.setdefault(start, []).append(_in_turns(text, finalists, start))
    yield f"{FILES} files of {file_bytes / MIB:.2f} MiB, with {text.counts.sum():,} tokens"
    for start in starts:
        medians = {name: np.median([run[name] for run in found[start]]) for name in found[start][0]}
        yield from _report(start, medians)


def _report(start, medians):
    yield f"from {start} to the end of an epoch"
    peers = {name: s for name, s in medians.items() if CONTENDERS[name].library != OURS}
    for name, seconds in medians.items():
        line = f"  {name:<22}{seconds:>10.2f} s"
        if peers and name not in peers:
            line += f"  {min(peers.values()) / seconds:.2f} times as fast as the best peer"
        yield line
