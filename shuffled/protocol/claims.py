"""The messages of claims, by which processes share out work so that only one does each item."""

import math
from typing import ClassVar

from shuffled.protocol.codec import Request, Struct, Tagged
from shuffled.protocol.common import Name, Wait


class Work(Tagged):
    """Work is something that has to be done, in numbered items that are claimed one by one."""

    # A whole job waits for the item of a process that is frozen, and doing it twice is safe.
    lease_s: ClassVar[float] = 6.0  # for which a claim lasts unless it is renewed
    grace_s: ClassVar[float] = 0.0  # for which it outlasts its connection


class MissingOutputs(Work):
    """This work is to write the outputs of a collection that are lost or were never written."""

    collection: bytes


class LostOutputs(Work):
    """This work is to write again the outputs of a collection that have no copy left."""

    lease_s = 15.0  # since the user's code that writes them may hold up the renewals
    collection: bytes


class MissingTypes(Work):
    """This work is to infer the types of a dataset's or a stream's files. It is one item."""

    collection: bytes


class NameLock(Work):
    """This is the right to write under a name. It is one item, which is never done."""

    # Two holders would each store some shards, of different rows. So only a holder that is gone
    # loses the lock, and one whose connection breaks has time to make another.
    lease_s = math.inf
    grace_s = 2.0
    name: Name


AnyWork = MissingOutputs | LostOutputs | MissingTypes | NameLock


class Claimed(Struct):
    """This message tells which item is the asker's, and how far the work has come."""

    item: int | None  # None if others have claimed all that is left
    left: int  # the number of items that are not done
    lost: list[int]  # the outputs that have no copy left
    idle_s: float  # since anyone made progress


class Claim(Wait[Claimed]):
    """This request waits until an item is free or none is left, and takes it for `claimant`.

    A claimant has one item at a time. Without a claimant, the request only looks. Only such a
    request should wait, since a claimant may have given up by the time that an item is free.
    """

    shows_journal = False
    work: AnyWork
    claimant: int | None = None  # a random id, which stays the same on a new connection
    renew: int | None = None  # asks for this item and no other


class Unclaim(Request[None]):
    """This request frees a claimant's item, whether it is done or not."""

    shows_journal = False
    claimant: int
