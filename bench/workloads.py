"""The shuffle workloads: their input, and the check of their output."""

import math
from dataclasses import dataclass, replace

import numpy as np

KEYS = 1_000_000


@dataclass(frozen=True)
class Workload:
    rows: int
    row_bytes: int
    maps: int  # and as many partitions
    keyed: bool

    is_streamed = False  # else all input and output is held in memory

    @property
    def size_bytes(self):
        return self.rows * self.row_bytes

    @property
    def rule(self):
        return {"by": "key"} if self.keyed else {"seed": 7}

    def batch(self, map_id):
        count, rng = self.rows // self.maps, np.random.default_rng(map_id)
        ids = np.arange(map_id * count, (map_id + 1) * count)
        if self.keyed:
            keys = rng.integers(0, KEYS, count)
            return {"key": keys, "id": ids, "a": rng.random(count), "b": rng.random(count)}
        words = rng.bit_generator.random_raw((count, self.row_bytes // 8 - 1))
        return {"id": ids, "x": words.view(np.uint8)}

    def arrays(self, batch):
        """A batch in the form that the checks take: a dict of arrays, with integer keys."""
        return batch

    def fingerprint(self, map_ids):
        return fingerprint(self.arrays(self.batch(map_id)) for map_id in map_ids)

    def shrunk(self, scale):
        """With so many times fewer rows, in blocks of the same size."""
        return replace(self, rows=self.rows // scale, maps=self.maps // math.isqrt(scale))


class Streamed(Workload):
    """Keyed rows that are made and checked on the clock, by arithmetic that any engine has."""

    is_streamed = True
    MIXER = 0x5851F42D4C957F2D

    def batch(self, map_id):
        count = self.rows // self.maps
        ids = np.arange(map_id * count, (map_id + 1) * count)
        mixed = ids * self.MIXER
        keys = ((mixed >> 32) + (1 << 31)) * KEYS >> 32
        return {"key": keys, "id": ids, "a": mixed, "b": mixed * self.MIXER}


WORKLOADS = {
    "epoch": Workload(rows=1 << 20, row_bytes=1024, maps=16, keyed=False),
    "keyed": Workload(rows=1 << 25, row_bytes=32, maps=32, keyed=True),
    "tiny": Workload(rows=1 << 23, row_bytes=32, maps=512, keyed=True),
}


def fingerprint(batches):
    """Changes if a row is lost, doubled or damaged, or if its columns part, but not with order."""
    total = 0
    for batch in batches:
        weights = batch["id"].view(np.uint64) * np.uint64(2) + np.uint64(1)
        for column in batch.values():
            words = column.view(np.uint64).reshape(len(weights), -1)
            total += int(weights @ (words[:, 0] if words.shape[1] == 1 else words.sum(axis=1)))
    return total % 2**64


def summarise(inputs_fingerprint, outputs):
    """What one worker reports of the partitions that it read. It holds one of them at a time."""
    summary = {"rows": 0, "partitions": 0, "rising": 0, "difference": -inputs_fingerprint}
    homes = np.zeros(KEYS, np.uint16)
    for batch in outputs:
        ids = batch["id"]
        summary["rows"] += len(ids)
        summary["partitions"] += 1
        summary["rising"] += np.count_nonzero(ids[1:] > ids[:-1])
        summary["difference"] += fingerprint([batch])
        if "key" in batch:
            seen = np.zeros(KEYS, np.bool_)
            seen[batch["key"]] = True
            homes += seen
    return {**summary, "homes": homes}


def verify(workload, summaries, keeps_order=True):
    rows, partitions, rising, difference, homes = (
        sum(summary[field] for summary in summaries)
        for field in ("rows", "partitions", "rising", "difference", "homes")
    )
    assert rows == workload.rows, f"{rows} rows came of {workload.rows}"
    assert difference % 2**64 == 0, "the rows differ from the input"
    if workload.keyed:
        assert homes.max() == 1, "a key is in two partitions"
        assert partitions == workload.maps, f"{partitions} partitions came of {workload.maps}"
        is_in_order = rising == rows - partitions
        assert is_in_order or not keeps_order, "the rows of a partition are out of order"
    else:
        assert abs(rising / rows - 0.5) < 0.01, "the order is not random"
