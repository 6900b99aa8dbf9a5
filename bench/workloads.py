"""The shuffle workloads: their input, and the check of their output."""

from dataclasses import dataclass

import numpy as np

KEYS = 1_000_000


@dataclass(frozen=True)
class Workload:
    rows: int
    row_bytes: int
    maps: int  # and as many partitions
    keyed: bool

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
            words = column.view(np.uint64).reshape(len(weights), -1).sum(axis=1)
            total += int((words * weights).sum())
    return total % 2**64


def summarise(inputs_fingerprint, outputs):
    """What one worker reports of the partitions that it read."""
    ids = [batch["id"] for batch in outputs]
    homes = np.zeros(KEYS, np.uint16)
    for batch in outputs:
        if "key" in batch:
            seen = np.zeros(KEYS, np.bool_)
            seen[batch["key"]] = True
            homes += seen
    return {
        "rows": sum(map(len, ids)),
        "rising": sum(int((each[1:] > each[:-1]).sum()) for each in ids),
        "difference": fingerprint(outputs) - inputs_fingerprint,
        "homes": homes,
    }


def verify(workload, summaries):
    rows, rising, difference, homes = (
        sum(summary[field] for summary in summaries)
        for field in ("rows", "rising", "difference", "homes")
    )
    assert rows == workload.rows, f"{rows} rows came of {workload.rows}"
    assert difference % 2**64 == 0, "the rows differ from the input"
    if workload.keyed:
        assert homes.max() == 1, "a key is in two partitions"
        assert rising == rows - workload.maps, "the rows of a partition are out of order"
    else:
        assert abs(rising / rows - 0.5) < 0.01, "the order is not random"
