"""The rules of a queue. No I/O.

A queue is a list of items with rising positions, and two marks in it:

    freed  |  handed out  |  unread
       committed        handed

A step is the next items from a loader's position. Only unread items can be discarded, so a step
that was handed out is the same for every rank and for every loader that resumes.
"""

from shuffled.registry.kinds.queue.handlers import QueueHandlers
from shuffled.registry.kinds.queue.records import ITEM_RECORD_TYPES
from shuffled.registry.kinds.queue.state import QueueState

__all__ = ["ITEM_RECORD_TYPES", "QueueHandlers", "QueueState"]
