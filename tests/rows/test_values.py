"""What `put` stores of Python values and their classes."""

import collections
import contextlib
import enum
import functools
import gc
import itertools
import sys
import typing

import msgpack
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from shuffled import CorruptionError, LimitError
from shuffled.rows.conversion.arrow_tables import write_table
from shuffled.rows.stored.outputs import MAX_FOOTER_BYTES
from shuffled.rows.stored.values import flatten, read_value, write_value
from tests.support import noise


class Point(typing.NamedTuple):
    x: int
    y: typing.Any


class Mode(enum.StrEnum):
    TRAIN = "train"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Settings(dict):
    pass


class Steps(list):
    pass


class Pair(tuple):
    pass


def stored(value):
    pieces = list(write_value(value))
    data = b"".join(view for piece in pieces for view in piece.views)
    return np.frombuffer(data, np.uint8), pieces[-1].seal.footer_bytes


@pytest.mark.parametrize(
    "value",
    [
        collections.Counter({30: 1, 80: 2}),
        collections.Counter(),
        collections.defaultdict(list, {"a": [1]}),
        collections.defaultdict(None),
        Point(1, Point(2, b"bytes")),
        {Point(1, 2): Mode.TRAIN},
        Access.READ | Access.WRITE,
    ],
    ids=repr,
)
def test_a_subclass_comes_back_as_itself(value):
    state = collections.OrderedDict(weights=np.arange(3), value=value, empty=np.arange(0))
    state._metadata = {"": {"version": 1}}
    alone, (before, within, after) = (
        read_value(*stored(each)) for each in (value, [(), state, value])
    )
    assert before == ()
    for result in (alone, within["value"], after):
        assert (type(result), repr(result)) == (type(value), repr(value))


def test_a_reader_without_the_class_gets_the_fields_and_the_values(monkeypatch):
    data = stored([Point(1, 2), Mode.TRAIN])
    monkeypatch.delitem(sys.modules, __name__)
    assert repr(read_value(*data)) == "[Point(x=1, y=2), 'train']"
    assert __name__ not in sys.modules


def test_the_classes_lie_where_older_readers_do_not_look():
    (plain, footer_bytes), (data, same) = stored([(1, b"ab")]), stored([Point(1, b"ab")])
    assert (bytes(data[:2]), bytes(data[-same:])) == (b"ab", bytes(plain[-footer_bytes:]))
    assert len(plain) == 2 + footer_bytes


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (Settings(a=1), "dict"),
        (Steps(), "list"),
        (Pair((1, 2)), "tuple"),
        (collections.defaultdict(lambda: 1), "dict"),
        (collections.namedtuple("Unnamed", "a")(1), "tuple"),
    ],
)
def test_a_class_that_cannot_come_back_is_refused_with_its_place(value, plain):
    message = rf"the value\['state'\] is a {type(value).__name__}, .* a plain {plain}"
    with pytest.raises(TypeError, match=message):
        stored({"state": value})


_EDGES = itertools.product([1, -1], [0, 5, 7, 8, 15, 16, 31, 32, 63, 64], [-1, 0, 1])
_SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.sampled_from([sign * 2**bits + step for sign, bits, step in _EDGES]),
    st.floats(allow_nan=False),
    st.text(st.characters(exclude_categories=[]), max_size=40),
    st.sampled_from([31, 32, 255, 256, 65535, 65536]).map("x".__mul__),
)
_TREES = st.recursive(
    _SCALARS,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(_SCALARS, inner),
)


def as_nodes(value):
    if isinstance(value, dict):
        return ["dict", *map(as_nodes, itertools.chain(*value.items()))]
    if isinstance(value, list | tuple):
        return [type(value).__name__, *map(as_nodes, value)]
    return ["int", hex(value)] if type(value) is int and not -(2**63) <= value < 2**64 else value


@given(_TREES)
@example([[0] * count for count in (14, 15, 65534, 65535)])
@example([{f"k{n}": n for n in range(300)}, {"k1": {"k1": 0, "": 1, "\udc80": 2}}] * 3)
def test_a_footer_has_the_bytes_that_msgpack_gives_for_its_nodes(value):
    data, footer_bytes = stored(value)
    assert bytes(data) == msgpack.packb(as_nodes(value), unicode_errors="surrogatepass")
    assert repr(read_value(data, footer_bytes)) == repr(value)


def test_small_and_large_leaves_keep_their_places():
    sizes = [0, 1, 63, 2**14 - 1, 2**14, 5, *[10_001] * 200, 2**20, 3]
    value = [(noise(n), np.arange(n, dtype="u1"), np.float16(1), np.arange(6)[::2]) for n in sizes]
    for found, put in zip(read_value(*stored(value)), value, strict=True):
        assert list(map(type, found)) == list(map(type, put))
        assert all(map(np.array_equal, found, put))


def test_a_damaged_footer_gives_a_value_or_says_so():
    state = collections.OrderedDict(
        a=[1.5, -300, "text", b"ab", (np.ones(3), 2**70)], b=Point(1, 2)
    )
    state._metadata = {"": np.zeros(1, [("x", "u1")])}
    data, footer_bytes = stored(state)
    for cut in range(1, footer_bytes):
        with pytest.raises(CorruptionError):
            read_value(data[:-cut], footer_bytes - cut)
    for at, byte in itertools.product(range(footer_bytes), [0, 0x7F, 0x9F, 0xCF, 0xDB, 0xDD, 0xFF]):
        (damaged := data.copy())[-1 - at] = byte
        with contextlib.suppress(CorruptionError):
            read_value(damaged, footer_bytes)


def test_a_key_that_cannot_be_stored_is_refused_with_its_place():
    with pytest.raises(TypeError, match=r"^a key of the value\[1\]\['a'\]\[0\] is a frozenset"):
        stored([0, {"a": {"fine": 1, (frozenset(),): 2}}])


def test_a_value_that_repeats_its_parts_beyond_the_limit_is_refused(set_limits):
    set_limits(MAX_FOOTER_BYTES=1000)
    with pytest.raises(LimitError, match="limit of 1000 bytes"):
        stored(functools.reduce(lambda part, _: [part, part], range(60), None))


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_collector_is_left_as_it_was_also_after_an_error(is_enabled):
    try:
        (gc.enable if is_enabled else gc.disable)()
        with pytest.raises(CorruptionError):
            read_value(np.zeros(2, np.uint8), 2)
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()


@pytest.mark.parametrize("shape", [(33, 9), (100, 70), (65, 3, 40), (500, 2)])
def test_a_transposed_array_comes_back_in_c_order(shape):
    array = np.arange(np.prod(shape)).reshape(shape)
    for each in (array.T, array[::-1].T):
        np.testing.assert_array_equal(read_value(*stored(each)), each, strict=True)


def test_a_table_is_stored_as_one_stream_of_arrow_ipc():
    table = pa.table({"n": np.arange(10**5), "s": ["a", None] * 50_000}).slice(3)
    data, footer_bytes = stored([b"odd", table, pa.table({"none": pa.array([], pa.string())})])
    assert bytes(data[64:]).startswith(write_table(table).to_pybytes())
    assert [len(each) for each in read_value(data, footer_bytes)] == [3, len(table), 0]


def test_an_array_with_a_negative_length_is_damage():
    footer = msgpack.packb(["array", 0, "|S0", [-1]])
    with pytest.raises(CorruptionError):
        read_value(np.frombuffer(footer, np.uint8), len(footer))


def test_one_text_beyond_the_limit_is_refused():
    with pytest.raises(LimitError):
        flatten("x" * (MAX_FOOTER_BYTES + 10))
