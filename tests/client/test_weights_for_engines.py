"""`tensors` and `save`, with NumPy's arrays. The tests of torch use real loaders."""

import asyncio
import contextlib
import errno
import gc
import json
import os
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import shuffled
from shuffled.base.units import MIB
from shuffled.client.weights import saving
from shuffled.client.weights.reader import VersionReader
from tests.support import eventually, status

INDEX = "model.safetensors.index.json"


@pytest.fixture
def policy(client):
    return client.weights("policy", keep=1)


def model(step, names="abc"):
    return {name: np.full((5, 8), step, np.float32) for name in names}


def names_in(folder):
    return sorted(each.name for each in folder.iterdir())


def read_file(path):
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header, at, found = json.loads(data[8:start]), start, {}
    assert header.pop("__metadata__")["format"] == "pt"
    for name, entry in header.items():
        kind = entry["dtype"]
        dtype = np.dtype("?" if kind == "BOOL" else f"<{kind[0].lower()}{int(kind[1:]) // 8}")
        first, stop = (start + each for each in entry["data_offsets"])
        assert (first, first % dtype.itemsize) == (at, 0)
        found[name], at = np.frombuffer(data[first:stop], dtype).reshape(entry["shape"]), stop
    assert at == len(data)
    return found


def read_folder(folder):
    """Read all files that the index lists, or without one all that there are, as the engines do."""
    files = folder.glob("*.safetensors")
    if (folder / INDEX).exists():
        files = set(json.loads((folder / INDEX).read_text())["weight_map"].values())
    return {name: each for file in files for name, each in read_file(folder / file).items()}


def test_tensors_come_whole_in_order_and_each_with_memory_of_its_own(policy, set_limits):
    set_limits(PIECE_BYTES=1000, BATCH_BYTES=500, EARLY_BATCH_BYTES=1000)
    tied, grid = np.arange(9, dtype=">i2"), np.arange(600.0).reshape(20, 30)
    state = {"z": tied, "inner": {"grid": grid.T, "list": [np.zeros(0), 1, np.array(2)]}, "a": tied}
    policy.publish(3, state)
    tensors = policy.tensors()
    assert tensors.version is None
    expected = {"z": tied, "inner.grid": grid.T, "inner.list.0": [], "inner.list.2": 2, "a": tied}
    np.testing.assert_equal(found := list(tensors), list(expected.items()))
    assert (tensors.version, list(tensors)) == (3, [])
    assert len({id(array.base) for _, array in found}) == len(found)
    policy.publish(4, {"step": 4})
    tensors = policy.tensors(after=3)
    assert (list(tensors), tensors.version) == ([], 4)
    with pytest.raises(shuffled.ReleasedError):
        next(policy.tensors(3))


def test_two_tensors_never_get_one_name(policy):
    policy.publish(1, {"a.b": np.ones(1), "a": {"b": np.ones(1)}})
    with pytest.raises(shuffled.SchemaError, match="both be named 'a.b'"):
        next(policy.tensors())


@pytest.mark.parametrize("ending", ["finish", "close", "drop"])
def test_tensors_holds_its_version_for_a_slow_caller_and_no_longer(
    client, policy, set_limits, ending
):
    set_limits(BATCH_BYTES=1, EARLY_BATCH_BYTES=0)
    policy.publish(1, model(1))
    next(tensors := policy.tensors(timeout=0.1 if ending == "finish" else None))
    policy.publish(2, model(2))
    time.sleep(0.15)
    if ending == "finish":
        np.testing.assert_equal(dict(tensors), model(1, "bc"))
    elif ending == "close":
        tensors.close()
        assert list(tensors) == []
    else:
        del tensors
        gc.collect()
    eventually(lambda: sum(node.usage.copies for node in status(client)) == 2)


def test_tensors_that_has_failed_does_not_seem_to_have_ended(policy, set_limits, monkeypatch):
    set_limits(BATCH_BYTES=1, EARLY_BATCH_BYTES=0)
    policy.publish(1, model(1))
    next(tensors := policy.tensors())
    monkeypatch.setattr(VersionReader, "read", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        next(tensors)
    with pytest.raises(RuntimeError, match=r"ZeroDivisionError.*call tensors\(\) again"):
        next(tensors)


async def test_both_exist_for_asyncio(cluster, namespace, tmp_path):
    async with await shuffled.aio.connect(
        cluster.address, token=cluster.token, namespace=namespace
    ) as client:
        policy = await client.weights("policy")
        await policy.publish(1, model(1))
        async with contextlib.aclosing(policy.tensors()) as tensors:
            np.testing.assert_equal({name: each async for name, each in tensors}, model(1))
        assert await asyncio.gather(*(policy.save(tmp_path / "a") for _ in range(3))) == [1] * 3
        await policy.release()
    np.testing.assert_equal(read_folder(tmp_path / "a"), model(1))
    assert names_in(tmp_path) == ["a"]


def test_tensors_and_save_need_little_memory_beside_the_largest_tensor(policy, tmp_path):
    sizes = [40 * MIB] * 2 + [12 * MIB] * 4 + [MIB] * 64
    policy.publish(1, {str(n): np.broadcast_to(np.uint8(n), size) for n, size in enumerate(sizes)})
    tracemalloc.start()
    try:
        for name, array in policy.tensors():
            assert (len(array), array[0], array[-1]) == (sizes[int(name)], int(name), int(name))
            del array
        assert tracemalloc.get_traced_memory()[1] < max(sizes) + 24 * MIB
        tracemalloc.reset_peak()
        policy.save(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 32 * MIB
    finally:
        tracemalloc.stop()
    saved = tmp_path / "model.safetensors"
    assert saved.stat().st_size > sum(sizes)
    saved.unlink()


@pytest.mark.parametrize(("file_bytes", "files"), [(MIB, 1), (300, 3)])
def test_save_writes_aligned_files_of_any_plain_type(
    policy, set_limits, tmp_path, file_bytes, files
):
    set_limits(MAX_FILE_BYTES=file_bytes, SLAB_BYTES=100, BATCH_BYTES=200)
    state = {
        "odd": np.array([True, False, True]),
        "big-endian": np.arange(3, dtype=">i4"),
        "turned": np.arange(120.0).reshape(2, 3, 20).T,
        "scalar": np.array(1.5, np.float16),
        "é": np.zeros((0, 3), np.uint64),
    }
    policy.publish(7, state | {"step": 7})
    folder = tmp_path / "new" / "model"
    assert policy.save(str(folder)) == 7
    np.testing.assert_equal(read_folder(folder), state)
    assert len(names_in(folder)) == files + 1
    assert names_in(folder.parent) == ["model"]


@pytest.mark.parametrize(
    "state", [{"step": 1}, {"a": np.zeros(1, "c16")}, {"__metadata__": np.zeros(1)}]
)
def test_save_refuses_what_the_format_cannot_hold(policy, tmp_path, state):
    policy.publish(1, state)
    with pytest.raises(shuffled.SchemaError, match="version 1 of weights 'policy'"):
        policy.save(tmp_path / "model")
    assert names_in(tmp_path) == []


def test_save_needs_a_local_folder(policy, tmp_path):
    policy.publish(1, model(1))
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="is a file"):
        policy.save(tmp_path / "file")
    with pytest.raises(ValueError, match="local folder"):
        policy.save("memory://model")


@pytest.mark.parametrize("is_single", [False, True])
def test_save_replaces_the_models_safetensors_and_nothing_else(
    policy, set_limits, tmp_path, is_single
):
    (folder := tmp_path / "model").mkdir()
    (folder / "sub").mkdir()
    (link := tmp_path / "link").symlink_to(folder)
    kept = ["config.json", "adapter_model.safetensors", "sub/model.safetensors", "../outside"]
    kept += ["pytorch_model.bin", "model.fp16-00001-of-00002.safetensors"]
    for name in [*kept, "model-00001-of-00002.safetensors", "listed.safetensors"]:
        (folder / name).write_text(name)
    if is_single:
        (folder / "model.safetensors").symlink_to(tmp_path / "outside")
    listed = {"a": "listed.safetensors", "b": "../outside", "c": "config.json"}
    (folder / INDEX).write_text(json.dumps({"weight_map": listed}))
    inode = folder.stat().st_ino
    set_limits(MAX_FILE_BYTES=200)
    for step, names in enumerate(["a", "abc", "ab", "c"]):
        policy.publish(step, model(step, names))
        assert policy.save(link) == step
        np.testing.assert_equal(read_folder(folder), model(step, names))
        assert len(names_in(folder)) == 6 + (1 if is_single else len(names)) + 1
    assert [(folder / name).read_text() for name in kept] == kept
    assert (link.is_symlink(), folder.stat().st_ino) == (True, inode)


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("name", ["model.safetensors", "model-00001-of-00001.safetensors"])
def test_save_keeps_the_weights_that_it_has_not_written(
    policy, tmp_path, monkeypatch, name, has_links
):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not has_links:
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    checkpoint = {name: "the only copy", INDEX: json.dumps({"weight_map": {"a": name}})}
    for file, text in checkpoint.items():
        (tmp_path / file).write_text(text)
    for step in (1, 2):
        policy.publish(step, model(step))
        policy.save(tmp_path)
        np.testing.assert_equal(read_folder(tmp_path), model(step))
    [aside] = tmp_path.glob("replaced-*")
    assert {each.name: each.read_text() for each in aside.iterdir()} == checkpoint


def test_save_refuses_a_folder_in_which_an_engine_would_prefer_other_weights(policy, tmp_path):
    policy.publish(1, model(1))
    (tmp_path / "consolidated.safetensors").touch()
    with pytest.raises(FileExistsError, match="consolidated.safetensors in place of version 1"):
        policy.save(tmp_path)
    assert names_in(tmp_path) == ["consolidated.safetensors"]


def test_save_replaces_an_index_that_is_malformed(policy, tmp_path):
    policy.publish(1, model(1))
    for text in (
        b"",
        b"\xff",
        b"[]",
        b'{"weight_map": 1}',
        b'{"weight_map": {"a": []}}',
        b"[" * 9999,
    ):
        (tmp_path / INDEX).write_bytes(text)
        policy.save(tmp_path)
        np.testing.assert_equal(read_folder(tmp_path), model(1))


@pytest.mark.parametrize("second_bytes", [MIB, 200])
@pytest.mark.parametrize(("first_bytes", "has_index"), [(MIB, True), (MIB, False), (200, True)])
def test_the_folder_has_one_whole_version_after_every_change(
    policy, set_limits, tmp_path, monkeypatch, first_bytes, has_index, second_bytes
):
    """A crash leaves the folder as it is at one of these moments."""
    set_limits(MAX_FILE_BYTES=first_bytes)
    policy.publish(1, model(1))
    policy.save(tmp_path)
    if not has_index:
        (tmp_path / INDEX).unlink()
    set_limits(MAX_FILE_BYTES=second_bytes)
    policy.publish(2, model(2))
    seen = []

    def watched(change):
        def call(*arguments, **options):
            change(*arguments, **options)
            found = read_folder(tmp_path)
            np.testing.assert_equal(found, model(step := found["a"][0, 0]))
            if (single := tmp_path / "model.safetensors").exists():  # transformers prefers it.
                np.testing.assert_equal(read_file(single), found)
            seen.append(step)

        return call

    for name in ("replace", "rename", "unlink"):
        monkeypatch.setattr(Path, name, watched(getattr(Path, name)))
    policy.save(tmp_path)
    monkeypatch.undo()
    assert seen == sorted(seen)
    assert seen[-1] == 2


def test_processes_may_save_to_one_folder_at_once(policy, set_limits, tmp_path):
    set_limits(MAX_FILE_BYTES=200)
    policy.publish(1, model(1))
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(policy.save, [tmp_path / "model"] * 8)) == {1}
    np.testing.assert_equal(read_folder(tmp_path / "model"), model(1))
    assert len(names_in(tmp_path / "model")) == 4


def test_a_full_disk_or_a_killed_process_leaves_the_old_version(
    cluster, namespace, policy, tmp_path, monkeypatch
):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    policy.publish(1, model(1))
    policy.save(tmp_path)
    policy.publish(2, model(2))
    with monkeypatch.context() as patch:
        patch.setattr(saving, "sync", fail)
        with pytest.raises(OSError, match="No space"):
            policy.save(tmp_path)
    assert len(names_in(tmp_path)) == 2
    program = (
        "import os, sys, shuffled; from shuffled.client.weights import saving\n"
        "saving.sync = lambda *_: os._exit(9)\n"
        "shuffled.connect(sys.argv[1], namespace=sys.argv[2]).weights('policy', keep=1)"
        ".save(sys.argv[3])"
    )
    command = [sys.executable, "-c", program, cluster.address, namespace, tmp_path]
    assert (
        subprocess.run(command, env=os.environ | {"SHUFFLED_TOKEN": cluster.token}).returncode == 9
    )
    np.testing.assert_equal(read_folder(tmp_path), model(1))
    policy.save(tmp_path)
    assert names_in(tmp_path) == ["model.safetensors", INDEX]
