"""Checksums of ranges, with each build of the kernels, against the formula of the protocol."""

import errno

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shuffled.rows import checksums
from shuffled.rows.checksums import PageSums, StoredSegments
from shuffled.rows.kernels import PAGE_BYTES
from shuffled.rows.ranges import Extents
from shuffled.rows.scatter import Scatter
from tests.rows.test_kernels import BUILDS, GAMMA, mix
from tests.support import noise

COPY = 2**62 + 5
DATA = noise(3000)
places = st.integers(0, len(DATA))
ranges = st.lists(st.tuples(places, places).map(sorted), min_size=1, max_size=4)


@pytest.fixture(scope="module", params=BUILDS, autouse=True)
def kernels(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checksums, "kernels", BUILDS[request.param])
        yield


def by_formula(start, stop):
    def share(at):
        page, word = divmod(at // 4, PAGE_BYTES // 4)
        factor = (mix((word + 1) * GAMMA) >> 32 | 1) * (mix(page + GAMMA) | 1)
        return (DATA[at] << 8 * (at % 4)) * factor

    return sum(map(share, range(start, stop))) % 2**64


def store(cut, copy_id=COPY, folder=None):
    """DATA in two segments, each added to its sums in two parts. The second may be a file."""
    memory, descriptions = np.zeros(8192, np.uint8), []
    for base, start, stop in ((4096, 0, cut), (0, cut, len(DATA))):
        data = DATA[start:stop]
        stored = memory[base:][: checksums.stored_bytes(start, len(data))]
        (sums := PageSums.within(stored, start, len(data))).sums[:] = copy_id
        sums.add(0, [data[:1]], stored)
        sums.add(1, [data[1:]] * (len(data) > 1), stored[1:])
        if folder and start:
            (folder / "7").write_bytes(stored)
            base, stored[:] = ~7, 0
        descriptions.append(checksums.describe_segment(COPY, start, len(data), base))
    return memory, StoredSegments(memory, descriptions, bytes(folder or b""))


@given(st.integers(1, len(DATA) - 1), ranges)
def test_the_stored_sums_give_the_checksum_of_any_ranges(cut, wanted):
    starts, stops = np.array(wanted).T
    extents, expected = Extents.of(COPY, starts, stops - starts), 0
    for start, stop in wanted:
        expected = (expected + by_formula(start, stop)) % 2**64
    _, segments = store(cut)
    into = np.empty(extents.length.sum(), np.uint8)
    assert segments.checksum(extents) == segments.copy(extents, into) == expected
    assert into.tobytes() == b"".join(DATA[start:stop] for start, stop in wanted)
    assert checksums.of_extents(into, extents.target, extents) == expected
    unverified, scattered = np.empty_like(into), np.empty_like(into)
    assert segments.checksum(extents, unverified) == expected
    assert checksums.of_extents(into, extents.target, extents, scattered) == expected
    assert unverified.tobytes() == scattered.tobytes() == into.tobytes()


@given(st.integers(1, len(DATA) - 1), ranges)
def test_ranges_may_lie_partly_in_files(tmp_path_factory, cut, wanted):
    starts, stops = np.array(wanted).T
    extents = Extents.of(COPY, starts, stops - starts)
    _, segments = store(cut, folder=tmp_path_factory.getbasetemp())
    into = np.empty(extents.length.sum(), np.uint8)
    expected = sum(by_formula(*each) for each in wanted) % 2**64
    assert segments.copy(extents, into) == segments.checksum(extents) == expected
    assert into.tobytes() == b"".join(DATA[start:stop] for start, stop in wanted)


@pytest.mark.parametrize(("offset", "target"), [(0, 0), (512, 16), (77, 77), (3, 0)])
def test_a_long_range_is_copied_and_verified_at_any_alignment(offset, target):
    data = noise(size := (1 << 20) + 5000)
    memory, into = (
        np.zeros(checksums.stored_bytes(0, size), np.uint8),
        np.zeros(size + 99, np.uint8),
    )
    PageSums.within(memory, 0, size).add(0, [data], memory)
    segments = StoredSegments(memory, [checksums.describe_segment(0, 0, size, 0)])
    extents = Extents.of(0, offset, size - offset, target)
    assert segments.copy(extents, into) == checksums.of_views(offset, [data[offset:]])
    assert into.tobytes() == bytes(target) + data[offset:] + bytes(99 + offset - target)
    memory[size // 2] ^= 1
    assert segments.copy(extents, into) is None


@given(st.lists(st.integers(0, 300), min_size=1, max_size=3), st.booleans(), st.data())
def test_a_scatter_takes_rows_in_any_pieces(widths, as_records, data):
    count, widths = len(DATA) // (sum(widths) + 1), np.array([1, *widths])
    starts, size_bytes = np.cumsum(widths) - widths, count * widths.sum()
    starts, strides = (
        (starts, widths * 0 + widths.sum()) if as_records else (starts * count, widths)
    )
    cuts = np.unique([0, *data.draw(st.lists(st.integers(0, size_bytes), max_size=5)), size_bytes])
    extents, stored = Extents.of(COPY, cuts[:-1], np.diff(cuts)), np.frombuffer(DATA, np.uint8)
    to, (_, segments) = np.random.default_rng(count).permutation(count), store(1000)
    for fill in (
        lambda into: segments.copy(extents, into),
        lambda into: checksums.of_extents(stored, extents.offset, extents, into),
    ):
        lanes = [np.zeros((count, width), np.uint8) for width in widths]
        assert fill(Scatter(to, starts, strides, lanes)) == segments.checksum(extents)
        for lane, start, stride in zip(lanes, starts, strides, strict=True):
            at = start + np.arange(count)[:, None] * stride + np.arange(lane.shape[1])
            assert (lane[to] == stored[at]).all()


def test_a_file_that_is_damaged_short_or_gone_is_told_apart(tmp_path):
    _, segments = store(1000, folder=tmp_path)
    extents, into, file = Extents.of(COPY, 0, 3000), np.empty(3000, np.uint8), tmp_path / "7"
    file.write_bytes(b"?" + file.read_bytes()[1:])
    assert segments.copy(extents, into) is None
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(OSError, match=f"Errno {errno.ENODATA}"):
        segments.copy(extents, into)
    file.unlink()
    with pytest.raises(FileNotFoundError):
        segments.copy(extents, into)


@given(st.integers(0, 600), st.integers(0, 70), st.integers(0, 9000))
def test_a_copy_on_the_way_is_whole_at_any_alignment(start, skip, size):
    data, copy = noise(size), np.zeros(skip + size + 1, np.uint8)
    sums = PageSums(start, np.zeros(checksums.page_count(start, size), np.uint64))
    assert sums.add(0, [data], copy[skip:]) == sums.sums.sum() == checksums.of_views(start, [data])
    assert copy.tobytes() == bytes(skip) + data + bytes(1)


@pytest.mark.parametrize("start", [0, 1, 511, 512])
@pytest.mark.parametrize("stop", [300 << 10, (300 << 10) + 3])
def test_a_long_range_sums_as_its_short_parts_do(start, stop):
    data = np.frombuffer(noise(stop), np.uint8)

    def checksum(*cuts):
        starts = np.array(cuts[:-1])
        return checksums.of_extents(data, starts, Extents.of(COPY, starts, np.diff(cuts)))

    expected = checksum(*range(start, stop, 1000), stop)
    assert checksum(start, stop) == checksum(start, 700, stop - 9, stop) == expected
    assert checksums.of_views(start, [data[start:]]) == expected


@given(st.integers(700, 899), st.integers(0, 7))
def test_any_flipped_bit_of_a_range_is_noticed(at, bit):
    memory, segments = store(1000)
    memory[4096 + at] ^= 1 << bit
    assert segments.copy(Extents.of(COPY, 700, 200), np.empty(200, np.uint8)) is None


def test_intact_memory_of_another_copy_fails():
    _, segments = store(1000, COPY + 1)
    assert segments.copy(Extents.of(COPY, 0, 512), np.empty(512, np.uint8)) is None


@pytest.mark.parametrize(
    "extents", [(COPY + 1, 0, 8, 0), (COPY, 2999, 2, 0), (COPY, -1, 2, 0), (COPY, 0, 8, 1)]
)
def test_ranges_outside_the_segments_or_the_target_are_refused(extents):
    with pytest.raises((ValueError, IndexError)):
        store(1000)[1].copy(Extents.of(*extents), np.empty(8, np.uint8))
