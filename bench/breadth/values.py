"""Python values and states of models in many shapes, and what their cases have in common."""

import asyncio
import pathlib
import tempfile

import numpy as np

import shuffled
from bench.breadth import tables


def _words(count):
    words = tables.words()
    return words.take(np.random.default_rng(0).integers(0, len(words), count)).to_pylist()


def small_dicts(count):
    return [
        {"id": number, "name": word, "score": number / 7, "tags": [word, "b"], "ok": number % 2 > 0}
        for number, word in enumerate(_words(count))
    ]


def strings(count):
    return tables.table("records", count)["text"].to_pylist()


def mixed_scalars(count):
    return [(n, n / 3, word, None, n % 2 > 0)[n % 5] for n, word in enumerate(_words(count))]


def nested_dicts(count):
    return {row["id"]: row for row in tables.table("chats", count).to_pylist()}


def token_lists(count):
    return tables.table("tokens", count)["input_ids"].to_pylist()


def tuples(count):
    return [(number, word, (number / 3, None)) for number, word in enumerate(_words(count))]


def vocabulary(count):
    return {f"{word}{number}": number for number, word in enumerate(_words(count))}


def short_bytes(count):
    return [word.encode() * 8 for word in _words(count)]


def numpy_scalars(count):
    return list(np.random.default_rng(0).random(count, np.float32))


def rollouts(count, tokens=64):
    rng = np.random.default_rng(0)
    return [
        {"tokens": rng.integers(0, 50_000, n), "logp": rng.random(n, np.float32), "reward": n / 9}
        for n in rng.integers(tokens // 2, tokens * 3 // 2, count).tolist()
    ]


def tensors(count, kib, dtype="float32"):
    """Return a state with `count` tensors of about `kib` KiB, which have several shapes."""
    import torch

    kind = getattr(torch, dtype)
    rows = max(1, round(kib * 1024 / 64 / kind.itemsize))
    shapes = [(rows, 64), (64, rows), (rows * 64,)]
    return {
        f"layers.{number // 3}.{'abc'[number % 3]}": torch.rand(shapes[number % 3]).to(kind)
        for number in range(count)
    }


def check_same(found, expected):
    """Assert that two values have the same types, order and contents."""
    if isinstance(expected, dict):
        assert list(found.keys()) == list(expected)
        found, expected = list(found.values()), list(expected.values())
    assert type(found) is type(expected), (type(found), type(expected))
    if isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            check_same(*pair)
    elif hasattr(expected, "dtype"):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert (found == expected).all()
    else:
        assert found.equals(expected) if hasattr(expected, "equals") else found == expected


def check_tensors(found, expected):
    """Do as `check_same`, but accept the names in any order, as safetensors sorts them."""
    check_same(dict(sorted(found.items())), dict(sorted(expected.items())))


def in_memory(setting):
    """Return a folder whose files other processes can read, and which never reach a disk."""
    return pathlib.Path(setting.stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))


def async_client(setting):
    """Return a client of `shuffled.aio`, and the function that runs a coroutine on its loop."""
    cluster, runner = setting.cluster(), setting.stack.enter_context(asyncio.Runner())
    client = runner.run(shuffled.aio.connect(cluster.address, token=cluster.token))
    setting.stack.callback(lambda: runner.run(client.close()))
    return client, runner.run
