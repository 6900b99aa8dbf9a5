"""`--persist`: a successor gives the right rows or `DataLostError`, whatever its folder holds."""

import itertools
import os
import resource
import shutil
import signal
import sys
import threading
from pathlib import Path

import pytest

import shuffled
from shuffled.base.units import MIB
from shuffled.server.settings import ServeSettings
from shuffled.server.store.folders import PersistedFolder
from tests import memory
from tests.support import (
    TOKEN,
    UNCACHED_BYTES,
    assert_rows,
    assert_whole,
    cli,
    eventually,
    fill,
    fill_dataset,
    free_port,
    noise,
    status,
)
from tests.web import Site

FIXTURE = Path(__file__).parents[1] / "fixtures" / "persisted-1"


def manifests(folder):
    return sorted(folder.glob("persisted/*/*/*.copy"))


def data_files(folder):
    return sorted(folder.glob("persisted/*/*/[0-9]*[0-9]"))


def stop(*daemons):
    for daemon in daemons:
        daemon.process.terminate()
    assert {daemon.process.wait() for daemon in daemons} == {0}


@pytest.fixture
def registry(daemons):
    return daemons.start("--registry-only")


@pytest.fixture
def start_node(daemons, registry, tmp_path):
    def start(*flags, dir="node"):
        return daemons.start(
            "--join", registry.address, "--persist", "--dir", tmp_path / dir, *flags
        )

    return start


def test_a_restart_of_everything_loses_nothing_and_a_release_frees_the_disk(daemons, tmp_path):
    first = daemons.start("--persist", "--memory", "20MiB")
    second = daemons.start("--join", first.address, "--persist")  # in the same --dir
    client = daemons.connect(first)
    shuffle, dataset = fill(client), fill_dataset(client, sizes=(1000, 0, 3000), replicas=2)
    client.put("large", large := noise(50 * MIB))
    for _ in range(2):  # an adopted copy can be adopted again
        stop(first, second)
        first.restart()
        second.restart()
        assert_whole(shuffle)
        assert_rows(dataset.take([3999, 1]), [3999, 1])
        assert client.get("large") == large
        assert len(status(client)) == 2
    for name in client.list():
        client.delete(name)
    eventually(lambda: not any(node.usage.disk_bytes for node in status(client)))
    assert manifests(tmp_path / "dir") == data_files(tmp_path / "dir") == []
    assert "WARNING" not in first.log.read_text() + second.log.read_text()


def test_a_reader_waits_for_the_successor_of_a_crashed_node(
    daemons, registry, start_node, tmp_path
):
    node, client = start_node(), daemons.connect(registry)
    shuffle = fill(client)
    eventually(lambda: len(manifests(tmp_path / "node")) == 4)
    node.kill()
    (unfinished := manifests(tmp_path / "node")[0].with_name("7")).write_bytes(b"half a copy")
    (later := threading.Timer(3, start_node)).start()  # longer than any other node is waited for
    assert_whole(shuffle)
    later.join()
    eventually(lambda: not unfinished.exists())


def test_copies_that_come_after_the_lease_are_still_accepted(daemons, tmp_path):
    registry = daemons.start("--registry-only", "--lease", 2)
    node = daemons.start("--join", registry.address, "--persist")
    shuffle = fill(daemons.connect(registry))
    stop(node)
    with pytest.raises(shuffled.DataLostError):
        assert_whole(shuffle)
    node.restart()
    assert_whole(shuffle)


def test_a_backup_brings_back_no_earlier_creation_of_a_name(
    daemons, registry, start_node, tmp_path
):
    node, client, folder = start_node(), daemons.connect(registry), tmp_path / "node"
    for name in ("kept", "overwritten"):
        client.put(name, f"first {name}")
    earlier = fill(client, rows=10)
    eventually(lambda: len(manifests(folder)) == 6)
    shutil.copytree(folder, tmp_path / "backup")
    earlier.release()
    later = fill(client, rows=20)
    client.put("overwritten", "second", overwrite=True)
    stop(node)
    shutil.rmtree(folder)
    shutil.copytree(tmp_path / "backup", folder)
    start_node()
    assert client.get("kept") == "first kept"
    for read in (lambda: later.read_all(0), lambda: client.get("overwritten")):
        with pytest.raises(shuffled.DataLostError):
            read()
    eventually(lambda: len(manifests(folder)) == len(data_files(folder)) == 1)


def test_a_folder_may_be_cloned_while_its_node_runs(daemons, registry, start_node, tmp_path):
    original = start_node()
    shuffle = fill(client := daemons.connect(registry))
    eventually(lambda: len(manifests(tmp_path / "node")) == 4)
    shutil.copytree(tmp_path / "node", tmp_path / "clone")
    start_node(dir="clone")
    eventually(lambda: len(manifests(tmp_path / "node") + manifests(tmp_path / "clone")) == 4)
    assert [node.state for node in status(client)] == ["live", "live"]

    os.kill(original.pid, signal.SIGSTOP)  # so that the clone is the first to rejoin
    registry.restart()
    eventually(lambda: any(node.state == "live" for node in status(client)))
    assert sorted(node.state for node in status(client)) == ["live", "suspect"]
    os.kill(original.pid, signal.SIGCONT)
    assert_whole(shuffle)


def flip(data):
    return data[:50] + bytes([data[50] ^ 1]) + data[51:]


def test_files_that_are_damaged_or_cut_short_lose_only_their_copy(
    daemons, registry, start_node, tmp_path
):
    node, client, folder = start_node(), daemons.connect(registry), tmp_path / "node"
    harms = [flip, lambda data: data[:-1], lambda _: b"", lambda data: bytes(len(data))]
    harms += [lambda _: data_files(folder)[0].read_bytes()]  # of the intact copy
    client.put("intact", intact := noise(UNCACHED_BYTES))
    eventually(lambda: manifests(folder))
    targets = {}
    for number, (files, harm) in enumerate((f, h) for f in (manifests, data_files) for h in harms):
        before = set(files(folder))
        client.put(str(number), noise(UNCACHED_BYTES, number + 1))
        eventually(lambda count=number + 2: len(manifests(folder)) == count)
        [path] = set(files(folder)) - before
        targets[path] = harm
    stop(node)
    for path, harm in targets.items():
        path.write_bytes(harm(path.read_bytes()))
    start_node()
    for number in range(len(targets)):
        with pytest.raises(shuffled.DataLostError):
            client.get(str(number))
    assert client.get("intact") == intact
    eventually(lambda: len(manifests(folder)) == len(data_files(folder)) == 1)


def test_the_folders_of_other_clusters_and_formats_are_kept_and_named(daemons, tmp_path):
    registry = daemons.start("--registry-only", "--dir", tmp_path / "first")
    node = daemons.start("--join", registry.address, "--persist")
    daemons.connect(registry).put("v", "of the first cluster")
    [manifest] = eventually(lambda: manifests(tmp_path / "dir"))
    shutil.copytree(manifest.parent, future := manifest.parent.with_name("v99-0123456789abcdef"))

    registry.kill()
    other = daemons.start("--registry-only", "--listen", registry.address, "--dir", tmp_path / "b")
    daemons.connect(other).put("v", "of the second cluster")
    (plain := daemons.start("--join", other.address)).kill()  # without the flag, in the same --dir
    assert "only a node with --persist serves" in plain.log.read_text()
    report = cli("doctor", "--registry", other.address, env={"SHUFFLED_TOKEN": TOKEN}, check=False)
    for path in (manifest.parent, future):
        assert str(path) in node.log.read_text()
        assert str(path) in report.stdout

    other.kill()
    registry.restart()
    assert daemons.connect(registry).get("v") == "of the first cluster"
    assert (future / manifest.name).exists()


def test_a_full_disk_refuses_no_write_and_is_reported(daemons, registry, start_node, tmp_path):
    node, client = start_node("--disk", "3MiB"), daemons.connect(registry)
    values = {name: noise(2 * MIB, seed) for seed, name in enumerate("abc")}
    for name, value in values.items():
        client.put(name, value)
    eventually(lambda: "would not survive a restart" in node.log.read_text())
    assert Site(node.address).metrics()["node_unpersisted_bytes"] >= 4 * MIB
    for name in "ab":
        client.delete(name)
    client.put("too large", noise(4 * MIB))
    eventually(lambda: status(client)[0].usage.copies == 2)
    eventually(lambda: Site(node.address).metrics()["node_unpersisted_bytes"] < 5 * MIB)
    client.put("behind it", "small")
    node.process.terminate()
    assert node.process.wait() == 1
    assert "1 copies not persisted" in node.log.read_text()
    start_node()
    assert client.get("behind it") == "small"
    assert client.get("c") == values["c"]
    with pytest.raises(shuffled.DataLostError):
        client.get("too large")


def test_no_acknowledged_write_is_lost_to_a_stop_in_mid_job(daemons, registry, start_node):
    node, client = start_node(), daemons.connect(registry)
    for number in range(60):
        if number % 20 == 5:
            os.kill(node.pid, signal.SIGTERM)
            (turn := threading.Thread(target=lambda: (node.process.wait(), node.restart()))).start()
        client.put(str(number), noise(MIB, number))
        if number % 20 == 19:
            turn.join()
    assert all(client.get(str(number)) == noise(MIB, number) for number in range(60))


def test_copies_of_format_1_are_read(daemons, tmp_path):
    """The fixture is a whole --dir, with the journal, as release 0.2.0 wrote it."""
    shutil.copytree(FIXTURE, tmp_path / "dir")
    [journal] = (tmp_path / "dir").glob("*.sqlite")
    journal.rename(journal.with_name(f"registry-{(port := free_port())}.sqlite"))
    client = daemons.connect(daemons.start("--persist", "--listen", f"127.0.0.1:{port}"))
    assert_whole(client.shuffle("s", maps=2, partitions=3, by="key"), rows=100)
    assert_rows(client.dataset("d").take([0, 199, 7]), [0, 199, 7])
    assert client.get("v") == {"step": 7}


def test_the_flag_needs_a_node_and_a_dir():
    with pytest.raises(ValueError, match="needs a --dir"):
        ServeSettings.from_flags(persist=True, has_token=False)
    with pytest.raises(ValueError, match="runs no node"):
        ServeSettings.from_flags(persist=True, dir=".", registry_only=True, has_token=False)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize("is_shared", [True, False], ids=["shared", "tcp"])
def test_a_sound_file_stands_in_for_damaged_memory(daemons, tmp_path, is_shared):
    node = daemons.start("--persist", "--memory", "40MiB")
    client = daemons.connect(node, shared_memory=is_shared)
    values = {"small": noise(UNCACHED_BYTES), "partly spilled": noise(50 * MIB, 1)}
    for name, value in values.items():
        client.put(name, value)
    eventually(lambda: Site(node.address).metrics()["node_unpersisted_bytes"] == 0, 60)
    for name, value in values.items():
        memory.flip(node.pid, value[3000:3016])
        assert client.get(name) == client.get(name) == value
        client.delete(name)
    assert node.log.read_text().count("check this host's RAM") == 2
    eventually(lambda: not (usage := status(client)[0].usage).disk_bytes + usage.memory_bytes)
    assert manifests(tmp_path / "dir") == data_files(tmp_path / "dir") == []


@pytest.mark.parametrize("end", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_a_running_node_adopts_a_folder_when_its_owner_ends(
    daemons, registry, start_node, tmp_path, end
):
    owner, client = start_node(), daemons.connect(registry)
    shuffle = fill(client)
    eventually(lambda: len(manifests(tmp_path / "node")) == 4)
    manifests(tmp_path / "node")[0].with_name("7").write_bytes(b"half a copy")
    start_node("--name", "heir")
    os.kill(owner.pid, end)
    assert_whole(shuffle)
    assert [node.info.name for node in status(client)] == ["heir"]
    eventually(lambda: len(data_files(tmp_path / "node")) == 4)


def test_a_copy_that_the_disk_refuses_holds_up_no_other(daemons, registry, start_node, tmp_path):
    node, client = start_node(), daemons.connect(registry)
    if not hasattr(resource, "prlimit"):
        pytest.skip("needs prlimit")
    resource.prlimit(node.pid, resource.RLIMIT_FSIZE, (MIB, resource.RLIM_INFINITY))
    client.put("large", noise(2 * MIB))
    for number in range(5):
        client.put(str(number), number)
    eventually(lambda: len(manifests(tmp_path / "node")) == 5)
    resource.prlimit(node.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    eventually(lambda: len(manifests(tmp_path / "node")) == len(data_files(tmp_path / "node")) == 6)


def test_a_rename_that_fails_during_an_adoption_costs_no_copy(
    daemons, registry, start_node, tmp_path, monkeypatch
):
    node, client = start_node(), daemons.connect(registry)
    for number in range(10):
        client.put(str(number), number)
    stop(node)
    [old] = tmp_path.glob("**/persisted/*/v*")
    aside = old.rename(tmp_path / "aside")
    folder = PersistedFolder(old.parents[2], bytes.fromhex(old.parent.name), "heir")
    folder.adopt()
    aside.rename(old)
    turns, replace = itertools.count(), Path.replace

    def fail_once(path, target):
        if next(turns) == 10:
            raise OSError("no space left")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", fail_once)
    assert folder.adopt() is None
    adoption = folder.adopt()
    folder.close()
    assert (len(adoption.manifests), adoption.unfinished) == (10, [])
