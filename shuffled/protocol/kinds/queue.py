"""The messages of a queue. Each of its outputs holds the values of some items, end to end."""

import struct
from typing import NamedTuple

from shuffled.base.checks import check_int
from shuffled.base.errors import ProtocolError
from shuffled.protocol import codec
from shuffled.protocol.codec import Request, Row, Struct
from shuffled.protocol.common import MAX_MAPS, Located, Spec, Wait

DEFAULT_CAPACITY = 1024
MAX_CAPACITY = 1 << 20
MAX_ITEMS = 1 << 21  # that a queue holds, whether they are unread or not
MAX_KEYS = 1 << 20  # of committed items, that a queue remembers
MAX_KEY_BYTES = 1024
MAX_OFFERED_ITEMS = 1024  # in one output, and so in one request
MAX_LOST_KEYS = 1 << 14  # that one error lists

_TICKET = struct.Struct("<qq")


class QueueSpec(Spec, kw_only=True):
    """These are the arguments of `Client.queue`."""

    kind = category = "queue"
    noun = "item"

    capacity: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.capacity is not None:
            check_int(self.capacity, "capacity", 1, MAX_CAPACITY)


class Access(NamedTuple):
    """This names a queue, and says how often it had been aborted when the handle was opened."""

    queue: bytes
    aborts: int


class Ticket(NamedTuple):
    """This identifies a change, so that the registry makes it once however often it is sent.

    A sender has one change under way at a time, and counts them up.
    """

    sender: int
    sequence: int


class NewItem(Row):
    """This describes an item that a producer has stored in an output."""

    offset: int
    size_bytes: int
    footer_bytes: int  # 0 for plain bytes
    key: bytes | None  # in msgpack

    def at(self, position: int, output: int, version: int | None) -> "Item":
        return Item(
            position, output, self.offset, self.size_bytes, self.footer_bytes, self.key, version
        )


class Item(Row):
    """This describes an item of a queue. Discarded items leave gaps among the positions."""

    position: int
    output: int
    offset: int
    size_bytes: int
    footer_bytes: int
    key: bytes | None
    version: int | None


class Counts(Struct):
    """This message tells where a queue stands."""

    aborts: int
    committed: int  # the position of the last commit
    unread: int
    capacity: int


class Count(Request[Counts]):
    """This request asks where a queue stands. Without `aborts`, it is the first of a handle."""

    queue: bytes
    aborts: int | None


class Delay(Struct):
    """This message explains why a call has to go on waiting."""

    reason: str
    idle_s: float  # since the other side last made progress


# Producing.


class Offer(Struct):
    """This message offers the items of an output to their queue, which takes as many as fit.

    It is the attachment of the output's commit, so an `Enqueue` is needed only after a wait.
    """

    access: Access
    ticket: Ticket
    output: int
    items: tuple[NewItem, ...]
    version: int | None
    producer: str  # for those who wait

    def __post_init__(self) -> None:
        check_int(len(self.items), "the number of offered items", 1, MAX_OFFERED_ITEMS)

    def attachment(self) -> bytes:
        """The ticket comes first, so that it can be read without the items."""
        return _TICKET.pack(*self.ticket) + codec.pack(self)


def ticket_in(attachment: bytes) -> Ticket:
    if len(attachment) < _TICKET.size:
        raise ProtocolError("the attachment of a commit to a queue is not an offer")
    return Ticket(*_TICKET.unpack_from(attachment))


def offer_in(attachment: bytes) -> Offer:
    return codec.unpack(Offer, attachment[_TICKET.size :])


class Enqueued(Struct):
    """This message tells a producer what has become of the first items of an `Offer`.

    Without a receipt or a delay, the output is lost and must be sent again.
    """

    receipt: bytes  # has 1 for each that was stored, and 0 for each whose key was known
    delay: Delay | None = None


class Enqueue(Wait[Enqueued]):
    """This request waits until a queue takes at least one item of an offer."""

    offer: Offer


class Withdraw(Request[None]):
    """This request says that a put has failed, so the rest of its offer must not be taken."""

    queue: bytes
    ticket: Ticket
    output: int


class Need(Struct):
    """This message tells a producer what a put would do at the moment."""

    adds: bool  # at least one item, which needs room
    restores: bool
    delay: Delay  # says what the trainers do


class AskNeed(Request[Need]):
    """This request asks about a put whose values have yet to be sent."""

    access: Access
    keys: list[bytes | None]


class FindMissing(Request[list[int]]):
    """This request asks which of some keys a put would store, and gets their indexes."""

    access: Access
    keys: list[bytes]


class FinishQueue(Request[None]):
    """This request says that no more items come."""

    access: Access


# Reading.


class Share(Struct):
    """This message says which items of each step a rank gets."""

    batch_size: int
    rank: int
    world_size: int

    def __post_init__(self) -> None:
        check_int(self.batch_size, "batch_size", 1, MAX_CAPACITY)
        check_int(self.world_size, "world_size", 1, MAX_MAPS)
        check_int(self.rank, "rank", 0, self.world_size - 1)

    @property
    def step_items(self) -> int:
        return self.batch_size * self.world_size

    def within(self, count: int) -> slice:
        """Return this rank's part of a step of so many items, which are dealt evenly."""
        size, spare = divmod(count, self.world_size)
        start = self.rank * size + min(self.rank, spare)
        return slice(start, start + size + (self.rank < spare))


class Step(Struct):
    """This message has one rank's items of a step. The queue has ended if `end` has not moved."""

    items: list[Item]
    end: int  # the position of the next step
    following: int  # the number of items from there on
    recuts: int  # how often handed-out items were removed, which moves the bounds of steps


class Loss(Struct):
    """This message says that a step has items without any copy."""

    reason: str
    keys: list[bytes | None]  # of all lost items from the step on, the step's own first
    count: int


class Taken(Struct):
    """This message has a step, or says why there is none."""

    step: Step | None = None
    delay: Delay | None = None
    loss: Loss | None = None


class TakeStep(Wait[Taken]):
    """This request waits until the step at a position is whole, and hands it out."""

    access: Access
    share: Share
    position: int
    loader: int  # random, and new with each loaded state
    recuts: int | None  # as in this loader's last step, if it has had one


class Previewed(Struct):
    """This message has one rank's items of some whole steps."""

    items: list[Item]
    end: int


class PreviewSteps(Request[Previewed]):
    """This request asks for the next steps as they stand now, and hands out nothing."""

    shows_journal = False
    access: Access
    share: Share
    position: int
    most_bytes: int  # which the first step may exceed


class LocateOutputs(Wait[Located]):
    """This request locates some outputs as if they were a collection, or waits for news of them."""

    shows_journal = False
    access: Access
    outputs: tuple[int, ...]
    known_version: int


# Freeing.


class CommitPosition(Request[None]):
    """This request frees the items before a position."""

    frees_copies = True
    access: Access
    position: int


def explain_commit(label: str, position: int, committed: int) -> str:
    return (
        f"the items of {label} from position {position} on were freed by a commit at position "
        f"{committed}: load the checkpoint that was committed, or a later one"
    )


class DiscardItems(Request[int]):
    """This request drops unread items by their version, or lost ones, and counts them."""

    frees_copies = True
    access: Access
    ticket: Ticket
    before: int | None
    after: int | None
    lost: bool


class AbortHandles(Request[None]):
    """This request makes the calls of all open handles fail. The items stay."""

    access: Access
    reason: str
