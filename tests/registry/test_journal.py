import contextlib
import secrets
import shutil
import sqlite3
import struct
import typing
from pathlib import Path

import pytest
from msgspec.structs import fields

from shuffled import AbortedError, ConflictError, CorruptionError, ReleasedError
from shuffled.protocol import registry as m
from shuffled.protocol.codec import Struct
from shuffled.protocol.common import Name
from shuffled.protocol.kinds.dataset import Origin
from shuffled.protocol.kinds.stream import OpenWindow, StreamSpec
from shuffled.registry import kinds
from shuffled.registry.journals.sqlite import JournalFile
from shuffled.registry.records import ItemRecord, JournalRecord
from tests.registry.support import LEASE_S, Bench

FIXTURES = Path(__file__).parent.parent / "fixtures"


ORIGIN = Origin("files", "parquet", ["text"], "v1", 1 << 30, 1)


def open_window(bench, shards=(2,), content=b"a"):
    """Open a window of a stream with three shards."""
    spec = StreamSpec(outputs=3, origin=ORIGIN)
    stream = bench.ask(m.Open(Name("ns", "web"), spec, b"w" * 16, next(bench.numbers))).collection
    numbers = struct.pack(f"<{len(shards)}I", *shards)
    contents = content * 16 * len(shards)
    return bench.ask(
        OpenWindow(stream, numbers, contents, secrets.token_bytes(16), next(bench.numbers))
    )


def test_a_listing_says_how_many_shards_a_stream_has():
    open_window(bench := Bench(), shards=(0, 2))
    [entry] = bench.ask(m.ListNames(None))
    assert entry.summary == "3 shards, 0 of the 2 in open windows loaded"


def write_example(path):
    """One of each kind of record. The fixtures hold the same, as far as their formats could."""
    bench, journal = Bench(), JournalFile(path)
    node = bench.join("a")
    bench.commit(node, bench.open("half", by=["key"], partitions=4, ttl_s=100), 0, b"digest")
    bench.ask(m.Abort(bench.open("aborted"), "out of memory"))
    bench.put(node, "model", b"1")
    bench.put(node, "model", b"2")
    bench.ask(m.Release(bench.put(node, "deleted", b"1").collection))
    bench.commit(node, open_window(bench), 0, b"first")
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


@pytest.mark.parametrize(
    ("restarted", "knows_content"),
    [("fresh", True), ("journal-2.sqlite", False), ("journal-3.sqlite", False)],
    indirect=["restarted"],
)
def test_a_stream_remembers_what_its_shards_held_for_the_same_bytes(restarted, knows_content):
    assert restarted.names() == ["half", "aborted", "model", "web"]
    node, window = restarted.join("b", port=2), open_window(restarted, [2, 0])
    with pytest.raises(ConflictError) if knows_content else contextlib.nullcontext():
        restarted.commit(node, window, 0, b"other")
    restarted.commit(node, open_window(restarted, [2, 0], b"b"), 0, b"edited")


@pytest.mark.parametrize("format", [1, 2])
def test_an_earlier_format_is_raised_by_a_new_collection_and_keeps_the_old(tmp_path, format):
    def restart(*names):
        journal = JournalFile(path)
        bench = Bench(journal.read())
        bench.join("a")
        for name in names:
            bench.open(name)
        journal.write(bench.registry.effects.changes)
        journal.close()
        with contextlib.closing(sqlite3.connect(path)) as database:
            return database.execute("PRAGMA user_version").fetchone()[0], bench.names()

    shutil.copy(FIXTURES / f"journal-{format}.sqlite", path := tmp_path / "journal")
    found, names = restart()
    assert found == format
    assert restart("new") == restart() == (3, [*names, "new"])


def test_no_record_holds_a_message():
    """Else a change to the protocol would change the journal's format."""
    waiting = [JournalRecord, *(kind.record_type for kind in kinds.COLLECTION_TYPES)]
    waiting += JournalRecord.__subclasses__() + ItemRecord.__subclasses__()
    seen = set()
    while waiting:
        seen.add(kind := waiting.pop())
        is_struct = isinstance(kind, type) and issubclass(kind, Struct)
        waiting += [each.type for each in fields(kind)] if is_struct else typing.get_args(kind)
    modules = {kind.__module__ for kind in seen if isinstance(kind, type)}
    assert "shuffled.registry.kinds.dataset" in modules
    assert [module for module in modules if module.startswith("shuffled.protocol")] == []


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
