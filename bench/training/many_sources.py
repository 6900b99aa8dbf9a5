"""The memory and the waits of a trainer whose mixture has many sources."""

import functools
import itertools
import time

import numpy as np
import psutil

import shuffled
from bench import turns
from bench.ranks import in_new_process
from shuffled.base.units import GIB, MIB

SOURCES, SOURCE_ROWS, ROW_TOKENS = 1000, 1000, 256
BATCH, STEPS, STEP_S = 256, 3000, 0.005


def _own_bytes():
    """Return this process's memory without the stored rows, whose pages the node shares."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def _verify(ids, weights, rows):
    """Check that each source has its share, and has gone through its rows evenly."""
    counts = np.bincount(ids, minlength=rows).reshape(len(weights), -1)
    assert np.abs(counts.sum(axis=1) - len(ids) * weights / weights.sum()).max() <= 2
    assert np.ptp(counts, axis=1).max() <= 1


def _run(address, token, weights, rows, steps):
    new_loader = shuffled.torch.DataLoader  # This imports torch, whose memory does not count.
    client = shuffled.connect(address, token=token)
    ids, waits = np.ones((steps, BATCH), np.int64), []
    before = peak = _own_bytes()
    asked = time.perf_counter()
    sources = {client.dataset(name): weight for name, weight in weights.items()}
    for step, batch in enumerate(new_loader(shuffled.mix(sources), BATCH, seed=7, steps=steps)):
        waits.append(time.perf_counter() - asked)
        ids[step], peak = batch["input_ids"][:, -1].numpy(), max(peak, _own_bytes())
        time.sleep(STEP_S)
        asked = time.perf_counter()
    client.close()
    _verify(ids.ravel(), np.array(list(weights.values())), rows)
    return (peak - before) / MIB, waits[0], 1000 * max(waits[1:]), 1000 * np.mean(waits[1:])


def mixture(bench):
    """Each run is a new process, whose memory counts from before it opens the sources.

    Any loader holds the rows that it has fetched ahead. One source with all rows shows how much.
    """
    count, steps = (max(10, round(each * bench.size)) for each in (SOURCES, STEPS))
    names, rows = [f"d{number}" for number in range(count)], count * SOURCE_ROWS
    mixtures = {
        "all in one source": {"all": 1},
        "equal weights": dict.fromkeys(names, 1),
        "weights by Zipf's law": {name: 1 / place for place, name in enumerate(names, 1)},
    }
    with shuffled.LocalCluster(1, memory="4GiB") as cluster, cluster.connect() as client:
        whole = client.dataset("all", shards=count)
        parts = [client.dataset(name, shards=1) for name in names]
        for number, ids in enumerate(np.arange(rows, dtype=np.int32).reshape(count, -1, 1)):
            batch = {"input_ids": np.repeat(ids, ROW_TOKENS, axis=1)}
            parts[number].write(0, batch)
            whole.write(number, batch)
        run = functools.partial(in_new_process, _run, cluster.address, cluster.token)
        runs = (functools.partial(run, weights, rows, steps) for weights in mixtures.values())
        rounds = itertools.islice(turns.rounds(*runs, warm_bytes=GIB), bench.repeats)
        medians = np.median(list(rounds), axis=0)
    yield f"{count:,} datasets of {SOURCE_ROWS:,} rows of 1 KiB, and {steps:,} steps of {BATCH}"
    yield f"{'memory':>32}{'over one':>11}{'first batch':>13}{'longest wait':>14}{'mean':>10}"
    for name, (mib, first_s, longest_ms, mean_ms) in zip(mixtures, medians, strict=True):
        waits = f"{first_s:>11.2f} s{longest_ms:>11.0f} ms{mean_ms:>7.2f} ms"
        yield f"{name:<22}{mib:>6.0f} MiB{mib - medians[0][0]:>7.0f} MiB{waits}"
