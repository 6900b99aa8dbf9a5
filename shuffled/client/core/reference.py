"""A client's reference to one collection, and the context of one call on it."""

import secrets
import weakref
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar, cast

from shuffled.base.deadline import Deadline
from shuffled.base.early import on_loop
from shuffled.client.core.session import Connector, Session
from shuffled.protocol import registry as m
from shuffled.protocol.codec import Reply, Request
from shuffled.protocol.common import Located, Spec
from shuffled.protocol.kinds import OpenableSpec
from shuffled.transfer.locations import Locator

S = TypeVar("S", bound=Spec)
Openable = TypeVar("Openable", bound=OpenableSpec)


class Operation(NamedTuple):
    """An operation has all that the steps of one call on a collection need."""

    session: Session
    locator: Locator
    collection: bytes
    spec: Spec
    doing: str  # such as "reading shuffle 'x'"
    timeout: float | None

    def deadline(self) -> Deadline:
        """Start a deadline. A read has one for each fetch, as the consumer's time is its own."""
        return self.session.deadline(self.doing, self.timeout)

    async def call(self, request: Request[Reply]) -> Reply:
        return await self.session.registry.call(request, self.deadline())


class Reference(Generic[S]):
    """This class refers to one collection, and keeps it from expiring in each process that has used
    it.

    A pickled copy takes the known locations along, so that it can read without the registry.
    """

    def __init__(
        self,
        connector: Connector,
        name: str,
        label: str,
        id: bytes,
        spec: S,
        located: Located | None = None,
    ) -> None:
        self.connector = connector
        self.name = name
        self.label = label  # such as "shuffle 'x'"
        self.id = id
        self.spec = spec
        self.replaced: S | None = None  # The name had these arguments, which gave other rows.
        self.let_go: Callable[[], object] = lambda: None  # ends the hold before the object does
        self._bound: tuple[Session, Locator] | None = None
        self._inherited = located

    def __reduce__(self) -> tuple[object, ...]:
        identity = self.connector, self.name, self.label, self.id, self.spec
        return Reference, (*identity, self._located())

    def _located(self) -> Located | None:
        return self._bound[1].snapshot() if self._bound else self._inherited

    def bind(self, session: Session, hold: int) -> tuple[Session, Locator]:
        """Take over a hold of this session, for as long as this object lives."""
        session.keep(hold, self.id)
        self.let_go = finalizer = weakref.finalize(self, session.unhold_soon, hold)
        finalizer.atexit = False
        locator = Locator(session.registry, self.id, self.label, self.spec)
        session.locators.add(locator)
        if located := self._located():
            locator.learn(located)
        self._bound, self._inherited = (session, locator), None
        return self._bound

    async def begin(self, verb: str, timeout: float | None = None) -> Operation:
        """Begin a call. The first one in a process takes a hold."""
        session, doing = await self.connector.reach(), f"{verb} {self.label}"
        deadline = session.deadline(doing, timeout)
        if self._bound is None or self._bound[0] is not session:
            await on_loop()
        if (bound := self._bound) is None or bound[0] is not session:
            is_located = self._located() is not None
            bound = self.bind(session, hold := session.new_hold())
            if is_located:  # then a read needs no registry
                session.tell(m.Hold(self.id, hold))
            else:
                await session.registry.call(m.Hold(self.id, hold), deadline)
        return Operation(*bound, self.id, self.spec, doing, timeout)

    async def end(self, verb: str, request: m.Release | m.Abort) -> None:
        await (operation := await self.begin(verb)).call(request)
        operation.session.note_end(self.id)


async def open_name(
    connector: Connector,
    name: str,
    spec: Openable,
    timeout: float | None = None,
    *,
    may_create: bool = True,
) -> Reference[Openable]:
    """Create or find the collection of a name. Without `may_create`, wait for its creator."""
    session = connector.session()
    key, deadline = session.name(name), session.deadline(f"opening {name!r}", timeout)
    with session.taking_hold() as hold:
        request = m.Open(key, spec, secrets.token_bytes(16) if may_create else None, hold)
        while (opened := await session.registry.call(request, deadline)) is None:
            state = f"nobody has created it in namespace {key.namespace!r}"
            deadline.check(state, f"to create it, pass {spec.noun}s")
            await session.registry.call(m.AwaitName(key, 0, wait_s=deadline.poll_s), deadline)
    label = f"{spec.kind} {name!r}"
    reference = Reference(connector, name, label, opened.collection, cast(Openable, opened.spec))
    reference.replaced = cast("Openable | None", opened.replaced)
    reference.bind(session, hold)
    return reference
