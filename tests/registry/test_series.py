"""What the registry remembers of a series of weights, and tells its publishers."""

import secrets
import shutil

import pytest

from shuffled import ConflictError
from shuffled.protocol import registry as m
from shuffled.protocol.common import Name
from shuffled.protocol.kinds import weights as w
from shuffled.registry.journals.sqlite import JournalFile
from tests.registry.support import Bench
from tests.registry.test_journal import FIXTURES, reopen


def open_series(bench, **spec):
    spec = w.WeightsSpec(**spec)
    request = m.Open(Name("ns", "policy"), spec, b"p" * 16, next(bench.numbers))
    return bench.ask(request).collection


def send(bench, node, number, attempt, rank, digest=b"d"):
    key, nonce = w.VersionKey(number, attempt, 2), secrets.token_bytes(16)
    begun = bench.ask(w.BeginVersion(open_series(bench), key, rank, 1, nonce))
    bench.commit(node, begun.tensors, 0, digest)
    bench.commit(node, begun.version, rank, digest)
    return begun.version


def write_example(path):
    """Versions that have gone, that are kept and that lack a rank. The fixtures hold the same."""
    bench, journal = Bench(), JournalFile(path)
    node = bench.join("a")
    open_series(bench, keep=3)
    for number, attempt in enumerate("aabb"):
        send(bench, node, number, attempt, 0)
        bench.ask(w.RevealVersion(send(bench, node, number, attempt, 1)))
    send(bench, node, 4, "b", 0)
    journal.write(bench.registry.effects.changes)
    journal.close()


@pytest.mark.parametrize("format", [None, 2, 3])
def test_the_journal_remembers_versions_and_attempts(tmp_path, format):
    if format is None:
        write_example(tmp_path / "journal")
    else:
        shutil.copy(FIXTURES / f"weights-journal-{format}.sqlite", tmp_path / "journal")
    bench = reopen(tmp_path / "journal")
    node, find = bench.join("b", port=2), w.FindVersion(open_series(bench), -1)
    found = bench.ask(find)
    assert (found.loadable, found.unfinished) == ([1, 2, 3], "version 4 lacks rank 1")
    with pytest.raises(ConflictError, match="may no longer publish"):
        send(bench, node, 4, "a", 1)
    with pytest.raises(ConflictError, match="committed with other"):
        send(bench, node, 4, "b", 0, b"other")
    version = send(bench, node, 4, "b", 1)
    assert "has not finished its publish" in bench.ask(find).unfinished
    bench.ask(w.RevealVersion(version))
    assert bench.ask(find).loadable == [2, 3, 4]


def test_the_last_rank_is_told_which_manifests_lack_a_replica():
    bench = Bench()
    first, second = bench.join("a"), bench.join("b", port=2)
    open_series(bench, replicas=2)
    send(bench, first, 1, "a", 0)
    version = send(bench, first, 1, "a", 1)
    bench.commit(second, version, 1)
    assert bench.ask(w.DescribeVersion(version)).short == [0]
