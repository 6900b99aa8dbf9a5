"""Boxes against NumPy's own slicing."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shuffled.client.weights.boxes import Box, survey


@st.composite
def boxes_in(draw, outer):
    ends = [
        sorted(draw(st.sets(st.integers(a, b), min_size=2, max_size=2)))
        for a, b in zip(outer.start, outer.stop, strict=True)
    ]
    return Box(tuple(a for a, _ in ends), tuple(b - a for a, b in ends))


shapes = st.lists(st.integers(1, 5), max_size=4).map(Box.whole)


@given(shapes, st.integers(1, 200), st.data())
def test_the_runs_of_a_boxs_slabs_are_its_elements_in_order(whole, most, data):
    outer = data.draw(boxes_in(whole))
    inner, numbers, found = (
        data.draw(boxes_in(outer)),
        np.arange(outer.size).reshape(outer.shape),
        [],
    )
    for slab in inner.slabs(outer, most):
        starts, count = slab.runs_in(outer)
        assert starts[-1] + count - starts[0] <= most
        found += [start + step for start in starts for step in range(count)]
    assert found == np.ravel(numbers[inner.within(outer)]).tolist()


@given(shapes, st.data())
def test_a_survey_finds_gaps_and_overlaps(whole, data):
    boxes, cover = data.draw(st.lists(boxes_in(whole), max_size=4)), np.zeros(whole.shape, int)
    for box in boxes:
        cover[box.within(whole)] += 1
    gap, has_overlaps = survey(whole.shape, boxes)
    assert (gap is None) == cover.all()
    assert has_overlaps == (cover > 1).any() if gap is None else not cover[gap.within(whole)].any()
