"""The cases of `put`, `get`, `latest`, `put_file` and `get_file`."""

import asyncio
import filecmp
import multiprocessing
import os
import pickle
import shutil

import numpy as np
import pyarrow as pa

from bench.breadth import tables, values
from bench.breadth.cases import IN_PROCESS, TOOL, Contest, add


def _contest(client, value, peers, verify, folder=None, **options):
    """The block and the peers' files are removed before each run, so all is stored again."""

    def ours():
        client.put("block", value, **options)
        return client.get("block")

    def reset():
        client.delete("block")
        for path in folder.iterdir() if folder else ():
            path.unlink()

    return Contest(ours, peers, verify, reset)


def _plain(setting, make, count):
    value = make(setting.scaled(count))
    peers = {"pickle": lambda: pickle.loads(pickle.dumps(value, 5))}
    return _contest(setting.client(), value, peers, lambda found: values.check_same(found, value))


for _what, _make, _count in [
    ("small dicts", values.small_dicts, 100_000),
    ("strings", values.strings, 500_000),
    ("mixed scalars", values.mixed_scalars, 1_000_000),
    ("nested dicts", values.nested_dicts, 15_000),
    ("lists of tokens", values.token_lists, 8_000),
    ("tuples", values.tuples, 200_000),
    ("words with their numbers", values.vocabulary, 300_000),
    ("short byte strings", values.short_bytes, 300_000),
    ("NumPy scalars", values.numpy_scalars, 50_000),
    ("dicts of small arrays", values.rollouts, 15_000),
]:
    add(f"`put` and `get`: {_count:,} {_what}", IN_PROCESS, _plain, _make, _count)


def _tensors(setting, count, kib, dtype="float32"):
    import safetensors.torch

    state = values.tensors(setting.scaled(count), kib, dtype)
    peers = {"safetensors": lambda: safetensors.torch.load(safetensors.torch.save(state))}
    return _contest(setting.client(), state, peers, lambda got: values.check_tensors(got, state))


add("`put` and `get`: 5,000 small tensors", IN_PROCESS, _tensors, 5000, 4)
add("`put` and `get`: 100 tensors of bfloat16", IN_PROCESS, _tensors, 100, 1024, "bfloat16")


def _array(setting, *, is_transposed=False, replicas=1):
    array = np.random.default_rng(0).random((setting.scaled(8192), 2048))
    array, folder = array.T if is_transposed else array, values.in_memory(setting)

    def through_files():
        for number in range(replicas):
            np.save(folder / f"{number}.npy", array)
        return np.load(folder / "0.npy")

    client = setting.stack.enter_context(setting.cluster(replicas).connect())
    peers = {"`np.save` in memory": through_files}
    return _contest(
        client, array, peers, lambda got: values.check_same(got, array), folder, replicas=replicas
    )


add("`put` and `get`: one large array", TOOL, _array)
add("`put` and `get`: one transposed array", TOOL, _array, is_transposed=True)
add("`put` and `get`: one large array, `replicas=2`", TOOL, _array, replicas=2)


def _table(setting, library, shape, count):
    table, folder = tables.table(shape, setting.scaled(count)), values.in_memory(setting)
    if library == "Polars":
        import polars

        frame = polars.from_arrow(table)
    else:
        frame = table.to_pandas() if library == "pandas" else table

    def through_file():
        rows = pa.table(frame)
        with pa.ipc.new_file(folder / "table.arrow", rows.schema) as writer:
            writer.write_table(rows)
        with pa.OSFile(str(folder / "table.arrow")) as file:
            return pa.ipc.open_file(file).read_all()

    def verify(found):
        assert found.cast(table.schema).equals(table)

    peers = {"an Arrow file in memory": through_file}
    return _contest(setting.client(), frame, peers, verify, folder)


add("`put` and `get`: a pandas frame", TOOL, _table, "pandas", "records", 1_000_000)
add("`put` and `get`: a Polars frame", TOOL, _table, "Polars", "records", 1_000_000)
add("`put` and `get`: a nested Arrow table", TOOL, _table, "Arrow", "chats", 100_000)
add("`put` and `get`: an Arrow table of 600 columns", TOOL, _table, "Arrow", "wide", 30_000)


def _through_manager(setting, items):
    shared = setting.stack.enter_context(multiprocessing.get_context("spawn").Manager()).dict()

    def run():
        for number, item in enumerate(items):
            shared[number] = item
        return [shared[number] for number in range(len(items))]

    return {"a manager's dict": run}


def _many(setting, make, count, *arguments):
    items, client = make(setting.scaled(count), *arguments), setting.client()

    def ours():
        for number, item in enumerate(items):
            client.put(str(number), item, overwrite=True)
        return [client.get(str(number)) for number in range(len(items))]

    return Contest(ours, _through_manager(setting, items), lambda x: values.check_same(x, items))


add("`put` and `get`: 300 blocks of a small dict", TOOL, _many, values.small_dicts, 300)
add("`put` and `get`: 100 blocks of 1 MiB", TOOL, _many, values.rollouts, 100, 87_000)


def _many_at_once(setting):
    items = values.rollouts(setting.scaled(300), 8000)
    client, run = values.async_client(setting)

    async def ours():
        names = list(map(str, range(len(items))))
        pairs = zip(names, items, strict=True)
        await asyncio.gather(*(client.put(*pair, overwrite=True) for pair in pairs))
        return await asyncio.gather(*map(client.get, names))

    peers = _through_manager(setting, items)
    return Contest(lambda: run(ours()), peers, lambda found: values.check_same(found, items))


add("`put` and `get` under asyncio: 300 blocks of 100 KB", TOOL, _many_at_once)


def _versions(setting):
    weights, client = np.random.default_rng(0).random(setting.scaled(2**21)), setting.client()
    path = values.in_memory(setting) / "newest.npy"

    def follow(share):
        for step in range(8):
            weights[step::97] += 1
            found = share()
        return found

    def through_block():
        version = client.put("policy", weights, overwrite=True)
        return client.latest("policy", after=version - 1)[1]

    def through_file():
        np.save(partial := path.with_stem("partial"), weights)
        return np.load(partial.replace(path))

    peers = {"`np.save` in memory": lambda: follow(through_file)}
    return Contest(lambda: follow(through_block), peers, lambda x: values.check_same(x, weights))


add("`put(overwrite=True)` and `latest`: 8 versions of an array", TOOL, _versions)


def _file(setting):
    source, copy = setting.scratch / "source", setting.scratch / "copy"
    source.write_bytes(np.random.default_rng(0).bytes(setting.scaled(2**27)))
    client, shared = setting.client(), values.in_memory(setting) / "shared"

    def ours():
        client.put_file("file", source)
        client.get_file("file", copy)

    def copied():
        shutil.copyfile(shutil.copyfile(source, shared), copy)
        with copy.open("rb") as file:
            os.fsync(file.fileno())  # `get_file` also returns only once the file is on the disk.

    def reset():
        client.delete("file")
        copy.unlink(missing_ok=True)
        shared.unlink(missing_ok=True)

    def verify(_):
        assert filecmp.cmp(source, copy, shallow=False)

    return Contest(ours, {"copies through memory": copied}, verify, reset)


add("`put_file` and `get_file`: one large file", TOOL, _file)
