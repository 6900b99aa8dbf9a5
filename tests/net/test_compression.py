from dataclasses import dataclass

import pytest

from shuffled.base.units import KIB, MIB
from shuffled.net.compression import AdaptiveCompression


@dataclass(frozen=True)
class Path:
    """Seconds per MiB. lz4, the link and the peer work side by side, so the slowest counts."""

    link_s: float
    ratio: float
    lz4_s: float = 0.0015
    peer_s: float = 0.001  # to decompress

    def seconds(self, compressed):
        return max(self.lz4_s, self.link_s / self.ratio, self.peer_s) if compressed else self.link_s

    def send(self, governor, chunks):
        """The time that this takes, over that of the better choice."""
        total_s = 0
        for _ in range(chunks):
            total_s += (seconds := self.seconds(governor.should_try))
            lz4_s = self.lz4_s if governor.should_try else None
            governor.record(MIB, lz4_s, seconds - (lz4_s or 0))
        return total_s / chunks / min(self.seconds(True), self.seconds(False))


PATHS = {
    "100 Mbit/s": Path(0.084, 2),
    "1 Gbit/s": Path(0.0084, 2),
    "1 Gbit/s, little to gain": Path(0.0084, 1.2),
    "1 Gbit/s, noise": Path(0.0084, 1, lz4_s=0.0002),
    "1 Gbit/s, a slow peer": Path(0.0084, 2, peer_s=0.02),
    "2.5 Gbit/s, a slow core": Path(0.0034, 2, lz4_s=0.007),
    "5 Gbit/s": Path(0.0017, 2, lz4_s=0.001),
    "25 Gbit/s": Path(0.0003, 2),
}


@pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
def test_auto_is_nearly_as_fast_as_the_better_choice(path):
    assert path.send(AdaptiveCompression(), 512) < 1.1


@pytest.mark.parametrize("before", PATHS.values(), ids=PATHS)
def test_auto_follows_a_change_of_the_link_or_the_data(before):
    for after in PATHS.values():
        before.send(governor := AdaptiveCompression(), 512)
        after.send(governor, 512)
        assert after.send(governor, 512) < 1.1


def test_a_link_that_is_faster_than_lz4_never_pays_for_a_trial():
    assert PATHS["25 Gbit/s"].send(AdaptiveCompression(), 4096) == pytest.approx(1)


def test_a_stall_does_not_make_a_fast_link_compress_for_long():
    governor = AdaptiveCompression()
    for _ in range(10):
        governor.record(MIB, None, 0.1)
        assert governor.should_try
        PATHS["25 Gbit/s"].send(governor, 32)
        assert not governor.should_try


def test_small_chunks_do_not_make_a_link_look_slow():
    governor = AdaptiveCompression()
    for _ in range(10_000):
        governor.record(KIB, None, 0.0001)
        assert not governor.should_try
