"""`--persist`: a crash just after data is replaced leaves one of the two versions whole."""

import gc
import sys

import numpy as np
import pytest

import shuffled
from shuffled.base.units import MIB
from tests.server.test_persistence import manifests
from tests.support import eventually, noise, stalled_disk, status
from tests.web import Site

# This is `shuffled`, with a disk that stalls for copies but not for the journal.
STALLING = """
import os, pathlib, sys
from tests.sabotage import SpillFile, _stalling, main
SpillFile.write = _stalling(SpillFile.write, pathlib.Path(sys.argv.pop(1), str(os.getpid())))
main()
"""


class Block:
    def __init__(self, client, folder):
        self.client = client

    def write(self, number):
        self.client.put("x", np.full(1000, number), overwrite=True)

    def read(self):
        return set(self.client.get("x"))


class Weights:
    keep = 1

    def __init__(self, client, folder):
        self.series = client.weights("x", keep=self.keep)

    def write(self, number):
        self.series.publish(number, {"x": np.full(1000, number)})

    def read(self):
        return set(self.series.load()[1]["x"])


class TwoWeights(Weights):
    keep = 2


def wait_for_the_disk(node):
    eventually(lambda: Site(node.address).metrics()["node_unpersisted_bytes"] == 0)


@pytest.mark.parametrize(
    ("kind", "is_one_process"),
    [
        (Block, True),
        (Weights, False),
        pytest.param(Block, False, marks=pytest.mark.exhaustive),
        pytest.param(Weights, True, marks=pytest.mark.exhaustive),
        pytest.param(TwoWeights, False, marks=pytest.mark.exhaustive),
    ],
)
def test_a_version_on_disk_stays_until_the_next_is_there(daemons, tmp_path, kind, is_one_process):
    registry = None if is_one_process else daemons.start("--registry-only")
    join = ["--join", registry.address] if registry else []
    node = daemons.start(
        *join, "--persist", command=[sys.executable, "-c", STALLING, str(tmp_path)]
    )
    data = kind(daemons.connect(registry or node), tmp_path)
    data.write(1)
    wait_for_the_disk(node)
    count = len(manifests(tmp_path / "dir"))
    with stalled_disk(tmp_path, node):
        data.write(2)
        assert data.read() == {2}
        node.restart()
    assert data.read() == {1}
    data.write(3)
    wait_for_the_disk(node)
    eventually(lambda: len(manifests(tmp_path / "dir")) == count * getattr(data, "keep", 1))
    assert data.read() == {3}


def test_a_job_that_has_gone_back_stays_so_through_crashes(daemons, tmp_path):
    node = daemons.start("--persist", command=[sys.executable, "-c", STALLING, str(tmp_path)])
    client = daemons.connect(node)
    trainer, reader = (client.weights("x", keep=1) for _ in range(2))

    def publish(attempt, number):
        assert trainer.publish(number, {attempt: np.full(1000, number)}, attempt=attempt)

    def assert_loads(attempt, number, **arguments):
        np.testing.assert_equal(reader.load(**arguments), (number, {attempt: [number] * 1000}))

    publish("a", 9)
    assert_loads("a", 9)
    wait_for_the_disk(node)
    with stalled_disk(tmp_path, node):
        for number in (1, 2):
            publish("b", number)
        node.restart()
    eventually(lambda: "abandoned=True [9]" in _refusal(reader, version=0, abandoned=True))
    assert reader.versions() == []
    assert_loads("a", 9, abandoned=True)
    publish("c", 1)
    wait_for_the_disk(node)
    node.restart()
    assert_loads("c", 1, after=9)
    assert_loads("a", 9, abandoned=True)
    with pytest.raises(shuffled.ConflictError, match="may no longer publish"):
        publish("a", 10)


def _refusal(series, **arguments):
    with pytest.raises(shuffled.ReleasedError) as caught:
        series.load(**arguments)
    return str(caught.value)


def test_a_dataset_of_other_files_stays_on_disk_but_is_given_only_for_those(daemons, tmp_path):
    node = daemons.start("--persist", command=[sys.executable, "-c", STALLING, str(tmp_path)])
    client = daemons.connect(node)

    def load(number):
        (path := tmp_path / f"{number}.jsonl").write_text(f'{{"x": {number}}}\n')
        return client.dataset_from_files("x", path)._aio._id

    first = load(1)
    wait_for_the_disk(node)
    with stalled_disk(tmp_path, node):
        load(2)
        gc.collect()
        node.restart()
    with pytest.raises(shuffled.DataLostError):
        client.dataset("x").take([0])
    assert load(1) == first


def test_overwrites_go_on_where_the_disk_has_room_for_one_version(daemons):
    node = daemons.start("--persist", "--memory", "5MiB", "--disk", "3MiB")
    client = daemons.connect(node)
    for number in range(4):
        client.put("x", value := noise(2 * MIB, number), overwrite=True)
        if number == 0:
            wait_for_the_disk(node)
        else:
            eventually(lambda: status(client)[0].usage.copies == 2)
        assert client.get("x") == value
