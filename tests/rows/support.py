"""A shuffle without sockets: the writer and the catalog joined in memory."""

from unittest import mock

import numpy as np

from shuffled.rows import ranges
from shuffled.rows.kernels import kernels
from shuffled.rows.partitioners import ExplicitPartitioner, SinglePartitioner, partition
from shuffled.rows.schemas import batches
from shuffled.rows.stored.catalog import Catalog, FragmentPlan, IndexPlan
from shuffled.rows.stored.formats import MapFormat
from shuffled.rows.stored.runs import encode


def write(data, ids, partitions, schema=None):
    """Without `ids`, all rows go to the first partition."""
    declared = None if schema is None else batches.declare_schema(schema)
    partitioner = SinglePartitioner() if ids is None else ExplicitPartitioner(ids, partitions)
    rows = partition(batches.convert(data, declared), partitioner)
    pieces = list(encode(rows, MapFormat(partitions), 1, volatile=True))
    return b"".join(view for piece in pieces for view in piece.views), pieces[-1].seal


def read(outputs, partitions):
    """One batch for each partition."""

    def fetch(plan):
        for number, (data, _) in enumerate(outputs):
            mine = plan.extents[plan.extents.output == number]
            source = np.frombuffer(data, np.uint8)
            kernels.copy_ranges(plan.buffer, mine.target, source, mine.offset, mine.length)
        return plan

    footers = [memoryview(data)[-seal.footer_bytes :] for data, seal in outputs]
    metas = [seal.meta for _, seal in outputs]
    catalog = Catalog(metas, np.arange(len(outputs)), footers, MapFormat(partitions))
    plan = FragmentPlan(fetch(IndexPlan(catalog, range(partitions))).fragments())
    with mock.patch.object(ranges, "allocate", lambda size: np.full(size, 0xAA, np.uint8)):
        plan.allocate()
    fetch(plan)
    schema = catalog.schema
    return [schema.decode(plan.rows(p, schema.stored)) for p in range(partitions)]


def through(*maps, schema=None):
    """The maps' rows, joined in one partition."""
    return read([write(each, None, 1, schema) for each in maps], 1)[0]
