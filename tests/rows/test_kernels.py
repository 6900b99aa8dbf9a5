"""Each build of the kernels that this processor can run, against plain Python and golden values."""

import contextlib
import hashlib
import itertools
import json
import platform
import random
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shuffled.rows.kernels
from shuffled.rows import ranges
from shuffled.rows.hashing import keys
from tests.fuzz.kernels import DAMAGE, NAMES, SoundCalls, damaged_call

GAMMA, MASK = 0x9E37_79B9_7F4A_7C15, 2**64 - 1
BUILDS = {each.__name__.rpartition("._")[2]: each for each in shuffled.rows.kernels.load_builds()}

# Release 0.2.0 gave these values for `digest`.
GOLDEN = Path(__file__).parents[1] / "fixtures" / "kernels-0.2.0.json"
# These kernels came after that release, and `apply_patch` has changed.
LATER_GOLDEN = {
    "mark_repeats": "a2c70c5f01f5c71b28dc531b40f14afa44ef8349fc061896dcbde02a7837b25e",
    "apply_patch": "1fab82f5dd3f0f1e1bdd5375d8a2061450534d2b9789715870c10cfca99d91c4",
    "best_fit": "ba3887c8624f27b00f3f482c7c61ea2a163625163179ecfae3f17f2eaec2ff0f",
    "check_json": "245a502375abd284325e93ff94041d13990d8d5985b117855cc062487a03330a",
    "classify_cells": "359e8c17f09f5fc0278741a3b36b0c72d0ff97d3cfa0009a9e579a3406b8474b",
    "copy_numbers": "73d32386c3798030f010258e9526b06a24075c341edd940c04da36063c00bdff",
    "copy_records": "8598c03e61d2e110547341942e50b819304746c106138c8cea27ec4c8851d66c",
    "copy_texts": "58c0b5e9fb28dc847f82f77944907e6862882651a58fcdb40b7ef6216b3cc571",
    "feistel": "f033985e8efd28d589d1ccfca5361f5ea80af64b175631edaf9029433527ddd4",
    "find_cells": "283a50d0c5bda0f4c948fbff4351559070ab46d24675f184bec101fbc11a38c5",
    "find_members": "12b91bbba48b42f530350ee41f5b247209b89b225f1b9ea44dfe958b8f8d482d",
    "join_lists": "33a9f5d19d3a0cc49cc86f8e2c04fb9535e39155df18e7b1560a7907c8606077",
    "measure_records": "907d3ada3c93264157ce3c9008d996c68e45659e9f44d218be85d894f188d905",
    "read_ticks": "7d887537be3107c824de9afe5a6a576fbfddc5d5f4615b23bd883a4feaeb43b2",
    "spread": "0959c7c7fb8073a369f8a3b2db37bc4e1978b74a383dc6cbb7381cf6b81929a6",
    "take_fields": "09a4d44b62e13c753815d9c6f504cf9e43c2d8e3027cdcef96a03ae58f124b22",
    "tidy_records": "52ff9ad7358940765b300152d86bad8b3da40b60ffd286f0ac87cae889507ca1",
}
RELEASED_ARGUMENTS = {"sum_ranges": 5}  # The golden values know nothing of the others.
SCRATCH_ARGUMENTS = {"check_json": 3, "deal": 2, "permute": 1, "sort_strings": 1}

seeds = st.integers(0, 99)
widths = st.sampled_from([0, 1, 2, 3, 4, 8, 9, 1100])
partition_counts = st.sampled_from([1, 7, 256, 257, 65536, 65537, 1 << 20])


@pytest.fixture(scope="module", params=BUILDS)
def kernels(request):
    return BUILDS[request.param]


def mix(word):
    word &= MASK
    word = (word ^ word >> 30) * 0xBF58_476D_1CE4_E5B9 & MASK
    word = (word ^ word >> 27) * 0x94D0_49BB_1331_11EB & MASK
    return word ^ word >> 31


def ints(*numbers):
    return np.array(numbers, np.int64)


def digest(name, kernel, folder):
    """Hash all the arrays of forty seeded calls, as they are after each call."""
    hashed = hashlib.sha256()
    for seed in range(40):
        arguments = getattr(SoundCalls(seed, folder), name)()
        kernel(*arguments)
        for number, argument in enumerate(arguments[: RELEASED_ARGUMENTS.get(name)]):
            if isinstance(argument, np.ndarray) and number != SCRATCH_ARGUMENTS.get(name):
                hashed.update(argument.tobytes())
    return hashed.hexdigest()


@pytest.mark.parametrize("name", NAMES)
def test_each_kernel_gives_its_golden_values(kernels, name, tmp_path):
    golden = json.loads(GOLDEN.read_text()) | LATER_GOLDEN
    assert digest(name, getattr(kernels, name), tmp_path) == golden[name]


def test_no_kernel_lacks_golden_values_and_fuzzing(kernels):
    of_values = {"NodeReader", "NodeWriter"}  # The tests and the fuzzer of values cover these.
    assert set(kernels.__all__) - {"GAMMA", "PAGE_BYTES", "has_avx2", *of_values} == set(NAMES)


def test_the_fastest_build_that_the_processor_can_run_is_used():
    assert shuffled.rows.kernels.kernels is BUILDS.get("avx2", BUILDS["baseline"])
    if sys.platform == "linux" and platform.machine() == "x86_64":
        features = set(Path("/proc/cpuinfo").read_text().split())
        assert ("avx2" in BUILDS) == (features >= {"avx2", "bmi1", "bmi2"})


def test_kernels_that_were_not_compiled_say_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "shuffled.rows.kernels._baseline", None)
    with pytest.raises(ImportError, match="are not compiled. Install shuffled with pip"):
        shuffled.rows.kernels.load_builds()


@pytest.mark.parametrize(("count", "releases"), [(1 << 18, True), (1 << 10, False)])
def test_only_a_long_loop_lets_other_threads_run(kernels, count, releases):
    order, scratch = np.empty((2, count), np.int64)
    go, ran, interval_s = threading.Event(), [], sys.getswitchinterval()
    thread = threading.Thread(target=lambda: ran.append(go.wait()))
    sys.setswitchinterval(100)  # The thread now runs only when this one gives up the GIL.
    try:
        thread.start()
        go.set()
        for _ in range(2000):
            if not ran:
                kernels.permute(order, scratch, ints(1, 2))
        assert bool(ran) == releases
    finally:
        sys.setswitchinterval(interval_s)
        thread.join()


@given(st.lists(st.integers(0, MASK)), st.sampled_from([1, 2, -1]))
def test_words_are_mixed_in_place(kernels, words, step):
    array = np.array(words, np.uint64)[::step]
    assert kernels.mix(array) is array
    assert array.tolist() == [mix(word) for word in words[::step]]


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


@given(st.integers(0, 100), st.lists(widths, min_size=1, max_size=4), seeds)
def test_taking_fields_equals_slicing_them(kernels, count, sizes, seed):
    rng = np.random.default_rng(seed)
    source, at = rng.integers(0, 256, (50, sum(sizes)), np.uint8), rng.integers(0, 50, count)
    kernels.take_fields(source, at, *(fields := [np.empty((count, n), np.uint8) for n in sizes]))
    assert (np.hstack(fields) == source[at]).all()


@given(st.lists(st.binary(max_size=9), max_size=70), st.sampled_from([1, 3, 4, 8]), st.booleans())
def test_a_record_is_its_rows_part_of_each_lane_and_comes_apart_again(kernels, texts, width, masks):
    parts = [
        (bytes([n]) * width, bytes([n % 2]) * masks, len(text).to_bytes(4, "little"), text)
        for n, text in enumerate(texts)
    ]
    expected, offsets = joined(list(map(b"".join, parts)))
    count, ends, widths = len(texts), joined(texts)[1], ints(width, masks, 4, 1)
    lanes = [
        joined([row[n] for row in parts])[0].reshape(count if n < 3 else ends[-1], size)
        for n, size in enumerate(widths)
    ]
    positions = np.concatenate([np.arange(count + 1), np.zeros_like(ends)])
    plan = ints(0, 0, 0, 1), widths, np.zeros(count, np.int64)
    kernels.measure_records(positions, expected, offsets[:-1], *plan, ints(0, 0, 1, 0))
    assert (positions[count + 1 :] == ends).all()
    records, back = np.zeros_like(expected), list(map(np.zeros_like, lanes))
    kernels.copy_records(records, offsets[:-1].copy(), positions, *plan, True, *lanes)
    kernels.copy_records(expected, offsets[:-1].copy(), positions, *plan, False, *back)
    assert all(map(np.array_equal, [records, *back], [expected, *lanes]))


@pytest.mark.parametrize("width", [256, 1017])
def test_rows_that_bypass_the_caches_arrive_whole(kernels, width):
    rng, count = np.random.default_rng(0), (9 << 20) // width
    source, at = rng.integers(0, 256, (50, width), np.uint8), rng.integers(0, 50, count)
    kernels.take((target := np.zeros((count, width + 3), np.uint8))[:, 3:], source, at)
    assert (target[:, 3:] == source[at]).all()
    assert not target[:, :3].any()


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


@given(st.lists(st.integers(0, MASK), min_size=1, max_size=3), st.integers(0, 2**62), seeds)
def test_draws_count_and_mix_and_a_permutation_sorts_them(kernels, known, first, seed):
    def expected(number):
        word = (number * GAMMA + known[0]) & MASK
        for each in known[1:]:
            word = mix(word) ^ each
        return word

    count, known_words = seed % 300, np.array(known, np.uint64)
    kernels.draw(words := np.empty(count, np.uint64), known_words, first)
    assert words.tolist() == [expected(first + number) for number in range(count)]
    kernels.permute(order := np.empty(count, np.int64), np.empty_like(order), known_words)
    assert order.tolist() == sorted(range(count), key=expected)


def test_a_long_permutation_heeds_the_last_bits_of_its_draws(kernels):
    known, words = np.array([1, 2, 0], np.uint64), np.empty(1 << 23, np.uint64)
    kernels.draw(words, known, 0)
    kernels.permute(order := np.empty(len(words), np.int64), np.empty_like(order), known)
    words = words[order]
    assert (words[1:] >> np.uint64(24) == words[:-1] >> np.uint64(24)).sum() > 10
    assert (words[1:] > words[:-1]).all()


def joined(strings):
    return np.frombuffer(b"".join(strings), np.uint8), ranges.offsets_of(ints(*map(len, strings)))


stems = st.lists(st.sampled_from([b"a", b"\xff", b"\1", b"abcdefg"]), max_size=6).map(b"".join)


@given(st.lists(stems, max_size=20), st.sampled_from([1, 3, 40]), seeds)
def test_strings_sort_stably(kernels, some, times, seed):
    rng = np.random.default_rng(seed)
    strings = [each + b"%d\0" % rng.integers(times) for each in some * times]
    order = np.empty(len(strings), np.int64)
    kernels.sort_strings(order, np.empty_like(order), *joined(strings))
    assert order.tolist() == sorted(range(len(strings)), key=strings.__getitem__)
    kernels.mark_repeats(marks := np.empty(len(order), np.uint8), order, *joined(strings))
    strings.sort()
    assert marks.tolist() == [n > 0 and s == strings[n - 1] for n, s in enumerate(strings)]


@given(st.lists(stems), st.lists(st.tuples(stems, st.integers(0, 20), st.integers(0, 9))))
def test_strings_and_their_numbers_find_their_place_between_bounds(kernels, strings, parts):
    bounds = sorted(stem + (number.to_bytes(8) + b"x")[:cut] for stem, number, cut in parts)
    ids = np.empty(len(strings), np.uint16)
    kernels.bisect_strings(ids, *joined(strings), *joined(bounds), 5)
    numbered = [string + number.to_bytes(8) for number, string in enumerate(strings, 5)]
    assert ids.tolist() == [sum(bound <= each for bound in bounds) for each in numbered]


@given(st.lists(st.sampled_from([b"a", b"\n", b"\r", b" ", b"\x0b", b"\xef\xbb\xbf", b"\0"])))
def test_lines_lose_their_marks_and_the_blank_ones_go(kernels, parts):
    text = b"".join(parts)
    lines = (each.removesuffix(b"\r") for each in text.split(b"\n")[:-1])
    lines = (each.removeprefix(b"\xef\xbb\xbf") + b"\n" for each in lines)
    expected = [line for line in lines if line.strip()]
    data, found = np.frombuffer(text, np.uint8).copy(), np.empty(len(text) // 2 + 1, np.int64)
    kernels.tidy_lines(data, found)
    assert found[1 : 1 + found[0]].tolist() == list(map(len, expected))
    assert data.tobytes().startswith(b"".join(expected))


@given(st.lists(st.sampled_from([0, 1, 31, 32, 33, 300])), st.sampled_from([0, 1, 3]), seeds)
def test_dealing_is_a_stable_sort_of_ranges(kernels, lengths, width, seed):
    rng, offsets = np.random.default_rng(seed), ranges.offsets_of(ints(*lengths))
    source = rng.integers(0, 256, offsets[-1] * width, np.uint8)
    ids, (firsts, scratch) = rng.integers(0, 3, len(lengths), np.uint8), np.empty((2, 4), np.int64)
    kernels.deal(target := np.empty_like(source), firsts, scratch, source, offsets, ids, width)
    parts = np.split(source, offsets[1:-1] * width)
    assert target.tobytes() == b"".join(parts[n] for n in np.argsort(ids, kind="stable"))
    assert firsts.tolist() == [ints(*lengths)[ids < n].sum() for n in range(4)]


@pytest.mark.parametrize("bad", [-1, 5, 2**63 - 1, -(2**63)])
def test_kernels_stay_inside_their_arrays(kernels, bad):
    flat, rows, words = np.zeros(4, np.uint8), np.zeros((1, 4), np.uint8), np.zeros(1, np.uint64)
    calls = [
        (kernels.take, rows, rows.copy(), ints(bad)),
        (kernels.take_fields, rows, ints(bad), rows.copy()),
        (kernels.take_fields, rows, ints(0), rows.copy(), rows.copy()),
        (kernels.feistel, ints(0), words, 0),
        (kernels.scatter, rows, rows.copy(), ints(bad)),
        (kernels.scatter, rows, rows[:, :2], ints(0)),
        (kernels.hash_strings, words, flat, ints(0, bad)),
        (kernels.hash_strings, words, flat, ints(bad, 4)),
        (kernels.deal, flat, ints(0, 0), ints(0, 0), flat.copy(), ints(0, bad), flat[:1], 1),
        (kernels.hash_words, flat, words, 3),
        (kernels.sort_strings, ints(0), ints(0), flat, ints(0, bad)),
        (kernels.sort_strings, ints(0, 0), ints(0), flat, ints(0, 1, 2)),
        (kernels.bisect_strings, flat[:1], flat, ints(0, 1), flat, ints(bad, 4), 0),
        (kernels.permute, ints(0, 0), ints(0), words),
        (kernels.tidy_lines, flat, ints(0, 0)),
        (kernels.rank, ints(0), ints(0, 0), np.ones(1, np.uint8)),
    ]
    for to, at, length in set(itertools.permutations([bad, 1, 1])):
        calls.append((kernels.copy_ranges, flat, ints(to), flat.copy(), ints(at), ints(length)))
    for kernel, *arguments in calls:
        with pytest.raises(IndexError):
            kernel(*arguments)


def test_kernels_refuse_arrays_of_another_form(kernels):
    rows = np.zeros((2, 4), np.uint8)
    for arguments in (
        (rows, rows),
        (rows, rows, [0, 1]),
        (rows, None, ints(0, 1)),
        (rows, rows, np.zeros(2, np.int32)),
        (rows, rows.reshape(-1), ints(0, 1)),
        (rows[:, :2], rows[:, ::2], ints(0, 1)),
    ):
        with pytest.raises(TypeError):
            kernels.take(*arguments)
    with pytest.raises(ValueError, match="read-only"):
        kernels.take(np.broadcast_to(rows, rows.shape), rows, ints(0, 1))


@given(st.integers(0, 4000), st.sampled_from([0, 0.001, 0.02, 0.5, 1]), seeds)
def test_a_patch_gives_the_new_bytes_or_says_that_it_does_not_fit(kernels, pairs, share, seed):
    rng, totals = np.random.default_rng(seed), np.empty(2, np.uint64)
    old = rng.integers(0, 256, 2 * pairs, np.uint8)
    new, patch = old ^ (rng.random(2 * pairs) < share), np.zeros(pairs, np.uint8)
    expected, last = b"", -1
    for pair in np.flatnonzero(new.view(np.uint16) != old.view(np.uint16)).tolist():
        while last < pair:
            last += (step := min(pair - last, 255))
            expected += bytes([step, *new[2 * last : 2 * last + 2]])
    kernels.make_patch(totals, patch, new, old)
    assert totals[0] == min(len(expected), pairs + 1)
    if len(expected) <= pairs:
        assert patch[: len(expected)].tobytes() == expected
    result, (sums, plain_sums) = np.empty_like(old), np.zeros((2, 20), np.uint64)
    kernels.sum_pages(plain := np.empty(2, np.uint64), new, plain_sums, old[:0], 100 * seed)
    kernels.apply_patch(totals, result, sums, old, np.frombuffer(expected, np.uint8), 100 * seed)
    assert (result == new).all()
    assert (totals[0], sums.tolist()) == (plain[0], plain_sums.tolist())


@given(st.binary(max_size=30))
def test_any_bytes_as_a_patch_stay_inside_their_array(kernels, patch):
    memory, (totals, sums) = np.zeros(600, np.uint8), np.zeros((2, 2), np.uint64)
    old, patch = np.ones(200, np.uint8), np.frombuffer(patch, np.uint8)
    with contextlib.suppress(IndexError, ValueError):
        kernels.apply_patch(totals, memory[200:400], sums, old, patch, 0)
    assert not np.delete(memory, slice(200, 400)).any()


@given(st.lists(st.lists(st.integers(-(2**63), 2**63 - 1), max_size=4), max_size=4))
def test_join_lists_takes_only_lists_of_ints_that_fill_its_target(kernels, lists):
    joined = list(itertools.chain(*lists))
    assert kernels.join_lists(target := np.empty(len(joined), np.int64), lists)
    assert target.tolist() == joined
    for odd in ([True], [1.0], [2**63], (1,), [], [1, 2]):
        assert not kernels.join_lists(np.empty(len(joined) + 1, np.int64), [*lists, odd])


@given(seeds)
def test_spread_puts_the_filler_between_its_ranges(kernels, seed):
    target, to, source, at, lengths, filler = arguments = SoundCalls(seed, None).spread()
    expected = np.full(len(target), filler)
    for place, start, length in zip(to, at, lengths, strict=True):
        expected[place : place + length] = source[start : start + length]
    kernels.spread(*arguments)
    assert target.view(np.int64).tolist() == expected.tolist()


@given(seeds)
def test_best_fit_takes_the_fullest_row_that_has_room(kernels, seed):
    to, sizes, length, used, *_ = arguments = SoundCalls(seed, None).best_fit()
    kernels.best_fit(*arguments)
    rows = [0] * len(sizes)
    for place, size in zip(to.tolist(), sizes.tolist(), strict=True):
        row, column = divmod(place, length)
        assert column == rows[row] == max(each for each in rows if each + size <= length)
        rows[row] += size
    assert used.tolist() == rows


@pytest.mark.parametrize("name", NAMES)
def test_damaged_calls_stay_between_their_guard_bytes(name):
    rng, errors = random.Random(name), []
    values = [0, 1, -1, 7, -8, 512, 2**31, 2**32, 2**61, 2**63 - 1, -(2**63)]
    for seed in range(100):
        data = bytes([NAMES.index(name), seed])
        for _ in range(rng.randint(1, 3)):
            data += DAMAGE.pack(*rng.randbytes(2), rng.randrange(1000), rng.choice(values))
        errors.append(damaged_call(data))
    # Some damaged calls are refused, and others run to their end. `mix` takes any words, and
    # `join_lists` refuses by its result.
    assert None in errors
    assert any(errors) or name in ("mix", "join_lists")
