"""A shuffle without sockets: the writer and the catalog joined in memory."""

import numpy as np

from shuffled.rows import batches, routing
from shuffled.rows.catalog import BlockPlan, Catalog, IndexPlan
from shuffled.rows.kernels import kernels
from shuffled.rows.runs import write_map


def write(data, ids, partitions):
    routed = routing.by_ids(batches.typed_batches(data), ids, partitions)
    pieces = list(write_map(routed, partitions, 1, volatile=True))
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
    catalog = Catalog(metas, np.arange(len(outputs)), footers, partitions)
    plan = BlockPlan(fetch(IndexPlan(catalog, range(partitions))).blocks())
    plan.use(np.full(plan.size_bytes, 0xAA, np.uint8))
    fetch(plan)
    schema = catalog.schema
    return [schema.decode(plan.rows(p, schema.stored)) for p in range(partitions)]


def through(*maps):
    """The maps' rows, joined in one partition."""
    counts = [sum(_count(b) for b in (m if isinstance(m, list) else [m])) for m in maps]
    return read([write(m, np.zeros(n, int), 1) for m, n in zip(maps, counts, strict=True)], 1)[0]


def _count(batch):
    return len(next(iter(batch.values()))) if isinstance(batch, dict) else len(batch)
