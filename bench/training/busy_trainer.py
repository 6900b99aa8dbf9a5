"""What a trainer with steps of pure Python loses while its stream is being tokenized."""

import contextlib
import functools
import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import shuffled
from bench import turns
from bench.ranks import in_new_process
from bench.training import texts, tokenizing
from bench.training.texts import LENGTH, VOCABULARY
from shuffled.base.units import GIB, MIB

STEP_S, STEP_ROWS, STEPS_ALONE = 0.01, 4, 100
FILES, WINDOW_FILES, FILE_BYTES = 32, 4, MIB
WORKERS = {"default": {}, "1": {"prepare_workers": 1}, "0": {"prepare_workers": 0}}


def _step(turns_of_the_loop):
    """Do a fixed amount of work, and return its seconds."""
    began = time.perf_counter()
    for _ in range(turns_of_the_loop):
        pass
    return time.perf_counter() - began


def _cpu_seconds():
    """Return the CPU time of this process and of its children, without that of this thread."""
    me, seconds = psutil.Process(), -time.thread_time()
    for each in (me, *me.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            seconds += sum(each.cpu_times()[:4])
    return seconds


def _run(paths, expected, options):
    prepare = functools.partial(tokenizing.prepare, texts.load_tokenizer())
    window = sum(path.stat().st_size for path in paths) * WINDOW_FILES // FILES
    work = round(STEP_S * 1e6 / np.median([_step(10**6) for _ in range(9)]))
    alone_s = np.mean([_step(work) for _ in range(STEPS_ALONE)])
    with shuffled.torch.init() as client:
        stream = client.stream_from_files("s", paths, window=window, prepare=prepare, **options)
        batches = iter(shuffled.torch.DataLoader(stream, STEP_ROWS, seed=7))
        kept, waits, steps = [next(batches)["input_ids"].numpy().copy()], [], []
        cpu_s = _cpu_seconds()
        began = asked = time.perf_counter()
        for batch in batches:
            waits.append(time.perf_counter() - asked)
            kept.append(batch["input_ids"].numpy().copy())
            steps.append(_step(work))
            asked = time.perf_counter()
        cpu_s, seconds = _cpu_seconds() - cpu_s, asked - began
    texts.verify(np.bincount(np.vstack(kept).ravel(), None, VOCABULARY), expected, "shuffled")
    return sum(waits) / seconds, max(waits), np.mean(steps) / alone_s - 1, cpu_s / seconds


def waits(bench):
    """One epoch runs without a cache, in a new process. The clock starts at its first batch."""
    folder = Path(tempfile.mkdtemp(dir=bench.scratch), "text")
    paths = texts.write_folder(folder, FILES, round(FILE_BYTES * bench.size))
    expected = texts.token_counts(paths)
    runs = (
        functools.partial(in_new_process, _run, paths, expected, options)
        for options in WORKERS.values()
    )
    rounds = itertools.islice(turns.rounds(*runs, warm_bytes=GIB), bench.repeats)
    yield f"{expected.sum():,} tokens, and {STEP_ROWS * LENGTH:,} in each step of {STEP_S} s"
    yield f"{'prepare_workers':<16}{'waiting':>9}{'longest':>11}{'slower by':>11}{'other work':>14}"
    for name, figures in zip(WORKERS, np.median(list(rounds), axis=0), strict=True):
        share, longest_s, slowdown, cores = figures
        waiting = f"{share:>9.2%}{1000 * longest_s:>8.0f} ms"
        yield f"{name:<16}{waiting}{slowdown:>11.1%}{cores:>8.2f} cores"
