"""The rules of each kind of data, in one module or package for each. No I/O.

A kind has a subclass of `CollectionRecord` for the journal, and one of `Collection` for its rules.
If it has requests of its own, it also has a class with their handlers. The rest of the registry
knows it only from the lists below. Blocks are the exception: as a commit creates them, the handlers
of writes call `BlockHandlers`.
"""

from shuffled.registry.kinds import block, dataset, queue, shuffle, stream, weights

COLLECTION_TYPES = (  # each kind before its parts
    shuffle.ShuffleState,
    dataset.DatasetState,
    stream.StreamState,
    stream.WindowState,
    block.BlockState,
    weights.SeriesState,
    weights.VersionState,
    weights.TensorsState,
    queue.QueueState,
)
ITEM_RECORD_TYPES = (stream.DigestRecord, *queue.ITEM_RECORD_TYPES)
HANDLER_TYPES = (
    dataset.DatasetHandlers,
    stream.StreamHandlers,
    weights.WeightsHandlers,
    queue.QueueHandlers,
)
