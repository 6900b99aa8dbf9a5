"""Publishes and loads 10,000 small tensors on one host, beside a safetensors file in memory."""

import functools
import gc
import inspect
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import xxhash
from safetensors.torch import load_file, save_file

import shuffled

TENSORS = 10_000
SHAPE = 128, 128  # 32 KiB of bfloat16
WARM_UPS = 3  # after which the node has used all the memory that it will use
WARM_BYTES = 1 << 30
TARGET = 1


def digest(tensors):
    state = xxhash.xxh3_64()
    for tensor in tensors:
        state.update(tensor.view(torch.uint8).numpy())
    return state.digest()


def _timed(function):
    """A virtual machine gives idle memory back to its host, and is slow to get it again."""
    gc.collect()
    np.ones(WARM_BYTES, np.uint8)
    began = time.perf_counter()
    result = function()
    return time.perf_counter() - began, result


def _readers(series, path):
    """Each contender has a function that returns a new state, and one that fills a given state."""

    def fill(load, into):
        loaded = load()
        torch._foreach_copy_(list(into.values()), [loaded[name] for name in into])

    loads = {"mmap": functools.partial(load_file, path)}
    if "backend" in inspect.signature(load_file).parameters:
        loads["pread"] = functools.partial(load_file, path, backend="pread")
    peers = {name: (load, functools.partial(fill, load)) for name, load in loads.items()}
    return {"ours": (lambda: series.load()[1], series.load), **peers}


def _round(series, path, version, state, into):
    """A mapped file is read only when its values are used, so one case also uses them all."""
    torch._foreach_neg_(list(state.values()))
    expected = digest(state.values())
    path.unlink(missing_ok=True)
    publish_s, _ = _timed(lambda: series.publish(version, state))
    save_s, _ = _timed(lambda: save_file(state, path))
    seconds = {}
    for name, (load, fill) in _readers(series, path).items():
        load_s, loaded = _timed(load)
        use_s, found = _timed(functools.partial(digest, [loaded[key] for key in state]))
        del loaded
        torch._foreach_zero_(list(into.values()))
        fill_s, _ = _timed(functools.partial(fill, into))
        assert found == digest(into.values()) == expected, f"{name} gave other values"
        write_s = publish_s if name == "ours" else save_s
        seconds[name] = {
            "publish": write_s,
            "load, values unused": load_s,
            "load and use the values": load_s + use_s,
            "load into a model": fill_s,
            "publish and load": write_s + load_s,
            "publish and load into": write_s + fill_s,
        }
    return seconds


def run(repeats):
    state = {f"layers.{n}.weight": torch.randn(SHAPE).bfloat16() for n in range(TENSORS)}
    into = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
        shuffled.LocalCluster(1, memory="2GiB") as cluster,
        cluster.connect() as client,
    ):
        series, path = client.weights("policy"), Path(folder, "model.safetensors")
        rounds = [_round(series, path, n, state, into) for n in range(WARM_UPS + repeats)]
    for case in rounds[0]["ours"]:
        medians = {
            name: statistics.median(each[name][case] for each in rounds[WARM_UPS:])
            for name in rounds[0]
        }
        ours, peer = medians.pop("ours"), min(medians.values())
        print(
            f"tensors  {case:<24}{ours:6.3f} s, safetensors {peer:6.3f} s, "
            f"safetensors / ours {peer / ours:.2f} (target {TARGET})",
            flush=True,
        )
