import itertools

import pytest

from shuffled import AbortedError, ConflictError, ReleasedError, SchemaError
from shuffled.base.errors import StaleError
from shuffled.protocol import registry as m
from shuffled.protocol.codec import Answer, Failure, pack, unpack
from shuffled.protocol.common import Name, Usage
from shuffled.protocol.kinds.block import Abandon, HoldBlock, Peek
from shuffled.protocol.kinds.queue import QueueSpec
from shuffled.protocol.kinds.weights import WeightsSpec
from shuffled.registry.journals.sqlite import JournalFile
from shuffled.registry.members import SUSPECT_S, UNKNOWN_COPY_S
from shuffled.registry.model import Peer
from tests.registry.support import LEASE_S, Bench
from tests.registry.test_journal import open_window, reopen


@pytest.fixture
def bench():
    return Bench()


def test_the_first_digest_is_final_even_once_its_copy_is_lost(bench):
    a, b, shuffle = bench.join("a"), bench.join("b", 2), bench.open()
    assert bench.commit(a, shuffle, 0, b"first").wanted
    bench.commit(b, shuffle, 0, b"first", copy_id=9)
    assert bench.ask(m.TakeOrders(), a).drop + bench.ask(m.TakeOrders(), b).drop != []
    assert not bench.commit(b, shuffle, 0, b"other", keep_existing=True).wanted
    bench.kill(a)
    bench.ask(m.Lose(9, "has lost it too"), b)
    bench.wait(2.1)
    assert bench.lost(shuffle) == [0]
    for keep_existing in (False, True):
        with pytest.raises(ConflictError, match="map 0 of shuffle 's'"):
            bench.commit(b, shuffle, 0, b"other", keep_existing=keep_existing)
    assert bench.commit(b, shuffle, 0, b"first").wanted
    assert bench.lost(shuffle) == []


def test_a_commit_that_comes_twice_counts_once(bench):
    node, shuffle = bench.join("a"), bench.open()
    assert [bench.commit(node, shuffle, 0, copy_id=5).wanted for _ in range(2)] == [True, True]
    assert bench.ask(m.Locate(shuffle)).written == 1


def test_a_put_that_comes_again_after_an_overwrite_changes_nothing(bench):
    node = bench.join("a")
    assert bench.put(node, "w", b"old", nonce=b"1").version == 1
    assert bench.put(node, "w", b"new").version == 2
    assert bench.put(node, "w", b"old", nonce=b"1").version == 1
    assert bench.ask(m.Lookup(Name("ns", "w"))).version == 2


def test_a_put_that_was_given_up_does_not_overwrite_a_later_one(bench):
    node = bench.join("a")
    bench.ask(Abandon(Name("ns", "w"), b"held up"))
    newer = bench.put(node, "w", b"newer")
    with pytest.raises(ReleasedError, match="given up"):
        bench.put(node, "w", b"older", nonce=b"held up")
    assert bench.ask(m.Lookup(Name("ns", "w"))) == m.Found(newer.collection, 1)


def test_a_silent_node_is_suspect_then_dead_then_taken_back(bench):
    node, shuffle = bench.join("a"), bench.open()
    bench.commit(node, shuffle, 0, copy_id=5)
    bench.freeze(node)
    bench.wait(SUSPECT_S + 0.1)
    assert (bench.states(), bench.lost(shuffle)) == ({"a": "suspect"}, [])
    bench.wait(LEASE_S)
    assert (bench.states(), bench.lost(shuffle)) == ({}, [0])
    with pytest.raises(StaleError):
        bench.ask(m.Heartbeat(Usage()), node)
    bench.join("a", holding=[m.Held(5, shuffle, 0, b"d")])
    assert (bench.states(), bench.lost(shuffle)) == ({"a": "live"}, [])


def test_a_new_incarnation_ends_a_silent_one_at_its_address_but_not_one_that_speaks(bench):
    silent, _ = bench.join("silent", 1), bench.join("speaks", 2)
    bench.freeze(silent)
    bench.join("new", 1)
    bench.join("twin", 2)
    bench.wait(2.1)
    assert bench.states() == {"speaks": "live", "new": "live", "twin": "live"}


def test_a_report_attaches_only_what_was_committed(bench):
    first, shuffle = bench.join("a"), bench.open()
    bench.commit(first, shuffle, 0, b"real")
    bench.kill(first)
    bench.wait(2.1)
    claims = [(1, shuffle, 0, b"fake"), (2, shuffle, 1, b"real"), (3, b"gone", 0, b"real")]
    held = [*(m.Held(*claim) for claim in claims), m.Held(4, shuffle, 1, b"x", pending=True)]
    node = bench.join("b", 2, holding=held)
    assert bench.ask(m.TakeOrders(), node).drop == [3]
    bench.wait(UNKNOWN_COPY_S + 1)  # in which the journal that knows the others may turn up
    assert bench.ask(m.TakeOrders(), node).drop == [1, 2]
    assert (bench.lost(shuffle), bench.ask(m.FindGaps(shuffle)).unwritten) == ([0], [1])


def test_a_copy_that_became_surplus_while_its_node_was_silent_is_dropped(bench):
    a, b, shuffle = bench.join("a"), bench.join("b", 2), bench.open()
    bench.commit(a, shuffle, 0)
    bench.freeze(a)
    bench.wait(4)
    assert bench.commit(b, shuffle, 0).wanted
    assert len(bench.ask(m.TakeOrders(), a).drop + bench.ask(m.TakeOrders(), b).drop) == 1


def test_ttl_runs_from_the_end_of_the_last_hold(bench):
    shuffle = bench.open(ttl_s=5, hold=1)
    bench.wait(20)
    bench.ask(m.Unhold(1))
    bench.wait(4.8)
    assert bench.names() == ["s"]
    bench.wait(0.4)
    with pytest.raises(ReleasedError, match="expired after its ttl of 5 s"):
        bench.lost(shuffle)


@pytest.mark.parametrize("spec", [QueueSpec, WeightsSpec])
def test_what_a_job_resumes_from_expires_only_by_a_stated_ttl(bench, tmp_path, spec):
    bench.ask(m.Open(Name("ns", "run"), spec(), b"a" * 16, 1))
    bench.ask(m.Unhold(1))
    (journal := JournalFile(tmp_path / "journal")).write(bench.registry.effects.changes)
    journal.close()
    for each in (bench, reopen(tmp_path / "journal")):
        each.registry.collections.tick(each.now + 1e9)
        assert each.names() == ["run"]
    bench.ask(m.Open(Name("ns", "run"), spec(ttl_s=2), b"b" * 16, 2))
    bench.ask(m.Unhold(2))
    bench.wait(2.2)
    assert bench.names() == []


def test_an_overwritten_version_stays_for_its_reader_and_no_longer(bench):
    node = bench.join("a")
    old = bench.put(node, "w", b"old", copy_id=5).collection
    bench.ask(HoldBlock(Name("ns", "w"), hold=9))
    bench.put(node, "w", b"new")
    bench.wait(10)
    assert bench.ask(m.Locate(old)).table is not None
    bench.ask(m.Unhold(9))
    bench.wait(0.1)
    assert bench.ask(m.TakeOrders(), node).drop == [5]


def test_a_peek_finds_only_a_newer_block_with_a_live_copy(bench):
    node, name = bench.join("a"), Name("ns", "w")
    bench.put(node, "w", b"old", copy_id=5)
    bench.commit(node, bench.open("s", maps=1), 0)
    assert [place.copy_id for place in bench.ask(Peek(name, 0)).copies] == [5]
    assert bench.ask(Peek(name, 1)) is None
    assert bench.ask(Peek(Name("ns", "s"), 0)) is None
    bench.freeze(node)
    bench.wait(5)
    assert bench.ask(Peek(name, 0)) is None


def test_the_bytes_of_small_blocks_are_cached_within_a_bound_while_a_node_has_them(
    bench, set_limits
):
    def contents():
        return [bench.ask(Peek(Name("ns", name), 0)).content for name in "abc"]

    set_limits(MAX_CACHE_BYTES=2500)
    node, first, second = bench.join("a"), bytes(1000), b"2" * 1000
    for name in "abc":
        bench.put(node, name, b"1", content=first)
    assert contents() == [None, first, first]
    bench.ask(m.Release(bench.ask(m.Lookup(Name("ns", "c"))).collection))
    bench.put(node, "c", b"2", content=second)
    assert contents() == [None, first, second]
    bench.put(node, "c", b"3")
    assert contents() == [None, first, None]
    bench.kill(node)
    assert bench.ask(Peek(Name("ns", "b"), 0)) is None


def test_only_so_many_connections_are_shortcuts(bench, set_limits):
    set_limits(MAX_SHORTCUTS=1)
    first, second = Peer(), Peer()
    assert [bench.ask(m.AskForShortcut(), peer) for peer in (first, second)] == [True, False]
    bench.registry.disconnect(first, bench.now)
    assert bench.ask(m.AskForShortcut(), second)


def test_nothing_of_a_names_earlier_use_reaches_the_next(bench):
    node, old = bench.join("a"), bench.open()
    bench.ask(m.Release(old))
    new = bench.open()
    with pytest.raises(ReleasedError):
        bench.commit(node, old, 0)
    bench.ask(m.Release(old))
    bench.ask(m.Abort(old, "late"))
    assert bench.ask(m.FindGaps(new)).unwritten == [0, 1]


def test_the_first_reason_for_an_abort_stays(bench):
    shuffle = bench.open()
    bench.ask(m.Abort(shuffle, "the cause"))
    bench.ask(m.Abort(shuffle, "a consequence"))
    with pytest.raises(AbortedError, match="the cause"):
        bench.lost(shuffle)


def test_readers_are_woken_by_completion_and_not_by_each_commit(bench):
    node, shuffle = bench.join("a"), bench.open(maps=3)
    topic = bench.ask(m.Locate(shuffle, wait_s=1)).topic
    woken = []
    for output in range(3):
        bench.registry.effects.topics.clear()
        bench.commit(node, shuffle, output)
        woken.append(topic in bench.registry.effects.topics)
    assert woken == [False, False, True]


def test_endless_overwrites_take_bounded_memory(bench, set_limits):
    set_limits(MAX_TOMBSTONES=10)
    node = bench.join("a")
    assert [bench.put(node, "w", b"d").version for _ in range(500)] == list(range(1, 501))
    collections = bench.registry.collections
    assert len(collections.all) + len(collections.tombstones) + len(collections._expiries) < 100


def test_ended_parts_do_not_push_out_the_version_of_a_deleted_block(bench, set_limits):
    set_limits(MAX_TOMBSTONES=3)
    node, collections = bench.join("a"), bench.registry.collections
    bench.ask(m.Release(bench.put(node, "w", b"d").collection))
    for _ in range(9):
        collections.end(collections.get(open_window(bench)), "was freed")
    assert len(collections.tombstones) == 1 + 3
    assert bench.put(node, "w", b"d").version == 2


@pytest.mark.parametrize("error", [SchemaError("column 'a' differs"), ValueError("no column 'a'")])
def test_the_cause_of_an_abort_reaches_others_with_its_type_also_after_a_restart(bench, error):
    window = open_window(bench)
    stream = bench.ask(m.Lookup(Name("ns", "web"))).collection
    for request in (m.Abort(stream, "it cannot be loaded", Failure.of(error)), m.Release(stream)):
        bench.ask(request)
        for registry, id in itertools.product((bench, bench.restarted()), (stream, window)):
            with pytest.raises((AbortedError, ReleasedError)) as sent:
                registry.lost(id)
            with pytest.raises(sent.type) as received:
                unpack(Answer, pack(Answer.failure(sent.value))).result(object)
            assert repr(received.value.cause) == repr(error)
