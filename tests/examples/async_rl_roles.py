"""`async_rl_roles.py FOLDER NAME DEATH ROLE [INDEX]` runs one process of `examples/async_rl.py`.

It notes in FOLDER what the process puts, loads, discards and trains on. A generator is killed
after DEATH puts, and a trainer at step DEATH. With 0, the process runs to its end.
"""

import itertools
import json
import os
import signal
import sys
import zlib
from pathlib import Path

import torch
import torch.distributed as dist

import shuffled
from examples import async_rl
from tests.support import eventually

folder, name, death, role = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), sys.argv[4]
notes = (folder / f"{name}-{os.environ.get('RANK', 0)}.jsonl").open("ab", buffering=0)
puts, trainer = itertools.count(1), {}
discard = shuffled.Queue.discard


def note(event, **details):
    notes.write(json.dumps({"event": event, **details}).encode() + b"\n")


def digest(tensors):
    return zlib.crc32(torch.cat([each.detach().flatten().double() for each in tensors]).numpy())


def after(owner, method):
    """Have the decorated function see the result and the arguments of each call of a method."""

    def install(hook):
        def wrapper(*arguments, **options):
            hook(result := original(*arguments, **options), *arguments, **options)
            return result

        original = getattr(owner, method)
        setattr(owner, method, wrapper)

    return install


@after(shuffled.Queue, "put")
def _(is_new, queue, value, key, version):
    note("put", is_new=is_new, item=[key, version, digest(value.values())])
    if next(puts) == death:
        os.kill(os.getpid(), signal.SIGKILL)


@after(shuffled.Weights, "load")
def _(result, series, into):
    if role == "generate":
        note("load", version=result[0], weights=digest(into.parameters()))


@after(shuffled.Weights, "publish")
def _(result, series, version, state, **options):
    if isinstance(state, torch.nn.Module):
        masters = [each.detach().full_tensor() for each in state.parameters()]
        assert {each.dtype for each in masters} == {torch.float32}
        note("publish", version=version, weights=digest(each.bfloat16() for each in masters))
        trainer["step"] = version + 1


@after(shuffled.Queue, "discard")
def _(count, queue, **options):
    note("discard", count=count, **options)
    trainer["queue"] = queue
    if options.get("after"):
        eventually(lambda: generators_went_back(queue), 100)


def generators_went_back(queue):
    """The resumed trainer waits for this, or the generators might skip its first versions."""
    if (folder / "went-back").exists():
        return True
    # No step makes room meanwhile, and a generator that waits in `put` loads no weights.
    note("discard", count=discard(queue, after=0))
    return False


@after(async_rl, "learn")
def _(reward, model, optimizer, items):
    found = [[item.key, item.version, digest(item.value.values())] for item in items]
    note("train", step=trainer["step"], items=found, reward=float(reward))
    if trainer["step"] == death:
        # The generators are left waiting on a full queue, with weights that will be abandoned.
        eventually(lambda: len(trainer["queue"]) >= async_rl.CAPACITY, 100)
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)


async_rl.train() if role == "train" else async_rl.generate(int(sys.argv[5]))
