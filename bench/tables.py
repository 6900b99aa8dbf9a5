"""The workloads as Arrow tables, which the peers take and give, and the one that has text."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bench.workloads import KEYS, Workload

KEY_PREFIX = "user-"
TEXT_BYTES = (20, 180)


class Text(Workload):
    """Rows of a key from "user-0" to "user-999999", an id, and random letters."""

    def batch(self, map_id):
        count, rng = self.rows // self.maps, np.random.default_rng(map_id)
        numbers = pa.array(rng.integers(0, KEYS, count)).cast(pa.string())
        offsets = np.zeros(count + 1, np.int32)
        np.cumsum(rng.integers(*TEXT_BYTES, count, endpoint=True), out=offsets[1:])
        letters = rng.bit_generator.random_raw(offsets[-1] // 8 + 1).view(np.uint8)
        letters &= 15
        letters += ord("a")
        buffers = map(pa.py_buffer, (offsets, letters))
        return pa.table(
            {
                "key": pc.binary_join_element_wise(KEY_PREFIX, numbers, ""),
                "id": np.arange(map_id * count, (map_id + 1) * count),
                "text": pa.StringArray.from_buffers(count, *buffers),
            }
        )

    def arrays(self, batch):
        return arrays(batch)


def table(workload, map_id):
    batch = workload.batch(map_id)
    if isinstance(batch, pa.Table):
        return batch
    if (x := batch.get("x")) is not None:
        batch["x"] = pa.Array.from_buffers(pa.binary(x.shape[1]), len(x), [None, pa.py_buffer(x)])
    return pa.table(batch)


def arrays(table):
    """A table in the form that the checks take."""
    return {name: _array(name, table[name]) for name in table.column_names}


def _array(name, column):
    if pa.types.is_primitive(column.type):
        return column.to_numpy()
    if name == "key":
        assert pc.all(pc.starts_with(column, KEY_PREFIX)).as_py(), "a key is damaged"
        return pc.utf8_slice_codeunits(column, len(KEY_PREFIX)).cast(pa.int64()).to_numpy()
    column = column.cast(pa.large_binary()).combine_chunks()
    _, offsets, data = column.buffers()
    offsets = np.frombuffer(offsets, np.int64, len(column) + 1, 8 * column.offset)
    data = np.frombuffer(data, np.uint8, offsets[-1])
    if name == "x":
        return data[offsets[0] :].reshape(len(column), -1)
    return _digests(data, offsets[:-1], offsets[1:])


def _digests(data, starts, ends):
    """Of each text: its length, the sum of its bytes, and its first and last eight."""
    words = np.ndarray(len(data) - 7, np.int64, data, strides=1)
    sums = np.add.reduceat(data, starts, dtype=np.uint16)
    return ((ends - starts) << 16) + sums + words[starts] + 3 * words[ends - 8]
