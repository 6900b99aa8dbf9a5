import shutil
import sqlite3
from pathlib import Path

import pytest

from shuffled import AbortedError, ConflictError, CorruptionError, ReleasedError
from shuffled.protocol import registry as m
from shuffled.registry.journals.sqlite import JournalFile
from tests.registry.support import LEASE_S, Bench

FIXTURES = Path(__file__).parent.parent / "fixtures"


def open_window(bench, key):
    """Of a stream with three shards. It holds the last of them."""

    def open_loaded(outputs, **spec):
        spec = m.Spec("dataset", outputs, variant="stream", **spec)
        request = m.Open(
            m.Name("ns", "web"), spec, key * 16 if spec.part else b"w" * 16, next(bench.numbers)
        )
        return bench.ask(request).collection

    stream = open_loaded(3, origin=m.Origin("files", "parquet", ["text"], "v1", 1 << 30, 1))
    return open_loaded(1, part=m.Part(stream, key.decode(), (2).to_bytes(4, "little")))


def write_example(path, format=1):
    """One of each kind of record. The fixture of each format was made by this."""
    bench, journal = Bench(), JournalFile(path)
    node = bench.join("a")
    bench.commit(node, bench.open("half", by=["key"], partitions=4, ttl_s=100), 0, b"digest")
    bench.ask(m.Abort(bench.open("aborted"), "out of memory"))
    bench.put(node, "model", b"1")
    bench.put(node, "model", b"2")
    bench.ask(m.Release(bench.put(node, "deleted", b"1").collection))
    if format > 1:
        bench.commit(node, open_window(bench, b"a"), 0, b"first")
    journal.write(bench.registry.effects.changes)
    journal.close()


def reopen(path):
    journal = JournalFile(path)
    try:
        return Bench(journal.read())
    finally:
        journal.close()


@pytest.fixture(params=["fresh", *sorted(path.name for path in FIXTURES.glob("journal-*"))])
def restarted(request, tmp_path):
    if request.param == "fresh":
        write_example(tmp_path / "journal")
    else:
        shutil.copy(FIXTURES / request.param, tmp_path / "journal")
    return reopen(tmp_path / "journal")


def test_nothing_that_was_written_is_forgotten(restarted):
    assert restarted.names()[:3] == ["half", "aborted", "model"]
    half = restarted.open("half", partitions=4)
    with pytest.raises(ConflictError, match=r"by=\['key'\]"):
        restarted.open("half", partitions=4, by=["other"])
    node = restarted.join("a", holding=[m.Held(5, half, 0, b"digest")])
    assert restarted.ask(m.FindGaps(half)) == m.Gaps([1], [])
    with pytest.raises(ConflictError):
        restarted.commit(node, half, 0, b"other")
    with pytest.raises(AbortedError, match="out of memory"):
        restarted.lost(restarted.open("aborted"))
    assert restarted.put(node, "model", b"3").version == 3
    assert restarted.put(node, "deleted", b"2").version == 2


@pytest.mark.parametrize("is_fresh", [True, False])
def test_format_2_remembers_what_the_shards_of_a_stream_held(tmp_path, is_fresh):
    if is_fresh:
        write_example(tmp_path / "journal", 2)
    else:
        shutil.copy(FIXTURES / "journal-2.sqlite", tmp_path / "journal")
    restarted = reopen(tmp_path / "journal")
    assert restarted.names() == ["half", "aborted", "model", "web"]
    node, window = restarted.join("b", port=2), open_window(restarted, b"b")
    with pytest.raises(ConflictError):
        restarted.commit(node, window, 0, b"other")
    restarted.commit(node, window, 0, b"first")


def test_an_output_is_not_lost_while_its_node_may_still_report(restarted):
    half = restarted.open("half", partitions=4)
    restarted.wait(LEASE_S - 1)
    assert restarted.lost(half) == []
    restarted.wait(2)
    assert restarted.lost(half) == [0]


def test_a_handle_from_before_a_lost_journal_says_so():
    with pytest.raises(ReleasedError, match="restarted without its journal"):
        Bench().lost(Bench().open())


def test_one_registry_at_a_time_has_a_journal(tmp_path):
    write_example(tmp_path / "journal")
    first = JournalFile(tmp_path / "journal")
    with pytest.raises(ConflictError, match="another registry"):
        JournalFile(tmp_path / "journal")
    first.close()


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("PRAGMA user_version = 99", "format 99.*upgrade"),
        ("PRAGMA application_id = 1", "not a journal of shuffled"),
        ("UPDATE records SET value = x'c1'", "cannot be used"),
    ],
)
def test_a_journal_that_cannot_be_read_is_refused_and_left_alone(tmp_path, statement, message):
    write_example(path := tmp_path / "journal")
    database = sqlite3.connect(path, isolation_level=None)
    database.execute(statement)
    database.close()
    before = path.read_bytes()
    with pytest.raises(CorruptionError, match=message):
        reopen(path)
    assert path.read_bytes() == before
