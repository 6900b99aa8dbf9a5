"""The cache: its format, its faults, and the commands that show and bound it."""

import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import shuffled
from shuffled.sources.cache import FOLDER, Cache
from shuffled.sources.preparing import calls
from tests.loader.corpora import (
    Gate,
    a_shard_for_each_file,
    flat,
    numbered,
    write_jsonl,
    write_parquet,
)
from tests.support import cli

FIXTURE = Path(__file__).parents[1] / "fixtures" / "cache-1"


@pytest.fixture
def folder(tmp_path):
    with a_shard_for_each_file():
        yield write_parquet(tmp_path / "data", [10] * 4)


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path / "gate").open()


@pytest.fixture
def load(cluster, namespace, stack, folder, gate, tmp_path):
    """Load in a namespace of its own each time, where the registry has no notes."""

    def load(cache=tmp_path / "cache", paths=folder, **options):
        before = len(gate.calls())
        with cluster.connect(namespace=f"{namespace} {time.time_ns()}") as client:
            options = {"prepare": gate, "prepare_workers": 0, "cache": cache} | options
            dataset = client.dataset_from_files("d", paths, **options)
            assert dataset.take(range(len(dataset))).equals(numbered(0, 40))
            dataset.release()
        return len(gate.calls()) - before

    return load


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def fixture_batches():
    table = pa.table({"id": [1, None], "tokens": [[1, 2], []], "text": ["é", ""]})
    return [{"input_ids": np.arange(6).reshape(2, 3), "x": np.ones(2, "f4")}, table]


def test_entries_of_format_1_are_read():
    """`Cache.put` wrote these, from `calls.to_bytes` of each batch."""
    cache, (arrays, table) = Cache(FIXTURE), fixture_batches()
    found = calls.from_bytes(cache.get("0123456789ab", bytes([1]) * 16))
    assert {name: (each.dtype, each.tolist()) for name, each in found.items()} == {
        name: (each.dtype, each.tolist()) for name, each in arrays.items()
    }
    assert calls.from_bytes(cache.get("0123456789ab", bytes([2]) * 16)).equals(table)
    assert "web, by prepare" in cli("cache", "ls", FIXTURE).stdout


def test_no_damage_gives_other_content(tmp_path):
    cache, key, chance = Cache(tmp_path), bytes([1]) * 16, random.Random(0)
    cache.put("group", key, content := b"rows" * 100)
    sound = (path := files_in(tmp_path)[0]).read_bytes()
    for _ in range(500):
        data, at = bytearray(sound), chance.randrange(len(sound))
        data[at : chance.choice([at, at + 1, None])] = chance.randbytes(chance.randrange(3))
        path.write_bytes(data)
        assert cache.get("group", key) == (content if data == sound else None)
    path.with_name(bytes(16).hex()).write_bytes(sound)
    assert cache.get("group", bytes(16)) is None


def test_each_damaged_entry_is_made_again(load, tmp_path):
    assert (load(), load()) == (4, 0)
    prepared = []
    for path in files_in(tmp_path / "cache"):
        path.write_bytes(path.read_bytes()[:-1])
        prepared.append(load())
    assert (sum(prepared), max(prepared), load()) == (4, 1, 0)


@pytest.mark.parametrize("is_prepared", [False, True])
def test_a_shard_goes_on_from_its_files_where_an_entry_is_missing(
    load, tmp_path, monkeypatch, is_prepared
):
    monkeypatch.setattr("shuffled.sources.loading.cutting.TABLE_BYTES", 400)
    options = {"paths": write_parquet(tmp_path / "one", [40], row_group_size=7)}
    options |= {} if is_prepared else {"prepare": None}
    load(**options)
    for path in files_in(tmp_path / "cache"):
        path.unlink()
        assert load(**options) <= 1


def test_a_warm_load_reads_no_file_and_a_stream_prepares_only_its_first_epoch(
    client, load, folder, gate, tmp_path, monkeypatch
):
    monkeypatch.setenv("SHUFFLED_CACHE", str(tmp_path / "cache"))
    loader = client.stream_from_files("s", folder, prepare=gate, window=1).loader(7, seed=1)
    assert sorted(flat(loader)) == sorted(flat(loader)) == list(range(40))
    assert (len(gate.calls()), load(None), load("")) == (4, 0, 4)
    monkeypatch.setattr("shuffled.sources.loading.reader.ShardReader.read", None)
    assert load() == 0


def test_a_late_type_costs_no_second_preparation_in_later_jobs(cluster, namespace, gate, tmp_path):
    def load(name):
        with a_shard_for_each_file(), cluster.connect(namespace=namespace + name) as client:
            options = {"prepare": gate, "cache": tmp_path / "cache"}
            dataset = client.dataset_from_files("d", tmp_path / "data", **options)
            assert dataset.schema.field("x").type == pa.float64()
            dataset.release()
        return len(gate.calls())

    for number in range(6):
        write_jsonl(tmp_path / f"data/{number}.jsonl", [{"id": number, "x": number or 0.5}] * 9)
    write_jsonl(tmp_path / "data/-.jsonl", [{"id": 7, "x": 1}] * 9)
    first = load("a")
    write_jsonl(tmp_path / "data/6.jsonl", [{"id": 6, "x": 1}] * 9)
    assert (load("b"), load("c")) == (first + 1, first + 1)


FULL = """
import sys, numpy as np, shuffled
np.save("a.npy", np.random.default_rng(0).random(100_000))
with shuffled.LocalCluster(1) as cluster, cluster.connect() as client:
    dataset = client.dataset_from_files("d", "a.npy", prepare=lambda table: table, cache="small")
    assert dataset.take(range(100_000))["value"].to_pylist() == np.load("a.npy").tolist()
"""


def test_a_full_disk_costs_only_the_cache(tmp_path):
    (tmp_path / "small").mkdir()
    script = 'mount -t tmpfs -o size=64k none small && "$@" && find small -name "*.*"'
    command = ["unshare", "-rm", "sh", "-c", script, "-", sys.executable, "-c", FULL]
    if not shutil.which("unshare") or subprocess.run([*command[:2], "true"]).returncode:
        pytest.skip("needs a mount namespace")
    env = os.environ | {"PYTHONPATH": str(Path(shuffled.__file__).parents[1])}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert done.stderr.count("No space left on device; `shuffled cache prune`") == 1


def test_a_cache_among_the_files_is_no_data_and_a_file_is_no_cache(load, folder):
    assert (load(folder / "cache"), load(folder / "cache")) == (4, 0)
    with pytest.raises(NotADirectoryError, match="cache must be a folder"):
        load(folder / "000.parquet")
    with pytest.raises(ValueError, match="nowhere://a cannot be opened"):
        load("nowhere://a")


def test_a_cache_behind_a_url(load, namespace):
    url = f"memory://{namespace}/cache"
    assert (load(url), load(url)) == (4, 0)
    assert Cache(url).prune(0, None)
    assert load(url) == 4


def test_ls_and_prune_show_and_bound_only_the_entries(load, tmp_path):
    cache = tmp_path / "cache"
    assert "0 entries" in cli("cache", "ls", cache).stdout
    load(fingerprint="old")
    (abandoned := cache / FOLDER / "notes" / f"{'0' * 32}.1234abcd").touch()
    (other := cache / FOLDER / "notes" / "README").touch()
    for path in files_in(cache):
        os.utime(path, (time.time() - 3 * 86400,) * 2)
    load(fingerprint="new")
    assert cli("cache", "ls", env={"SHUFFLED_CACHE": str(cache)}).stdout.count("d, by Gate") == 2
    assert "removed 1 entry" in cli("cache", "prune", cache, "--max-size", "1GiB").stdout
    assert not abandoned.exists()
    cli("cache", "prune", cache, "--max-age", "2d")
    assert cli("cache", "ls", cache).stdout.count("d, by Gate") == 1
    assert (load(fingerprint="new"), load(fingerprint="old")) == (0, 4)
    cli("cache", "prune", cache, "--max-size", "3kB")
    assert 0 < sum(path.stat().st_size for path in files_in(cache)) <= 3000
    cli("cache", "prune", cache, "--max-size", "0")
    assert files_in(cache) == [other]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["ls"], "SHUFFLED_CACHE"),
        (["prune", "."], "--max-size"),
        (["prune", ".", "--max-age", "30"], "30d"),
    ],
)
def test_the_commands_say_what_they_lack(words, message):
    assert message in cli("cache", *words, check=False).stderr
