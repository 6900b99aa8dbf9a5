"""Checks a cluster against what `writer.py` recorded, through the public API and the command."""

import json

import pytest

import shuffled
from tests.stored import writer
from tests.stored.writer import plain
from tests.support import TOKEN, cli


def read_expected(folder):
    return json.loads((folder / "expected.json").read_text())


def check_loaded(client, folder):
    """Datasets from files open whole by their names.

    Release 0.2.0 kept no digests of the files, so a call with the files loads them again.
    """
    expected = read_expected(folder)
    datasets = {name: client.dataset(name) for name in expected["loaded"]}
    assert writer.read_datasets(datasets) == expected["loaded"]
    assert client.stats()["bytes_sent"] == 0
    assert writer.read_datasets(writer.open_loaded(client, folder / "files")) == expected["loaded"]
    loader = writer.open_loader(writer.open_held(client, folder / "files"))
    assert writer.take_batches(loader, 1) == [expected["held"]]


def check_ended(client):
    with pytest.raises(shuffled.AbortedError, match="its input is gone"):
        writer.open_aborted(client).read_all(0)
    assert not {"released", "deleted"} & set(client.list())


def check_checkpoints(sources, folder):
    """A stream keeps its order until its epoch ends. A checkpoint may be saved again meanwhile."""
    for name, taken in read_expected(folder)["checkpoints"].items():
        for each in taken:
            state, following = each["checkpoint"], each["following"]
            epochs = epochs_of_streams(state)
            for done, batch in enumerate(following):
                loader = writer.open_loader(sources[name])
                loader.load_state_dict(json.loads(json.dumps(state)))
                found, state = writer.take_batches(loader, 1), loader.state_dict()
                if epochs_of_streams(state) != epochs:
                    assert done, name
                    break
                assert found == [batch], name


def epochs_of_streams(state):
    sources = [state, *state.get("sources", {}).values()]
    return [each["epoch"] for each in sources if each.get("kind") == "stream"]


def check_unchanged(daemons, registry, folder):
    """Read all that `go_on` leaves as it is."""
    client, expected = daemons.connect(registry), read_expected(folder)
    assert client.list() == expected["names"]
    assert writer.read_outputs(client) == expected["outputs"]
    check_loaded(client, folder)
    assert plain(client.get("value")) == plain(writer.value(1))
    assert client.latest("being-read") == (2, b"new")
    assert client.get("file") == writer.FILE_BYTES
    other = daemons.connect(registry, namespace="team").dataset("written", shards=1)
    assert plain(other.take(range(writer.ROWS))) == plain(writer.arrays(9))
    check_ended(client)
    check_checkpoints(writer.open_sources(client, folder / "files"), folder)


def check_conflicts(client, folder):
    """The arguments of each name and the digests of its outputs are still known."""
    files = folder / "files"
    for call in (
        lambda: client.shuffle("keyed", maps=2, partitions=3, by="id"),
        lambda: client.dataset("written", shards=2, fingerprint="v2"),
        lambda: client.dataset("prepared", fingerprint="cubes"),
        lambda: client.dataset_from_files("written", files / "csv"),
        lambda: client.dataset_from_files("stream", files / "jsonl"),
        lambda: client.weights("policy", keep=3),
        lambda: client.weights("written"),
        lambda: client.put("value", b"other"),
        lambda: writer.open_unfinished(client).write(0, writer.arrays(1)),
    ):
        with pytest.raises(shuffled.ConflictError):
            call()


def go_on(client, folder):
    """Finish what was unfinished, and add further versions."""
    writer.write_outputs(client)  # the same rows must still have the same digests
    unfinished = writer.open_unfinished(client)
    assert unfinished.missing() == [1]
    unfinished.write(1, writer.arrays(1))

    version, value = client.latest("overwritten")
    assert (version, plain(value)) == (2, plain(writer.value(2)))
    assert client.put("overwritten", writer.value(3), overwrite=True) == 3
    assert client.put("deleted", b"again") == 2
    assert client.delete("deleted")

    weights = writer.open_weights(client)
    assert weights.versions() == [2, 3]
    loaded = {str(number): plain(weights.load(version=number)[1]) for number in (2, 3)}
    assert loaded == read_expected(folder)["weights"]
    writer.publish(weights, 4, ranks=[1])
    assert weights.versions() == [3, 4]
    writer.publish(weights, 5)


def check_gone_on(client):
    ids = writer.open_unfinished(client).read_all(0)["id"]
    assert ids.tolist() == list(range(2 * writer.ROWS))
    version, value = client.latest("overwritten")
    assert (version, plain(value)) == (3, plain(writer.value(3)))
    weights = writer.open_weights(client)
    assert weights.versions() == [4, 5]
    for number in (4, 5):
        whole = writer.state(number, 0) | writer.state(number, 1)
        assert plain(weights.load(version=number)[1]) == plain(whole)


def check_everything(daemons, registry, folder, restart):
    """Open all data, go on with it, and open it again after `restart` has restarted the cluster."""
    client = daemons.connect(registry)
    check_unchanged(daemons, registry, folder)
    check_conflicts(client, folder)
    listing = cli("ls", "--registry", registry.address, env={"SHUFFLED_TOKEN": TOKEN}).stdout
    assert [name for name in read_expected(folder)["names"] if name not in listing.split()] == []
    go_on(client, folder)
    check_gone_on(client)
    restart()
    check_unchanged(daemons, registry, folder)
    check_gone_on(daemons.connect(registry))
