"""The rules of a queue that only exact timing shows: repeats, late messages and restarts."""

import json
import shutil

import pytest

from shuffled import AbortedError, ConflictError
from shuffled.client.queue.keys import pack_key, unpack_keys
from shuffled.client.queue.loader import View
from shuffled.protocol import registry as m
from shuffled.protocol.common import Name, Seal
from shuffled.protocol.kinds import queue as q
from shuffled.protocol.quotas import SetQuota
from shuffled.registry.journals.sqlite import JournalFile
from shuffled.registry.kinds.queue.state import OFFER_S
from tests.registry.support import Bench
from tests.registry.test_journal import FIXTURES, reopen
from tests.simulation.scale import deep_bytes


class QueueBench:
    def __init__(self, bench=None, **spec):
        self.bench = bench or Bench()
        self.ask = self.bench.ask
        id = self.ask(m.Open(Name("ns", "q"), q.QueueSpec(**spec), b"q" * 16, 0)).collection
        self.access = q.Access(id, self.ask(q.Count(id, None)).aborts)
        self.state = self.bench.registry.collections.all[id]
        self.held = []

    def ticket(self):
        return q.Ticket(1, next(self.bench.numbers))

    def offer(self, keys, version=None, ticket=None):
        items = tuple(q.NewItem(n, 1, 0, key and pack_key(key)) for n, key in enumerate(keys))
        ticket = ticket or self.ticket()
        return q.Offer(self.access, ticket, 2**40 + next(self.bench.numbers), items, version, "p")

    def send(self, node, offer):
        destination = m.Destination(self.access.queue, offer.output, attachment=offer.attachment())
        seal, copy_id = Seal(b"d", len(offer.items), 0, b"raw"), next(self.bench.numbers)
        self.held.append(m.Held(copy_id, self.access.queue, offer.output, b"d"))
        return self.ask(m.Commit(copy_id, destination, seal), node)

    def put(self, node, keys, **options):
        return list(self.send(node, self.offer(keys, **options)).receipt)

    def commit(self, position):
        self.ask(q.CommitPosition(self.access, position))

    def discard(self, before=None, lost=False, ticket=None):
        return self.ask(q.DiscardItems(self.access, ticket or self.ticket(), before, None, lost))

    def missing(self, keys):
        request = q.FindMissing(self.access, [pack_key(key) for key in keys])
        return [keys[index] for index in self.ask(request)]

    def loader(self, batch_size, rank=0, world_size=1, position=0):
        share, id, recuts = q.Share(batch_size, rank, world_size), next(self.bench.numbers), None

        def step():
            nonlocal position, recuts
            found = self.ask(q.TakeStep(self.access, share, position, id, recuts)).step
            position, recuts = found.end, found.recuts
            return unpack_keys([item.key for item in found.items])

        return step

    def lose(self, node):
        self.bench.kill(node)
        self.bench.wait(3)


def write_example(path):
    """The fixture holds what this wrote: one of each record of a queue."""
    queue = QueueBench(capacity=7, replicas=1, ttl_s=100)
    node = queue.bench.join("a")
    queue.put(node, ["a", 2, (3, "c"), None], version=1)
    queue.put(node, ["stale"], version=0)
    queue.put(node, [b"e", "f"], ticket=q.Ticket(2**62, 1))
    queue.loader(3)()
    queue.commit(1)
    queue.discard(before=1)
    queue.ask(q.FinishQueue(queue.access))
    queue.ask(q.AbortHandles(queue.access, "out of memory"))
    journal = JournalFile(path)
    journal.write(queue.bench.registry.effects.changes)
    journal.close()


@pytest.mark.parametrize("source", ["fresh", "queue-journal-3.sqlite"])
def test_the_journal_keeps_all_of_a_queue(tmp_path, source):
    if source == "fresh":
        write_example(tmp_path / "journal")
    else:
        shutil.copy(FIXTURES / source, tmp_path / "journal")
    queue = QueueBench(reopen(tmp_path / "journal"), capacity=7)
    held = [m.Held(n, queue.access.queue, n, b"d") for n in queue.state.outputs]
    node = queue.bench.join("a", holding=held)
    assert queue.ask(q.Count(*queue.access)) == q.Counts(1, 1, 3, 7)
    assert queue.missing(["a", 2, "stale", "f"]) == ["stale"]
    assert queue.put(node, [None, None], ticket=q.Ticket(2**62, 1)) == [1, 1]
    assert queue.loader(7, position=1)() == [2, (3, "c"), None, b"e", "f"]
    with pytest.raises(AbortedError, match="out of memory"):
        queue.ask(q.Count(queue.access.queue, 0))


def test_a_state_of_format_1_loads():
    state = json.loads((FIXTURES / "queue-state-1.json").read_text())
    view = View(type("Reference", (), {"label": "q"}), q.Access(bytes(range(24)), 0), 0)
    assert view.position_of(state) == 4096
    assert view.state_at(4096) == state


def test_a_put_that_comes_again_after_its_items_were_freed_adds_nothing():
    queue = QueueBench()
    node, offer = queue.bench.join("a"), queue.offer([None, None])
    assert queue.send(node, offer).receipt == b"\1\1"
    queue.loader(2)()
    queue.commit(2)
    queue = QueueBench(queue.bench.restarted())
    again = queue.send(node := queue.bench.join("a"), offer)
    assert (again.receipt, again.wanted) == (b"\1\1", False)
    replica = queue.bench.commit(node, queue.access.queue, offer.output)
    assert (replica.wanted, queue.state.outputs, queue.state.unread) == (False, {}, 0)


def test_a_discard_that_comes_again_drops_no_newer_item():
    queue = QueueBench()
    node = queue.bench.join("a")
    queue.put(node, "ab", version=1, ticket=q.Ticket(2, 1))
    assert queue.discard(2, ticket=(ticket := queue.ticket())) == 2
    queue.put(node, "a", version=1, ticket=q.Ticket(2, 2))
    assert (queue.discard(2, ticket=ticket), queue.state.unread) == (2, 1)


def test_a_put_that_has_failed_adds_nothing_later():
    queue = QueueBench()
    node, offer = queue.bench.join("a"), queue.offer("a")
    queue.ask(q.Withdraw(queue.access.queue, offer.ticket, offer.output))
    assert not queue.send(node, offer).wanted
    assert queue.missing("a") == ["a"]


def test_items_come_in_only_once_their_producer_has_seen_the_replicas():
    queue = QueueBench(replicas=2)
    assert queue.send(queue.bench.join("a"), offer := queue.offer("a")).receipt == b""
    assert queue.state.unread == 0
    assert queue.ask(q.Enqueue(offer)).receipt == b"\1"


def test_what_a_dead_producer_could_not_put_is_freed():
    queue = QueueBench(capacity=1)
    node = queue.bench.join("a")
    assert [queue.put(node, "ab"), queue.put(node, "c")] == [[1], []]
    late = queue.offer("d")
    queue.send(node, late)
    queue.bench.wait(OFFER_S + 1)
    queue.loader(1)()
    queue.commit(1)
    assert queue.state.outputs == node.member.copies == {}
    assert queue.ask(q.Enqueue(late)) == q.Enqueued(b"")


def test_a_node_that_was_away_drops_what_was_freed_meanwhile():
    queue = QueueBench()
    queue.put(node := queue.bench.join("a"), "a")
    queue.loader(1)()
    queue.lose(node)
    queue.commit(1)
    member = queue.bench.join("a", holding=queue.held).member
    assert (list(member.drops), member.unknown) == ([queue.held[0].copy_id], {})


def half_lost():
    """Rank 0 has had the first step, and then "c" and "f" were lost and given up."""
    queue = QueueBench()
    safe, doomed = queue.bench.join("a"), queue.bench.join("b", port=2)
    for key in "abcdefghi":
        queue.put(doomed if key in "cf" else safe, key)
    first, second = queue.loader(2, 0, 2), queue.loader(2, 1, 2)
    assert first() == ["a", "b"]
    queue.lose(doomed)
    assert queue.discard(lost=True) == 2
    return queue, first, second


def test_giving_up_lost_items_does_not_set_the_ranks_apart():
    queue, first, second = half_lost()
    assert [second(), first(), second()] == [["d"], ["e", "g"], ["h", "i"]]
    assert [queue.loader(2, rank, 2)() for rank in range(2)] == [["a", "b"], ["d", "e"]]


def test_a_rank_whose_steps_were_cut_anew_gets_an_error():
    queue, first, _ = half_lost()
    assert queue.loader(3)() == ["a", "b", "d"]
    with pytest.raises(ConflictError, match="load a checkpoint on all ranks"):
        first()


def test_memory_and_journal_stop_growing_and_the_last_keys_stay(set_limits):
    set_limits(MAX_KEYS=1024, PAGE_KEYS=128, MAX_SENDERS=16)
    queue, sizes, rows = QueueBench(), [], {}
    node, step, effects = queue.bench.join("a"), queue.loader(50), queue.state.effects
    for start in range(1, 6400, 50):
        queue.put(node, range(start, start + 50), ticket=q.Ticket(start, 1))
        step()
        queue.commit(start + 49)
        queue.ask(m.TakeOrders(), node)
        for record, saved in effects.changes:
            rows[record.table, record.key] = record
            if not saved:
                del rows[record.table, record.key]
        effects.changes.clear()
        sizes.append((len(rows), deep_bytes(rows)) if start in (3151, 6351) else None)
    early, late = filter(None, sizes)
    assert late[0] == early[0]
    assert late[1] < 1.02 * early[1]
    for each in (queue, QueueBench(Bench(rows.values()))):
        assert each.missing(range(6401 - 1024, 6401)) == []
        assert each.missing(range(1, 5000)) == list(range(1, 5000))
    queue.ask(m.Release(queue.access.queue))
    deleted = {(record.table, record.key) for record, saved in effects.changes if not saved}
    assert {table for table, _ in rows.keys() - deleted} == {"cluster", "node"}


def test_a_quota_leaves_room_to_restore_what_is_lost():
    queue = QueueBench()
    queue.ask(SetQuota("ns", 3))
    queue.put(doomed := queue.bench.join("a"), "abc")
    queue.lose(doomed)
    node = queue.bench.join("b", port=2)
    assert [queue.put(node, key) for key in "abc"] == [[1]] * 3


def test_a_repeated_commit_learns_that_its_waiting_items_were_discarded():
    queue = QueueBench(replicas=2)
    queue.send(node := queue.bench.join("a"), offer := queue.offer("a", version=9))
    assert queue.ask(q.DiscardItems(queue.access, q.Ticket(2, 1), None, 3, False)) == 1
    assert queue.send(node, offer).receipt == b"\1"
    assert (queue.state.outputs, queue.missing("a")) == ({}, ["a"])
