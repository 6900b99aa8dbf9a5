"""The memory and the waits of a trainer whose mixture has many sources."""

import time

import numpy as np
import psutil

import shuffled
from bench.ranks import in_new_process
from shuffled.base.units import MIB

SOURCES, SOURCE_ROWS, ROW_TOKENS = 1000, 1000, 256
BATCH, STEPS, STEP_S = 256, 3000, 0.005
WEIGHTS = {"equal weights": np.ones_like, "weights by Zipf's law": np.reciprocal}


def _own_bytes():
    """Return this process's memory without the rows, which are in pages that the node shares."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def _verify(ids, weights):
    """Check that each source has its share, and has gone through its rows evenly."""
    counts = np.bincount(ids, minlength=len(weights) * SOURCE_ROWS).reshape(len(weights), -1)
    assert np.abs(counts.sum(axis=1) - len(ids) * weights / weights.sum()).max() <= 2
    assert np.ptp(counts, axis=1).max() <= 1


def _run(address, token, weights, steps):
    new_loader = shuffled.torch.DataLoader  # This imports torch, whose memory does not count.
    client = shuffled.connect(address, token=token)
    ids, waits = np.ones((steps, BATCH), np.int64), []
    before = peak = _own_bytes()
    asked = time.perf_counter()
    sources = {client.dataset(f"d{n}"): weight for n, weight in enumerate(weights.tolist())}
    for step, batch in enumerate(new_loader(shuffled.mix(sources), BATCH, seed=7, steps=steps)):
        waits.append(time.perf_counter() - asked)
        ids[step], peak = batch["input_ids"][:, -1].numpy(), max(peak, _own_bytes())
        time.sleep(STEP_S)
        asked = time.perf_counter()
    client.close()
    _verify(ids.ravel(), weights)
    return (peak - before) / MIB, waits[0], 1000 * max(waits[1:]), 1000 * np.mean(waits[1:])


def mixture(bench):
    """Each run is a new process. Its memory counts from before it opens the sources."""
    count, steps = (max(10, round(each * bench.size)) for each in (SOURCES, STEPS))
    with shuffled.LocalCluster(1, memory="4GiB") as cluster, cluster.connect() as client:
        held = [client.dataset(f"d{number}", shards=1) for number in range(count)]
        for number, dataset in enumerate(held):
            ids = np.arange(number * SOURCE_ROWS, (number + 1) * SOURCE_ROWS, dtype=np.int32)
            dataset.write(0, {"input_ids": np.repeat(ids[:, None], ROW_TOKENS, axis=1)})
        yield f"{count:,} datasets of {SOURCE_ROWS:,} rows of 1 KiB, and {steps:,} steps of {BATCH}"
        yield f"{'':<24}{'memory':>11}{'first batch':>13}{'longest wait':>14}{'mean wait':>12}"
        for name, law in WEIGHTS.items():
            arguments = cluster.address, cluster.token, law(np.arange(1.0, count + 1)), steps
            runs = [in_new_process(_run, *arguments) for _ in range(bench.repeats)]
            mib, first_s, longest_ms, mean_ms = np.median(runs, axis=0)
            waits = f"{first_s:>11.2f} s{longest_ms:>11.0f} ms{mean_ms:>9.2f} ms"
            yield f"{name:<24}{mib:>7.0f} MiB{waits}"
