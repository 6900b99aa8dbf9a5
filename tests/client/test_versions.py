"""Clients that open one name with other files or another `prepare`, and the ranks of one job."""

import gc
import logging
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shuffled
from shuffled.client.admin import Admin
from shuffled.client.core.session import JobRun
from shuffled.sources import contents
from shuffled.sources.loading import shard_contents, shards
from tests.loader.corpora import Gate, a_shard_for_each_file, flat, write_parquet
from tests.support import eventually, status

KINDS = pytest.mark.parametrize("kind", ["dataset", "stream"])


@pytest.fixture(autouse=True)
def small_shards():
    with a_shard_for_each_file():
        yield


def write(folder, *values):
    folder.mkdir(exist_ok=True)
    for number, value in enumerate(values):
        (folder / f"{number}.jsonl").write_text(f'{{"id": {value}}}\n' * 10)
    return folder


def opened(client, kind, folder, **options):
    return getattr(client, f"{kind}_from_files")("d", folder, **options)


def values(source):
    return flat(source.loader(10, seed=None))[::10]


def copies(client):
    return sum(node.usage.copies for node in status(client))


@KINDS
def test_clients_that_disagree_each_get_their_own_rows(client, tmp_path, kind):
    ours, theirs = write(tmp_path / "train", 1, 2, 3), write(tmp_path / "val", 1, 5, 3)
    first = opened(client, kind, ours)
    head = iter(first.loader(10, seed=None))
    assert flat([next(head)]) == [1] * 10
    assert values(opened(client, kind, theirs)) == [1, 5, 3]
    assert flat(head)[::10] == [2, 3]
    assert values(opened(client, kind, ours)) == values(first) == [1, 2, 3]
    assert client.list() == ["d"]


def test_an_earlier_version_stays_while_it_is_held_and_can_take_the_name_back(client, tmp_path):
    ours, theirs = write(tmp_path / "a", 1, 2, 3), write(tmp_path / "b", 4, 5, 6)
    first, second = (opened(client, "dataset", folder) for folder in (ours, theirs))
    sent = client.stats()["bytes_sent"]
    assert values(opened(client, "dataset", ours)) == values(client.dataset("d")) == [1, 2, 3]
    assert client.stats()["bytes_sent"] == sent
    eventually(lambda: copies(client) == 6)
    del second
    gc.collect()
    eventually(lambda: copies(client) == 3)
    assert values(first) == [1, 2, 3]


def test_versions_survive_a_restart_of_the_registry(daemons, tmp_path):
    registry = daemons.start("--registry-only")
    daemons.start("--join", registry.address)
    client, folder = daemons.connect(registry), write(tmp_path / "a", 1, 2)
    first = opened(client, "dataset", folder)
    opened(client, "dataset", write(folder, 1, 3))
    registry.restart()
    sent = client.stats()["bytes_sent"]
    assert values(opened(client, "dataset", folder)) == [1, 3]
    assert (values(first), client.stats()["bytes_sent"]) == ([1, 2], sent)


def test_an_earlier_version_makes_room_if_both_do_not_fit(new_cluster, tmp_path):
    _, client = new_cluster(1, memory="3MiB", disk=0)
    for value in (1, 2):
        np.save(tmp_path / "a.npy", np.full(200_000, value))
        dataset = client.dataset_from_files("d", tmp_path / "a.npy")
        assert dataset.take([0])["value"].to_pylist() == [value]
        del dataset
        gc.collect()


@KINDS
def test_hosts_with_their_own_copies_share_the_rows(client, tmp_path, kind):
    folder, gate = write_parquet(tmp_path / "a", [10] * 3), Gate(tmp_path / "gate").open()
    copy = shutil.copytree(folder, tmp_path / "b", copy_function=shutil.copy)
    loaders = [
        opened(client, kind, each, prepare=gate).loader(1, seed=1) for each in (folder, copy)
    ]
    assert all(a.equals(b) for a, b in zip(*loaders, strict=True))
    assert len(gate.calls()) == 3


@pytest.fixture
def ranks(cluster, client, namespace, stack):
    clients = [stack.enter_context(cluster.connect(namespace=namespace)) for _ in range(2)]
    for each in clients:
        Admin(each).join_job(JobRun(namespace, 2))
    return clients


@KINDS
def test_the_ranks_of_a_job_must_have_the_same_bytes(ranks, tmp_path, kind):
    assert values(opened(ranks[0], kind, write(tmp_path / "a", 1, 2))) == [1, 2]
    with pytest.raises(shuffled.ConflictError, match="ranks of this job.*other content"):
        values(opened(ranks[1], kind, write(tmp_path / "b", 1, 3)))
    assert [values(opened(rank, kind, tmp_path / "b")) for rank in ranks] == [[1, 3]] * 2


def test_in_a_job_prepare_may_differ_in_values_that_do_not_show(ranks, client, tmp_path):
    folder, gate = write_parquet(tmp_path / "a", [10] * 3), Gate(tmp_path / "gate").open()

    def load(client, rank, added):
        def prepare(table):
            return {"id": gate(table)["id"].to_numpy() + added + 0 * rank}

        options = {"prepare": prepare, "cache": tmp_path / "cache"}
        return len(opened(client, "dataset", folder, **options))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(load, ranks, range(2), [0, 0])) == [30, 30]
    assert [load(ranks[rank], rank, 0) for rank in (1, 0)] == [30, 30]
    assert [load(ranks[rank], rank, 0) for rank in (0, 1)] == [30, 30]
    assert len(gate.calls()) == 3
    assert [load(client, rank, 0) for rank in range(2)] == [30, 30]  # Neither is in that job.
    assert len(gate.calls()) == 9
    load(ranks[0], 0, 1)
    with pytest.raises(shuffled.ConflictError, match="another result for the same rows"):
        load(ranks[1], 1, 2)


def test_a_cell_that_is_run_again_keeps_the_rows_unless_it_was_edited(client, tmp_path, caplog):
    folder, space = write(tmp_path / "a", 1, 2), {"__name__": "__main__"}
    cell = "def prepare(table):\n    return {'id': [n * FACTOR for n in table['id'].to_pylist()]}\n"

    def run(number, text):
        exec(compile("\n" * number + text, f"/tmp/ipykernel/{number}.py", "exec"), space)
        caplog.clear()
        return opened(client, "stream", folder, prepare=space["prepare"])

    first = run(1, f"FACTOR = 2\n{cell}")
    assert values(run(2, cell)) == [2, 4]
    assert not caplog.records
    assert values(run(3, "FACTOR = 3")) == [3, 6]
    [record] = caplog.records
    assert (record.levelno, "loaded anew" in record.message) == (logging.WARNING, True)
    assert values(run(4, cell.replace("*", "+"))) == [4, 5]
    assert values(first) == [2, 4]


def test_a_change_that_only_the_result_shows_is_noticed(client, tmp_path):
    folder, link = write(tmp_path / "a", 1), tmp_path / "link"

    def prepare(table):
        return {"id": [int(link.readlink().name)] * len(table)}

    for value in (1, 2):
        link.unlink(missing_ok=True)
        link.symlink_to(str(value))
        assert values(opened(client, "dataset", folder, prepare=prepare)) == [value]


def test_a_file_is_hashed_once_unless_it_is_touched(client, tmp_path, monkeypatch):
    hashed, blocks = [], contents.blocks
    monkeypatch.setattr(
        contents, "blocks", lambda path, *at: hashed.append(path) or blocks(path, *at)
    )
    monkeypatch.setattr(contents, "SETTLED_S", 0)
    for name in "ab":
        np.save(tmp_path / name, np.zeros(400_000))
    opened(client, "dataset", tmp_path)
    sent = client.stats()["bytes_sent"]
    os.utime(tmp_path / "b.npy")
    opened(client, "dataset", tmp_path)
    assert sorted(path[-5] for path in hashed) == ["a", "b", "b"]
    assert client.stats()["bytes_sent"] == sent


def test_a_file_that_changes_after_it_was_hashed_is_not_taken_for_the_first(
    client, tmp_path, monkeypatch
):
    path, hash = write(tmp_path / "a", 1) / "0.jsonl", shard_contents.ShardContents.hash

    def hash_and_edit(self, number):
        digest, before = hash(self, number), path.stat()
        write(path.parent, 2)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        return digest

    monkeypatch.setattr(shard_contents.ShardContents, "hash", hash_and_edit)
    with pytest.raises(OSError, match="0.jsonl has changed"):
        opened(client, "dataset", path.parent)


def save_in_pieces(path, ids):
    table = pa.table({"id": ids, "other": ids[::-1]})
    if path.suffix == ".parquet":
        pq.write_table(
            table, path, 400, compression="none", use_dictionary=False, write_statistics=False
        )
    elif path.suffix == ".arrow":
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table, 400)
    elif path.suffix == ".npy":
        np.save(path, ids.astype([("id", "i8")]))
    else:
        path.write_text("".join(f'{{"id": {id}}}\n' for id in ids))


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "npy", "jsonl"])
def test_each_piece_of_a_large_file_is_known_by_the_bytes_of_its_own_rows(
    client, tmp_path, monkeypatch, suffix
):
    """The cache would give the rows of any piece whose digest has missed the edit."""
    monkeypatch.setitem(shards.PIECE_BYTES, suffix, 1500)
    ids, path = np.arange(1000, 2000), tmp_path / f"a.{suffix}"
    for row in [0, *np.random.default_rng(0).integers(1000, size=6), 999]:
        ids[row] += 1000
        save_in_pieces(path, ids)
        stream = opened(client, "stream", path, columns=["id"], cache=tmp_path / "cache")
        assert flat(stream.loader(1000, seed=None)) == ids.tolist()
