"""What `put` stores of subclasses."""

import collections
import enum
import sys
import typing

import numpy as np
import pytest

from shuffled.rows.stored.values import read_value, write_value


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
