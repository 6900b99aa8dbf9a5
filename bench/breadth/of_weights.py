"""The cases of a series of weights, beside a safetensors file in memory."""

import itertools

from bench.breadth import values
from bench.breadth.cases import TOOL, Contest, add

_PEER = "a safetensors file in memory"


class _Series:
    """This has a state that changes before each run, and the two ways to pass it on."""

    def __init__(self, setting, count, kib, client=None):
        self.state = values.tensors(setting.scaled(count), kib)
        self.folder = values.in_memory(setting)
        self.weights = (client or setting.client()).weights("policy", keep=1)
        self._versions = itertools.count()

    def publish(self, state=None, **options):
        version = next(self._versions)
        return self.weights.publish(version, self.state if state is None else state, **options)

    def save_file(self, state=None):
        import safetensors.torch

        path = self.folder / "peer.safetensors"
        safetensors.torch.save_file(self.state if state is None else state, path)
        return path

    def through_file(self, state=None):
        import safetensors.torch

        return safetensors.torch.load_file(self.save_file(state))

    def contest(self, ours, peer, verify=None):
        return Contest(ours, {_PEER: peer}, verify or self.verify, self._step)

    def verify(self, found):
        values.check_tensors(found, self.state)

    def _step(self):
        (self.folder / "peer.safetensors").unlink(missing_ok=True)
        for tensor in self.state.values():
            tensor.add_(1)


def _load(setting, *size, as_pairs=False):
    series = _Series(setting, *size)

    def ours():
        series.publish(iter(series.state.items()) if as_pairs else None)
        return series.weights.load()[1]

    return series.contest(ours, series.through_file)


def _load_async(setting, *size):
    client, run = values.async_client(setting)
    series = _Series(setting, *size, client)
    series.weights = run(series.weights)

    async def ours():
        await series.publish()
        return (await series.weights.load())[1]

    return series.contest(lambda: run(ours()), series.through_file)


def _narrowed(setting, *size):
    import torch

    series = _Series(setting, *size)

    def ours():
        series.publish(dtype=torch.bfloat16)
        return series.weights.load()[1]

    def cast():
        return {name: tensor.bfloat16() for name, tensor in series.state.items()}

    def verify(found):
        values.check_tensors(found, cast())

    return series.contest(ours, lambda: series.through_file(cast()), verify)


def _into(setting, *size, dtype="float32"):
    import torch

    series, kind = _Series(setting, *size), getattr(torch, dtype)
    into = {name: torch.zeros_like(tensor, dtype=kind) for name, tensor in series.state.items()}

    def ours():
        series.publish()
        series.weights.load(into=into, cast=dtype != "float32")

    def peer():
        for name, tensor in series.through_file().items():
            into[name].copy_(tensor)

    def verify(_):
        values.check_tensors(into, {name: each.to(kind) for name, each in series.state.items()})

    return series.contest(ours, peer, verify)


def _module(setting):
    import torch

    series, layers = _Series(setting, 1, 1), range(setting.scaled(200))
    trainer, engine = (
        torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(96, 4, 384) for _ in layers))
        for _ in range(2)
    )
    series.state = trainer.state_dict()

    def ours():
        series.publish(trainer)
        series.weights.load(into=engine)

    def peer():
        engine.load_state_dict(series.through_file(trainer.state_dict()))

    return series.contest(ours, peer, lambda _: series.verify(engine.state_dict()))


def _ranks(setting, world_size):
    """Each rank has other tensors, as the stages of a pipeline do."""
    series, versions = _Series(setting, 4000, 32), itertools.count()
    pairs = list(series.state.items())
    parts = [dict(pairs[rank::world_size]) for rank in range(world_size)]

    def ours():
        version = next(versions)
        for rank, part in enumerate(parts):
            series.weights.publish(version, part, rank=rank, world_size=world_size, attempt="run")
        return series.weights.load()[1]

    return series.contest(ours, series.through_file)


def _streamed(setting, *size):
    series = _Series(setting, *size)
    into = {name: tensor.clone() for name, tensor in series.state.items()}

    def fill(pairs):
        for name, tensor in pairs:
            into[name].copy_(tensor)
        return into

    def ours():
        series.publish()
        return fill(series.weights.tensors(series.weights.prefetch()))

    return series.contest(ours, lambda: fill(series.through_file().items()))


def _saved(setting, *size):
    import safetensors.torch

    series = _Series(setting, *size)
    (folder := series.folder / "engine").mkdir()

    def ours():
        series.publish()
        series.weights.save(folder)

    def peer():
        series.save_file().replace(folder / "model.safetensors")

    def verify(_):
        series.verify(safetensors.torch.load_file(folder / "model.safetensors"))

    return series.contest(ours, peer, verify)


for _what, _size in [("10,000 tensors of 32 KiB", (10_000, 32)), ("8 large tensors", (8, 24_000))]:
    add(f"`publish` and `load`: {_what}", TOOL, _load, *_size)
    add(f"`publish` and `load(into=)`: {_what}", TOOL, _into, *_size)
    add(f"`publish(dtype=)` and `load`: {_what}", TOOL, _narrowed, *_size)
for _what, _size in [("4,000 tensors of 32 KiB", (4000, 32)), ("6 large tensors", (6, 24_000))]:
    add(f"`publish` and `load(cast=True)`: {_what}", TOOL, _into, *_size, dtype="bfloat16")
    add(f"`publish` of an iterator, and `load`: {_what}", TOOL, _load, *_size, as_pairs=True)
    add(f"`publish`, `prefetch` and `tensors`: {_what}", TOOL, _streamed, *_size)
    add(f"`publish` and `save`: {_what}", TOOL, _saved, *_size)
add("`publish` and `load`: 10,000 tensors of 256 bytes", TOOL, _load, 10_000, 0.25)
add("`publish` and `load` under asyncio: 300 tensors of 512 KiB", TOOL, _load_async, 300, 512)
add("`publish` and `load`: a module of 200 layers", TOOL, _module)
add("`publish` on 16 ranks, and `load`: 4,000 tensors", TOOL, _ranks, 16)
