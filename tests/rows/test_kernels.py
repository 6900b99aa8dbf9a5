"""Both sets of kernels against plain Python, and so against each other."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shuffled.rows import keys, ranges
from shuffled.rows.kernels import portable

GAMMA, MASK = int(portable.GAMMA), 2**64 - 1

seeds = st.integers(0, 99)
widths = st.sampled_from([0, 1, 2, 3, 4, 8, 9, 1100])
partition_counts = st.sampled_from([1, 7, 256, 257, 65536, 65537, 1 << 20])


@pytest.fixture(scope="module")
def compiled():
    return pytest.importorskip("shuffled.rows.kernels.compiled", reason="no C compiler was found")


@pytest.fixture(scope="module", params=["portable", "compiled"])
def kernels(request):
    return portable if request.param == "portable" else request.getfixturevalue("compiled")


def mix(word):
    word &= MASK
    word = (word ^ word >> 30) * 0xBF58_476D_1CE4_E5B9 & MASK
    word = (word ^ word >> 27) * 0x94D0_49BB_1331_11EB & MASK
    return word ^ word >> 31


def ints(*numbers):
    return np.array(numbers, np.int64)


@given(st.lists(st.integers(0, MASK)), partition_counts, st.sampled_from([1, 2, -1]))
def test_words_hash_as_the_protocol_says(kernels, words, partitions, step):
    ids = np.empty(len(words[::step]), keys.id_type(partitions))
    kernels.hash_words(ids, np.array(words, np.uint64)[::step], partitions)
    assert ids.tolist() == [(mix(w + GAMMA) >> 32) * partitions >> 32 for w in words[::step]]


@given(st.lists(st.binary(max_size=40)), st.binary(max_size=9))
def test_strings_hash_as_the_protocol_says_whatever_lies_behind_them(kernels, strings, behind):
    def expected(string):
        parts = (int.from_bytes(string[at : at + 8], "little") for at in range(0, len(string), 8))
        return mix(len(string) + sum(mix(part + n * GAMMA) for n, part in enumerate(parts, 1)))

    data = np.frombuffer(b"".join(strings) + behind, np.uint8)
    words = np.empty(len(strings), np.uint64)
    kernels.hash_strings(words, data, ranges.offsets_of(ints(*map(len, strings))))
    assert words.tolist() == [expected(string) for string in strings]


@given(st.lists(st.integers(0, 2**32 - 1)), st.sampled_from([np.uint32, np.int64]))
def test_lengths_add_up_past_their_own_type(kernels, lengths, dtype):
    kernels.add_up(offsets := np.ones(len(lengths) + 1, np.int64), np.array(lengths, dtype))
    assert offsets.tolist() == [0, *itertools.accumulate(lengths)]


@given(st.integers(0, 300), partition_counts, seeds)
def test_ranks_are_those_of_a_stable_sort(kernels, count, partitions, seed):
    ids = np.random.default_rng(seed).integers(0, partitions, count, keys.id_type(partitions))
    places, firsts = np.empty(count, np.int64), np.empty(partitions + 1, np.int64)
    kernels.rank(places, firsts, ids)
    assert places[sorted(range(count), key=ids.__getitem__)].tolist() == list(range(count))
    assert (firsts == np.sort(ids).searchsorted(np.arange(partitions + 1))).all()


@given(st.integers(0, 100), widths, st.sampled_from([0, 5]), seeds)
def test_take_undoes_scatter(kernels, count, width, gap, seed):
    rng = np.random.default_rng(seed)
    source = rng.integers(0, 256, (count, width + gap), np.uint8)[:, gap:]
    places, (there, back) = rng.permutation(count), np.empty((2, count, width), np.uint8)
    kernels.scatter(there, source, places)
    kernels.take(back, there, places)
    assert (there[places] == source).all()
    assert (back == source).all()


@given(st.lists(st.sampled_from([0, 1, 3, 8, 3000]), max_size=5), st.integers(0, 60), seeds)
def test_copying_ranges_equals_slicing_them(kernels, lengths, times, seed):
    rng, lengths = np.random.default_rng(seed), ints(*lengths * times)
    source, starts = rng.integers(0, 256, 5000, np.uint8), rng.integers(0, 2001, len(lengths))
    offsets = ranges.offsets_of(lengths)
    kernels.copy_ranges(
        target := np.empty(offsets[-1], np.uint8), offsets[:-1], source, starts, lengths
    )
    assert target.tobytes() == b"".join(
        source[a : a + n] for a, n in zip(starts, lengths, strict=True)
    )


@pytest.mark.parametrize("bad", [-1, 5, 2**63 - 1, -(2**63)])
def test_compiled_kernels_stay_inside_their_arrays(compiled, bad):
    flat, rows, words = np.zeros(4, np.uint8), np.zeros((1, 4), np.uint8), np.zeros(1, np.uint64)
    calls = [
        (compiled.take, rows, rows.copy(), ints(bad)),
        (compiled.scatter, rows, rows.copy(), ints(bad)),
        (compiled.scatter, rows, rows[:, :2], ints(0)),
        (compiled.hash_strings, words, flat, ints(0, bad)),
        (compiled.hash_strings, words, flat, ints(bad, 4)),
        (compiled.hash_words, flat, words, 3),
        (compiled.rank, ints(0), ints(0, 0), np.ones(1, np.uint8)),
    ]
    for to, at, length in set(itertools.permutations([bad, 1, 1])):
        calls.append((compiled.copy_ranges, flat, ints(to), flat.copy(), ints(at), ints(length)))
    for kernel, *arguments in calls:
        with pytest.raises(IndexError):
            kernel(*arguments)


def test_compiled_kernels_refuse_arrays_of_another_form(compiled):
    rows = np.zeros((2, 4), np.uint8)
    for arguments in (
        (rows, rows),
        (rows, rows, np.zeros(2, np.int32)),
        (rows, rows.reshape(-1), ints(0, 1)),
        (rows[:, :2], rows[:, ::2], ints(0, 1)),
    ):
        with pytest.raises(TypeError):
            compiled.take(*arguments)
    with pytest.raises(ValueError, match="read-only"):
        compiled.take(np.broadcast_to(rows, rows.shape), rows, ints(0, 1))
