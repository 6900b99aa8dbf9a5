"""One process at a time does each item of some work, whichever work it is."""

import pytest

from shuffled.protocol import registry as m
from shuffled.protocol.claims import (
    Claim,
    LostOutputs,
    MissingOutputs,
    MissingTypes,
    NameLock,
    Unclaim,
)
from shuffled.protocol.common import Name
from shuffled.protocol.kinds.dataset import DatasetSpec, GetTypes, ShareTypes
from shuffled.registry.handlers import Blocked
from shuffled.registry.model import Peer
from shuffled.registry.state import RESTART_SETTLE_S
from tests.registry.support import Bench

LOCK = NameLock(Name("ns", "d"))


class Claiming(Bench):
    def __init__(self, records=()):
        super().__init__(records)
        self.peers = [Peer() for _ in range(5)]

    def claim(self, work, claimant, **options):
        return self.ask(Claim(work, claimant, **options), self.peers[claimant]).item

    def cut_off(self, claimant):
        self.registry.disconnect(self.peers[claimant], self.now)
        self.peers[claimant] = Peer()

    def dataset(self):
        return self.ask(m.Open(Name("ns", "d"), DatasetSpec(outputs=2), b"nonce", 0)).collection


@pytest.fixture
def bench():
    return Claiming()


def lost_outputs(bench):
    node, shuffle = bench.join("a"), bench.open()
    for output in range(2):
        bench.commit(node, shuffle, output)
    bench.ask(m.Leave(), node)
    return LostOutputs(shuffle)


@pytest.mark.parametrize("make", [lost_outputs, lambda bench: MissingOutputs(bench.dataset())])
def test_an_output_has_one_claimant_until_it_gives_up_leaves_or_goes_silent(bench, make):
    work = make(bench)
    assert [bench.claim(work, each) for each in (0, 0, 1, 2)] == [0, 0, 1, None]
    bench.ask(Unclaim(0))
    bench.cut_off(1)
    assert [bench.claim(work, each) for each in (2, 3, 4)] == [0, 1, None]
    for _ in range(2):
        bench.wait(work.lease_s * 0.6)
        assert bench.claim(work, 2, renew=0) == 0
    assert (bench.claim(work, 4), bench.claim(work, 3, renew=1)) == (1, None)


def test_a_loader_and_a_reader_do_not_both_restore_one_output(bench):
    lost = lost_outputs(bench)
    assert [bench.claim(lost, 0), bench.claim(MissingOutputs(lost.collection), 1)] == [0, 1]


def test_those_who_wait_for_the_types_are_woken_and_have_nothing_left_to_do(bench):
    work = MissingTypes(dataset := bench.dataset())
    assert bench.claim(work, 0) == 0
    assert isinstance(blocked := bench.ask(Claim(work, wait_s=1)), Blocked)
    bench.registry.effects.topics.clear()
    bench.ask(ShareTypes(dataset, b"first"))
    bench.ask(ShareTypes(dataset, b"from a process that was overtaken"))
    assert blocked.topic in bench.registry.effects.topics
    assert (bench.ask(Claim(work, wait_s=1)).left, bench.ask(GetTypes(dataset))) == (0, b"first")


def test_a_lock_outlasts_silence_and_a_short_break_but_not_its_holder(bench):
    assert bench.claim(LOCK, 0) == 0
    bench.wait(100)
    bench.cut_off(0)
    bench.wait(LOCK.grace_s / 2)
    assert [bench.claim(LOCK, 1), bench.claim(LOCK, 0, renew=0)] == [None, 0]
    bench.wait(LOCK.grace_s * 2)
    assert bench.claim(LOCK, 1) is None
    bench.cut_off(0)
    bench.wait(LOCK.grace_s + 0.2)
    assert bench.claim(LOCK, 1) == 0


@pytest.mark.parametrize("holder_returns", [False, True])
def test_after_a_restart_a_lock_waits_for_its_holder(bench, holder_returns):
    bench = Claiming(record for record, _ in bench.registry.effects.changes)
    assert bench.claim(LOCK, 1) is None
    if holder_returns:
        assert bench.claim(LOCK, 0, renew=0) == 0
    bench.wait(RESTART_SETTLE_S + 0.1)
    assert bench.claim(LOCK, 1) == (None if holder_returns else 0)


def test_claims_that_have_ended_leave_nothing_behind(bench):
    work = lost_outputs(bench)
    assert [bench.claim(work, 0), bench.claim(work, 1), bench.claim(LOCK, 2)] == [0, 1, 0]
    bench.ask(m.Release(work.collection))
    bench.ask(Unclaim(0))
    for claimant in (1, 2):
        bench.cut_off(claimant)
    bench.wait(LOCK.grace_s + 0.2)
    tables = [each for each in vars(bench.registry._claims).values() if isinstance(each, dict)]
    assert [*tables, bench.peers[0].claimants] == [{}] * 4
