"""What the registry remembers of a series of weights, and tells its publishers."""

import secrets
import shutil

import pytest

from shuffled.base.errors import ConflictError, QuotaError
from shuffled.protocol import registry as m
from shuffled.protocol.common import Name
from shuffled.protocol.kinds import weights as w
from shuffled.protocol.quotas import SetQuota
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


def publish(bench, node, number, attempt):
    send(bench, node, number, attempt, 0)
    bench.ask(w.RevealVersion(version := send(bench, node, number, attempt, 1)))
    return version


def versions(bench):
    answer = bench.ask(w.FindVersion(open_series(bench), -1))
    return answer.loadable, answer.abandoned


@pytest.mark.parametrize(
    ("keep", "published", "kept", "abandoned"),
    [
        (3, "a4 a5 a6 b5", [4, 5], [6]),
        (3, "a4 a5 a6 b5 b6", [4, 5, 6], [6]),
        (3, "a4 a5 a6 b5 b6 b7", [5, 6, 7], []),
        (2, "a5 a6 b7", [6, 7], []),
        (2, "a5 a6 b6 c7", [6, 7], []),
        (1, "a9 b1", [1], [9]),
        (1, "a9 b1 b2", [2], []),
        (1, "a4 a5 b9", [9], [5]),
        (1, "a5 b8 b9", [9], []),
        (1, "a5 b9 c6", [6], [5, 9]),
        (1, "a5 b9 c1", [1], [5, 9]),
        (1, "a5 b9 c6 c7", [7], []),
        (2, "a9 b1 c1 d1 e0", [0], [1, 9]),
        (4, "a9 b7 b8 c5 c6 d1", [1], [6, 9]),
    ],
)
def test_what_is_left_after_going_back_also_after_a_restart(keep, published, kept, abandoned):
    bench = Bench()
    node = bench.join("a")
    open_series(bench, keep=keep)
    for attempt, number in published.split():
        publish(bench, node, int(number), attempt)
    assert versions(bench) == versions(bench.restarted()) == (kept, abandoned)
    assert len(node.member.copies) == 4 * len(kept + abandoned)


@pytest.mark.parametrize("format", [2, 3])
def test_a_reader_of_a_version_from_an_old_journal_goes_back_too(tmp_path, format):
    shutil.copy(FIXTURES / f"weights-journal-{format}.sqlite", tmp_path / "journal")
    bench = reopen(tmp_path / "journal")
    node, series = bench.join("b", port=2), open_series(bench)
    serial = bench.ask(w.FindVersion(series, -1)).found.serial
    assert bench.ask(w.FindVersion(series, 2, serial=serial)).found.number == 3
    assert bench.ask(after_it := w.FindVersion(series, 3, serial=serial)).is_awaited
    publish(bench, node, 2, "c")
    assert (bench.ask(after_it).found.number, versions(bench)) == (2, ([1, 2], [3]))


@pytest.mark.parametrize("last", [0, 9])
def test_a_quota_does_not_count_an_abandoned_version(last):
    bench = Bench()
    node = bench.join("a")
    open_series(bench, keep=1)
    bench.ask(SetQuota("ns", 2 * 40))  # the kept version, and the next one
    for attempt, number in [("a", last), ("b", 1), ("b", 2)]:
        publish(bench, node, number, attempt)
    for number in (3, 4):
        send(bench, node, number, "b", 0)
    with pytest.raises(QuotaError):
        send(bench, node, 5, "b", 0)


def persisting(keep, *numbers):
    """Attempt "a" has its versions on one node's disk, and the other node's disk is stalled."""
    bench = Bench()
    safe, stalled = bench.join("a", persists=True), bench.join("b", port=2, persists=True)
    open_series(bench, keep=keep)
    for number in numbers:
        publish(bench, safe, number, "a")
        reach_disk(bench, safe)
    return bench, safe, stalled


def reach_disk(bench, node):
    bench.ask(m.Persisted([(copy, True) for copy in node.member.copies]), node)


def lose_copies(bench, node):
    for copy in list(node.member.copies):
        bench.ask(m.Lose(copy, "its node has crashed"), node)


def test_an_abandoned_version_stays_on_disk_until_a_new_one_is_there():
    bench, safe, stalled = persisting(1, 9)
    for number in (1, 2, 3):
        publish(bench, stalled, number, "b")
    assert (versions(bench), len(safe.member.copies)) == (([3], []), 4)
    reach_disk(bench, stalled)
    assert not safe.member.copies


@pytest.mark.parametrize("numbers", [[1], [1, 2, 3]])
def test_the_loss_of_the_new_versions_does_not_make_an_abandoned_one_current(numbers):
    bench, safe, stalled = persisting(1, 9)
    for number in numbers:
        publish(bench, stalled, number, "b")
    lose_copies(bench, stalled)
    assert versions(bench) == ([], [9])
    publish(bench, safe, 1, "b")
    assert versions(bench) == ([1], [9])


@pytest.mark.parametrize("numbers", [[10], [10, 11, 12]])
def test_the_loss_of_higher_versions_brings_back_the_one_that_was_set_aside(numbers):
    bench, _, stalled = persisting(1, 9)
    for number in numbers:
        publish(bench, stalled, number, "b")
    lose_copies(bench, stalled)
    assert versions(bench) == ([9], [])


def test_a_lost_attempt_falls_back_to_the_version_that_it_went_on_from():
    bench, safe, stalled = persisting(2, 4, 9)
    for number in (5, 6):
        publish(bench, stalled, number, "b")
    lose_copies(bench, stalled)
    assert versions(bench)[0] == [4]
    publish(bench, safe, 5, "b")
    assert versions(bench)[0] == [4, 5]
