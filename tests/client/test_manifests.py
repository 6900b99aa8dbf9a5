"""The stored format of weights: a rank's manifest, and the bytes that it describes."""

import collections
import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

from shuffled.base.errors import CorruptionError, UnsupportedError
from shuffled.client.weights import manifests
from shuffled.client.weights.boxes import Box
from shuffled.client.weights.plans import LoadPlan
from shuffled.client.weights.rank_state import RankState
from shuffled.client.weights.slices import TensorSlice
from shuffled.rows.schemas.schema import pack, unpack

GOLDEN = json.loads((Path(__file__).parents[1] / "fixtures" / "weights-1.json").read_text())
GRID, TIED = np.arange(12, dtype="<f4").reshape(3, 4), np.arange(3, dtype="<i2")


def state(grid):
    model = collections.OrderedDict(grid=grid, tied=TIED, also=TIED)
    return {"model": model, "groups": [{"lr": 0.5, 0: (np.zeros((0, 2), "<f8"), b"b")}]}


@pytest.mark.parametrize("rank", [0, 1])
def test_format_1_is_written_as_ever(monkeypatch, set_limits, rank):
    """Each rank has two columns of the grid, as it would of a DTensor."""
    of, box = TensorSlice.of, Box((0, 2 * rank), (3, 2))
    columns = GRID[box.within(Box.whole(GRID.shape))]
    shard = dataclasses.replace(of(columns, ""), shape=GRID.shape, box=box, may_repeat=False)
    monkeypatch.setattr(TensorSlice, "of", lambda v, name: shard if v is columns else of(v, name))
    set_limits(PIECE_BYTES=48)
    part = RankState(state(columns), is_alone=False, has_all_ranks=False)
    pieces = [b"".join(part.piece(number)).hex() for number in range(part.pieces)]
    assert {"manifest": part.manifest().hex(), "pieces": pieces} == GOLDEN[rank]


def test_format_1_is_read_as_ever():
    version = manifests.join([bytes.fromhex(rank["manifest"]) for rank in GOLDEN])
    assert not list(manifests.unverified_overlaps(version))
    plan = LoadPlan(version, None, cast=False, label="it")
    for slab, target in plan.copies:
        pieces = list(map(bytes.fromhex, GOLDEN[slab.source.rank]["pieces"]))
        data = b"".join(
            pieces[number][offset : offset + length]
            for number, extents in slab.extents().items()
            for offset, length in zip(extents.offset, extents.length, strict=True)
        )
        target.write(slab.box, np.frombuffer(data, np.uint8), slab.dtype)
    np.testing.assert_equal(plan.state, state(GRID))
    assert plan.state["model"]["tied"] is plan.state["model"]["also"]


def test_a_later_format_asks_for_an_upgrade():
    with pytest.raises(UnsupportedError, match="format 2: upgrade"):
        manifests.join([pack([2, "anything"])])


@pytest.mark.parametrize(
    ("field", "value"),
    [(0, 99), (2, 1), (3, [3, 4.0]), (3, [3, 4, 1]), (4, [0, 3]), (5, [-3, -2]), (6, -1), (7, [])],
)
def test_a_malformed_description_of_a_shard_is_refused(field, value):
    manifest = unpack(bytes.fromhex(GOLDEN[0]["manifest"]))
    manifest[-1][0][field] = value
    with pytest.raises(CorruptionError, match="manifest"):
        manifests.join([pack(manifest)])
