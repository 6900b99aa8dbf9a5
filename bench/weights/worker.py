"""One host's process. Ranks 0 and 1 have half of the model each, and the others read all of it."""

import contextlib
import shutil
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import xxhash
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import shuffled
from bench.weights import network

PUBLISHERS = 2
TENSOR_SHAPE = 2048, 4096
TENSOR_MIB = 16


class Worker:
    """A contender's method returns once a trainer could go on, with what is left to wait for."""

    def __init__(self, rank, ranks, folder, size_mib):
        torch.set_num_threads(1)
        warnings.simplefilter("ignore")  # of `dcp.load` without a process group
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
        self.rank, self.files = rank, Path(folder, "checkpoint")
        self.publishers = dist.new_group(range(PUBLISHERS))
        self.receivers = dist.new_group([0, *range(PUBLISHERS, ranks)])
        self.is_publisher, self.rng = rank < PUBLISHERS, np.random.default_rng(rank)
        rows = TENSOR_SHAPE[0] // (PUBLISHERS if self.is_publisher else 1)
        self.noise = torch.randn(rows, TENSOR_SHAPE[1], generator=torch.manual_seed(rank))
        self.noise = self.noise.bfloat16()
        self.local = [self.noise.roll(number) for number in range(size_mib // TENSOR_MIB)]
        self.state = {f"layer{number}": each for number, each in enumerate(self.local)}
        if self.is_publisher:
            mesh = DeviceMesh.from_group(self.publishers, "cpu")
            self.state = {n: DTensor.from_local(t, mesh, [Shard(0)]) for n, t in self.state.items()}
        self.stack, self.gathered, self.is_limited = contextlib.ExitStack(), [], False

    def connect(self, address, token, memory):
        options = {"serve": True, "host_id": f"host-{self.rank}", "memory": memory, "grace": 0}
        client = self.stack.enter_context(shuffled.connect(address, token=token, **options))
        self.client, self.series = client, client.weights("policy")

    def release(self):
        for name in self.client.list():
            self.client.delete(name)

    def disconnect(self):
        self.stack.close()

    def limit(self, bits_per_s):
        network.limit(network.LINK, bits_per_s)
        self.is_limited = True

    def change(self, share):
        """The last bit of a share of the values, or else all of them. Readers forget some."""
        count = self.noise.numel()
        chosen = self.rng.choice(count, int(share % 1 * count), replace=False)
        for tensor in self.local:
            if not self.is_publisher:
                tensor[:, 0] = 0
            elif share == 1:
                tensor.copy_(self.noise.roll(int(self.rng.integers(1, count))))
            else:
                tensor.view(torch.int16).numpy().reshape(-1)[chosen] ^= 1
        if self.rank == 0:
            shutil.rmtree(self.files, ignore_errors=True)

    def digests(self):
        """Of each publisher's half that this process has."""
        halves = [each.chunk(1 if self.is_publisher else PUBLISHERS) for each in self.local]
        return [
            [xxhash.xxh3_64_digest(each.view(torch.uint8).numpy()) for each in half]
            for half in zip(*halves, strict=True)
        ]

    def run(self, contender, version):
        """When the call began and when it returned, by the clock that all processes share."""
        dist.barrier()
        began = time.monotonic()
        rest = getattr(self, contender)(version)
        ended = time.monotonic()
        for wait in rest or ():
            wait()
        return began, ended

    def extra_memory(self):
        """The peak of private memory in its first call, and what it then maps of its node's."""
        samples, ended = [resident_bytes("RssAnon")], threading.Event()

        def watch():
            while not ended.wait(0.002):
                samples.append(resident_bytes("RssAnon"))

        threading.Thread(target=watch).start()
        try:
            self.run("shuffled", 0)
        finally:
            ended.set()
        return max(*samples, resident_bytes("RssAnon")) - samples[0], resident_bytes("RssShmem")

    def shuffled(self, version):
        if self.is_publisher:
            options = {"rank": self.rank, "world_size": PUBLISHERS, "attempt": "bench"}
            self.series.publish(version, self.state, **options)
        else:
            self.series.load(self.state, version=version)

    def gloo(self, _):
        """Into buffers that are reused. Each tensor is broadcast while the next is gathered."""
        if self.rank == 0 and not self.gathered:
            self.gathered = [torch.zeros(TENSOR_SHAPE, dtype=torch.bfloat16) for _ in self.local]
        sends = []
        for number, tensor in enumerate(self.local):
            whole = self.gathered[number] if self.rank == 0 else tensor
            if self.is_publisher:
                halves = list(whole.chunk(PUBLISHERS)) if self.rank == 0 else None
                dist.gather(tensor, halves, 0, self.publishers)
            if self.rank != 1:
                sends.append(dist.broadcast(whole, 0, self.receivers, async_op=True))
        if self.is_publisher:
            return [send.wait for send in sends]
        for send in sends:
            send.wait()
        return None

    def checkpoint(self, _, save=dcp.save):
        """Without `fsync`, so the files stay in the page cache."""
        if self.is_publisher:
            writer = dcp.FileSystemWriter(self.files, sync_files=False)
            with self._using_the_link():
                saving = save(self.state, storage_writer=writer, process_group=self.publishers)
            return [dist.barrier] if save is dcp.save else [saving.result, dist.barrier]
        dist.barrier()
        with self._using_the_link():
            dcp.load(self.state, checkpoint_id=self.files, no_dist=True)
        return None

    def async_save(self, version):
        return self.checkpoint(version, dcp.async_save)

    @contextlib.contextmanager
    def _using_the_link(self):
        """The folder is local. Its bytes also cross the link, as to a server with no limits."""
        size_bytes = sum(tensor.nbytes for tensor in self.local)
        with ThreadPoolExecutor(1) as pool:
            arguments = network.use_file_server, size_bytes, self.is_publisher
            moving = pool.submit(*arguments) if self.is_limited else None
            yield
            if moving:
                moving.result()


def resident_bytes(kind):
    return int(Path("/proc/self/status").read_text().split(f"{kind}:")[1].split()[0]) << 10


def serve(pipe, has_link, rank, *arguments):
    if has_link:
        network.become_host(pipe, rank)
    worker = Worker(rank, *arguments)
    while True:
        method, *given = pipe.recv()
        pipe.send((method if callable(method) else getattr(Worker, method))(worker, *given))
