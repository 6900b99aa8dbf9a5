"""What an inference engine on another host pays for a version: its pause, bytes, and memory.

Rank 0 is the trainer, and the last rank is the engine. The functions that take a worker run in
every worker's process.
"""

import ctypes
import statistics
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from bench.weights import network
from bench.weights.hosts import MIB, Hosts
from bench.weights.small_tensors import digest
from bench.weights.worker import PUBLISHERS, resident_bytes

MODEL_MIB = 256
WARM_UPS = 3  # after which a node has used all the memory that it will use
LEARNING_RATE = 1e-6  # as is usual in reinforcement learning
WARM_UP_STEPS = 10  # Adam's first steps move every value by the full learning rate.
VOCABULARY, WIDTH, LAYERS = 8192, 512, 4
STREAMED_MIB = [256, *[32] * 16, *[1] * 256]  # The first is as large as an embedding.
MEMORY_TARGET_MIB = 128


def _timed(function, *arguments, **options):
    began = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - began


def _publish(worker, version):
    if worker.is_publisher:
        worker.shuffled(version)


def _load(worker, version, prefetches):
    if worker.is_publisher:
        return None
    prefetch_s = _timed(worker.series.prefetch, version=version) if prefetches else 0
    return _timed(worker.shuffled, version), prefetch_s


def _load_a_local_file(worker):
    """The engine has downloaded the file to its host's memory while it was generating."""
    if worker.is_publisher:
        return None
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        save_file(worker.state, path := Path(folder, "model.safetensors"))
        torch._foreach_zero_(worker.local)
        return _timed(lambda: [worker.state[n].copy_(t) for n, t in load_file(path).items()])


def pause(bits_per_s, repeats):
    """All values are new, and the version has appeared before the engine asks for it."""
    with Hosts(MODEL_MIB, readers=1, has_links=True) as hosts:
        for _ in range(WARM_UPS):
            hosts.round("shuffled", 1)
        hosts.limit(bits_per_s)
        rounds = []
        for turn in range(repeats):
            seconds = []
            for prefetches in (False, True):
                hosts.call("change", 1)
                hosts.call(_publish, version := WARM_UPS + 2 * turn + prefetches)
                seconds += hosts.call(_load, version, prefetches)[-1]
                hosts.verify()
            rounds.append([*seconds, hosts.call(_load_a_local_file)[-1]])
            hosts.verify()
    without, _, after, prefetch_s, peer = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"pause    {MODEL_MIB} MiB: {after:.3f} s after a prefetch of {prefetch_s:.2f} s, "
        f"{without:.2f} s without one ({without / after:.0f} times as long)\n"
        f"pause    from a safetensors file in the engine's memory {peer:.3f} s, "
        f"safetensors / ours {peer / after:.2f}",
        flush=True,
    )


def _make_model(worker):
    torch.manual_seed(0)
    layers = [
        nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, 0, batch_first=True, norm_first=True)
        for _ in range(LAYERS)
    ]
    worker.model = nn.Sequential(
        nn.Embedding(VOCABULARY, WIDTH), *layers, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)
    )
    for parameter in worker.model.parameters():
        if parameter.ndim > 1:
            nn.init.normal_(parameter, std=0.02)
    if worker.rank == 0:
        worker.optimizer = torch.optim.AdamW(worker.model.parameters(), LEARNING_RATE)
        for _ in range(WARM_UP_STEPS):
            _train(worker)
    return sum(parameter.numel() for parameter in worker.model.parameters())


def _train(worker):
    if worker.rank == 0:
        tokens = torch.randint(VOCABULARY, (2, 64))
        worker.optimizer.zero_grad()
        nn.functional.cross_entropy(worker.model(tokens).flatten(0, 1), tokens.flatten()).backward()
        worker.optimizer.step()


def _hand_over(worker, version, dtype):
    series = worker.client.weights(f"as {dtype}")
    if worker.rank == 0:
        series.publish(version, worker.model, dtype=dtype)
    elif not worker.is_publisher:
        series.load(worker.model.bfloat16(), version=version, cast=dtype is None)
    return digest(each.bfloat16() for each in worker.model.state_dict().values())


def step(bits_per_s, repeats):
    """AdamW trains float32 masters to repeat random tokens, and the engine has bfloat16."""
    with Hosts(MODEL_MIB, readers=1, has_links=True) as hosts:
        hosts.limit(bits_per_s)
        parameters = hosts.call(_make_model)[0]
        sent = {None: [], torch.bfloat16: []}
        for version in range(1 + repeats):
            hosts.call(_train)
            for dtype, sizes in sent.items():
                before = network.sent_bytes()
                trainer, *_, engine = hosts.call(_hand_over, version, dtype)
                sizes.append((network.sent_bytes() - before) / MIB)
                assert trainer == engine, "the weights differ"
    without, cast = (statistics.median(sizes[1:]) for sizes in sent.values())
    whole = 2 * parameters / MIB
    print(
        f"step     {parameters / 1e6:.0f} million parameters, learning rate {LEARNING_RATE:g}: "
        f"{cast:.2f} MiB sent with dtype=bfloat16, {without:.1f} MiB without "
        f"({without / cast:.0f} times as much)\n"
        f"step     a broadcast in bfloat16 must send {whole:.1f} MiB, broadcast / ours "
        f"{whole / cast:.0f}",
        flush=True,
    )


def _publish_streamed(worker):
    if worker.rank != 0:
        return None
    noise = torch.randint(
        2**15, (max(STREAMED_MIB) * MIB // 2 + len(STREAMED_MIB),), dtype=torch.int16
    )
    state = {f"{n:03}": noise[n : n + mib * MIB // 2] for n, mib in enumerate(STREAMED_MIB)}
    worker.series.publish(0, state)
    return digest(state.values())


def _measured(function):
    """Return its seconds, and how far it has raised the private memory and the whole RSS."""
    time.sleep(2.5)  # The client then unmaps what it has touched of the node's memory.
    np.ones(2 * sum(STREAMED_MIB) * MIB, np.uint8)  # as in `bench.turns`
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before, private, ended = resident_bytes("VmRSS"), [resident_bytes("RssAnon")], threading.Event()

    def watch():
        while not ended.wait(0.002):
            private.append(resident_bytes("RssAnon"))

    threading.Thread(target=watch).start()
    try:
        seconds = _timed(function)
    finally:
        ended.set()
    return seconds, (max(private) - private[0]) / MIB, (resident_bytes("VmHWM") - before) / MIB


def _in_file(path):
    with safe_open(path, "pt") as file:
        for name in sorted(file.keys()):
            yield file.get_tensor(name)


def _stream(worker, expected):
    if worker.is_publisher:
        return None
    series, found = worker.series, []
    series.prefetch()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        ours, theirs = Path(folder, "model.safetensors"), Path(folder, "peer.safetensors")
        cases = {
            "tensors": lambda: found.append(digest(each for _, each in series.tensors())),
            "save": lambda: series.save(folder),
            "load, then save_file": lambda: save_file(series.load()[1], theirs),
            "safe_open": lambda: found.append(digest(_in_file(theirs))),
        }
        results = {name: _measured(case) for name, case in cases.items()}
        assert [*found, digest(_in_file(ours))] == [expected] * 3, "the weights differ"
    return results


def streaming():
    """The engine's node has the version. Each reader of tensors also hashes them."""
    with Hosts(2 * MODEL_MIB, readers=1) as hosts:
        results = hosts.call(_stream, hosts.call(_publish_streamed)[0])[PUBLISHERS]
    print(
        f"stream   {sum(STREAMED_MIB)} MiB, of which the largest tensor has {max(STREAMED_MIB)}; "
        f"target for tensors and save: {max(STREAMED_MIB) + MEMORY_TARGET_MIB} MiB"
    )
    for name, (seconds, private_mib, resident_mib) in results.items():
        print(
            f"stream   {name:<21}{seconds:5.2f} s, {private_mib:5.0f} MiB of its own, "
            f"{resident_mib:5.0f} MiB with what it maps",
            flush=True,
        )
