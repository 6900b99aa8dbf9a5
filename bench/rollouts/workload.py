"""The rollouts, the timed turn that puts and reads them, and the check of what was read."""

import contextlib
import itertools
import time
from typing import NamedTuple

import numpy as np

from bench import ranks

ROLLOUT_BYTES = 16 << 10
MOST_ROLLOUTS = 4096  # that one turn puts
# A rollout is stored as its bytes, or as these arrays, which divide the bytes among them.
FIELDS = {"input_ids": (np.int64, 1024), "logprobs": (np.float32, 1024), "mask": (np.int32, 1024)}
VALUES = "bytes", "arrays"


class Case(NamedTuple):
    """A turn puts `count` rollouts in calls of `per_put`, and then reads steps of `per_step`."""

    per_put: int
    per_step: int
    count: int


def rollouts(count, seed):
    """Return one row of random bytes for each rollout, so that compression helps nobody."""
    data = np.random.default_rng(seed).bytes(count * ROLLOUT_BYTES)
    return np.frombuffer(data, np.uint8).reshape(count, ROLLOUT_BYTES).copy()


def fields(rows):
    """Return the arrays of one rollout, or those of many, as views of their bytes."""
    found, start = {}, 0
    for name, (dtype, length) in FIELDS.items():
        stop = start + length * np.dtype(dtype).itemsize
        found[name], start = rows[..., start:stop].view(dtype), stop
    return found


def chunks(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def _content(value):
    if isinstance(value, dict):
        return sorted((name, each.dtype.str, each.tobytes()) for name, each in value.items())
    return [("", "", bytes(value))]


def verify(rows, values, value, keeps_order=True):
    """Check that `values`, which are buffers or dicts of arrays, are the rollouts in `rows`."""
    assert len(values) == len(rows), f"{len(values)} rollouts came, of {len(rows)}"
    expected = [_content(fields(row) if value == "arrays" else row) for row in rows]
    found = list(map(_content, values))
    assert sorted(found) == sorted(expected), "the rollouts differ from those that were put"
    assert found == expected or not keeps_order, "the rollouts are out of order"


def timed(function, *arguments):
    began = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - began, result


def _turn(store, case, value, number):
    """Return the rollouts per second of the puts and of the reads.

    A store says whether it `keeps_order`. It has these methods,
    of which only `put` and `read` are on the clock:

    - `prepare(rows, value)` gives the argument of one `put`, in the form that suits the store best.
    - `put(keys, prepared)` returns once another process could read those rollouts.
    - `read(steps, value)` reads the rollouts with each list of keys, and returns all results.
    - `values(result)` gives the rollouts of one such result, as `verify` takes them.
    - `clear()` frees all rollouts.
    """
    rows, keys = rollouts(case.count, number), [f"{number}-{n}" for n in range(case.count)]
    prepared = [store.prepare(each, value) for each in chunks(rows, case.per_put)]
    calls = zip(chunks(keys, case.per_put), prepared, strict=True)
    put_s, _ = timed(list, itertools.starmap(store.put, calls))
    read_s, results = timed(store.read, chunks(keys, case.per_step), value)
    values = [each for result in results for each in store.values(result)]
    verify(rows, values, value, store.keeps_order)
    store.clear()
    return {"put": case.count / put_s, "read": case.count / read_s}


def _serve(pipe, open_stores, *arguments):
    with open_stores(*arguments) as stores:
        pipe.send("ready")
        numbers = itertools.count()
        while turn := pipe.recv():
            pipe.send({way: _turn(store, *turn, next(numbers)) for way, store in stores.items()})
    pipe.send("stopped")


@contextlib.contextmanager
def driven(open_stores, *arguments):
    """Give a function that has a process of the contender's own take a turn.

    `open_stores(*arguments)` is a context that gives a store for each way to call the contender.
    """
    with ranks.process(_serve, open_stores, *arguments) as pipe:

        def run(case, value):
            pipe.send((case, value))
            return ranks.receive(pipe)

        ranks.receive(pipe)
        yield run
        pipe.send(None)
        pipe.poll(ranks.STOP_S)
