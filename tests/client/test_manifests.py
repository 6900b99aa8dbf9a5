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
from shuffled.client.weights.plans import plan_new
from shuffled.client.weights.rank_state import RankState
from shuffled.client.weights.slices import TensorSlice
from shuffled.rows.kernels import kernels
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
    loaded, steps = plan_new(version, "it")
    for step in steps:
        memory = step.memory()
        for (rank, number), extents in step.extents().items():
            piece = np.frombuffer(bytes.fromhex(GOLDEN[rank]["pieces"][number]), np.uint8)
            kernels.copy_ranges(memory, extents.target, piece, extents.offset, extents.length)
        if step.is_staged:
            step.write(memory)
    np.testing.assert_equal(loaded, state(GRID))
    assert loaded["model"]["tied"] is loaded["model"]["also"]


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
