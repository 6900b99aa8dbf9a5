"""How a stream's epochs are cut into windows, and how well those mix files that are sorted."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shuffled.base.units import GIB, MIB
from shuffled.loader import windows
from shuffled.loader.windows import ShardLayout, WindowCutter, default_window_bytes
from shuffled.sources.loading import shards
from tests.loader.corpora import write_jsonl


def layout_of(counts, size_bytes=16 * MIB, shards_per_row_group=1):
    """Return the layout of files that have so many shards, each of one size."""
    files = np.repeat(np.arange(len(counts)), counts)
    sizes = np.broadcast_to(size_bytes, len(counts))[files].astype(np.int64)
    return ShardLayout(sizes, files, shards_per_row_group)


def cut(layout, window_bytes=None, seed=7, epoch=0, legacy_window=None):
    cutter = WindowCutter(layout, window_bytes or default_window_bytes(layout))
    return cutter.cut(seed, epoch, legacy_window).shards


@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(0, 50)), min_size=1, max_size=20),
    st.integers(1, 3000),
    st.integers(1, 3),
    st.sampled_from([None, 1, 2]),
    st.integers(0, 2),
)
def test_each_shard_is_in_one_window(files, window_bytes, per_group, seed, epoch):
    layout = layout_of(*zip(*files, strict=True), per_group)
    found = cut(layout, window_bytes, seed, epoch)
    assert all(len(each) and (np.diff(each) > 0).all() for each in found)
    order = np.concatenate(found).tolist()
    assert (order if seed is None else sorted(order)) == list(range(len(layout.sizes)))


@given(st.lists(st.integers(1, 99), min_size=1, max_size=30), st.integers(1, 80), st.integers(0, 9))
def test_a_window_has_its_share_of_each_file_and_none_is_a_remnant(counts, window_shards, seed):
    found = cut(layout := layout_of(counts, 10), 10 * window_shards, seed, epoch=1)
    shares = np.array([np.bincount(layout.files[each], minlength=len(counts)) for each in found])
    assert np.ptp(shares, axis=0).max() <= 1
    assert np.ptp(shares.sum(axis=1)) <= 1


SORTED_FILES = {
    "one shard each": layout_of([1] * 16),
    "two shards each": layout_of([2] * 16),
    "a window and a bit": layout_of([4] * 15 + [6]),
    "large": layout_of([333] * 16),
    "compressed": layout_of([1] * 16, 400 * MIB),
    "rising": layout_of(range(1, 17)),
    "rising and large": layout_of(range(10, 170, 10)),
    "half of them small": layout_of([1, 4] * 8),
    "half of them tiny": layout_of([1, 40] * 8, [2 * MIB, 16 * MIB] * 8),
    "one huge": layout_of([200] + [2] * 15),
}


@pytest.mark.parametrize("name", SORTED_FILES)
def test_each_default_window_draws_from_at_least_12_of_16_files(name):
    layout = SORTED_FILES[name]
    for seed, epoch in np.ndindex(20, 2):
        found = cut(layout, seed=seed, epoch=epoch)
        assert min(len(set(layout.files[each])) for each in found) >= 12


def test_many_files_in_sorted_folders_mix_too_and_meet_others_in_each_epoch():
    layout = layout_of([1] * 1600)
    first, second = cut(layout), cut(layout, epoch=1)
    assert min(len(set(each // 100)) for each in first + second) >= 14
    assert max(len(set(first[-1]) & set(each)) for each in second) < 16


def test_epoch_0_begins_with_a_window_of_16_shards_and_they_double():
    layout = layout_of([1] * 2048, 2 * MIB)
    assert list(map(len, cut(layout))) == [16, 32, 64, 128, 272, 512, 512, 512]
    assert list(map(len, cut(layout, epoch=1))) == [512] * 4


def test_large_files_among_small_ones_go_to_different_windows():
    layout = layout_of([1] * 1010, [MIB] * 500 + [900 * MIB] * 10 + [MIB] * 500)
    assert {layout.sizes[each].sum() for each in cut(layout, GIB, epoch=1)} == {1000 * MIB}


def test_the_cuts_keep_their_values():
    layout = layout_of([5, 1, 1, 9, 2], [10, 3, 70, 10, 12], 2)
    assert [each.tolist() for each in cut(layout, 70, epoch=3)] == [
        [0, 1, 13, 14, 15, 16, 17],
        [5, 9, 10, 11, 12],
        [2, 3, 4, 6, 7, 8],
    ]
    assert cut(layout_of([9] * 16), epoch=0)[0].tolist() == [
        5,
        11,
        26,
        27,
        43,
        53,
        59,
        63,
        80,
        82,
        90,
        103,
        113,
        119,
        130,
        140,
    ]
    former = cut(layout_of([1000]), legacy_window=GIB)
    assert [len(each) for each in former[:7]] == [2, 4, 8, 16, 32, 64, 64]


@pytest.mark.parametrize(
    ("count", "shard_mib", "window_gib"),
    [(1000, 64, 1), (1000, 100, 2), (1000, 400, 8), (1000, 2048, 8), (3, 2500, 8), (2, 600, 1)],
)
def test_the_default_window_grows_until_it_has_16_shards(count, shard_mib, window_gib):
    assert default_window_bytes(layout_of([1] * count, shard_mib * MIB)) == window_gib * GIB


def test_files_too_large_to_mix_are_refused_unless_a_window_is_given(client, tmp_path):
    for number in range(5):
        (path := tmp_path / f"{number}.csv").write_text("id\n" + "1\n" * 100_000)
        os.truncate(path, 3 * GIB)
    with pytest.raises(ValueError, match=r"fewer than 4.*pass window.*`shuffled shuffle` first"):
        client.stream_from_files("s", tmp_path)
    assert client.list() == []


def write_topic(folder, topic, rows, suffix):
    if suffix == "jsonl":
        return write_jsonl(folder / f"{topic:02}.jsonl", [{"topic": topic + 10}] * rows)
    table = pa.table({"topic": np.full(rows, topic), "filler": np.arange(rows)})
    return pq.write_table(table, folder / f"{topic:02}.parquet", compression="none")


@pytest.mark.parametrize(
    ("suffix", "rows"),
    [
        ("jsonl", [60] * 16),
        ("jsonl", [700] * 16),
        ("jsonl", range(200, 1000, 50)),
        ("parquet", [900] * 16),
    ],
    ids=["tiny", "cut", "unequal", "one row group each"],
)
def test_each_twentieth_of_each_epoch_has_12_topics(client, tmp_path, monkeypatch, suffix, rows):
    """Shards and windows are as with the defaults, at 2,000 bytes for 16 MiB."""
    monkeypatch.setattr(shards, "GROUP_BYTES", (2000, 2000))
    monkeypatch.setattr(shards, "PIECE_BYTES", {suffix: 2000})
    monkeypatch.setattr(windows, "DEFAULT_WINDOW_BYTES", (64_000, 128_000, 256_000, 512_000))
    for topic, count in enumerate(rows):
        write_topic(tmp_path, topic, count, suffix)
    loader = client.stream_from_files("s", tmp_path).loader(500, seed=7)
    for _ in range(2):
        topics = pa.concat_tables(loader)["topic"].to_numpy()
        assert len(topics) == sum(rows)
        assert min(len(set(each)) for each in np.array_split(topics, 20)) >= 12
