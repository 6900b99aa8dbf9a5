"""One rank's way through a queue: its position, its steps and its checkpoints."""

import secrets
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Self

from shuffled.base import collector
from shuffled.base.deadline import Deadline
from shuffled.base.errors import DataLostError, ReleasedError
from shuffled.base.wording import counted, list_ids
from shuffled.client.core.reference import Operation, Reference
from shuffled.client.queue.fetching import LARGE_ITEM_BYTES, Fetcher
from shuffled.client.queue.keys import unpack_keys
from shuffled.loader.loader import refuse_in_worker
from shuffled.protocol.kinds import queue as q
from shuffled.rows.ranges import Bytes
from shuffled.rows.schemas.schema import decoding
from shuffled.rows.stored import values

STATE_FORMAT = 1
_SHARED = "a loader serves one call at a time, and another thread or task is using it"


class QueueItem(NamedTuple):
    """This is an item of a queue, as a loader yields it.

    Attributes:
        value: What was put, as `Client.get` would return it.
        key: The key that it was put with, or None.
        version: The version that it was put with, or None.
    """

    value: Any
    key: Any
    version: int | None


@dataclass
class View:
    """This is what a handle and its loaders know of their queue."""

    reference: Reference[q.QueueSpec]
    access: q.Access
    committed: int  # The last commit is at this position or later.

    def state_at(self, position: int) -> dict[str, Any]:
        return {"format": STATE_FORMAT, "queue": self.access.queue.hex(), "position": position}

    def position_of(self, state: Mapping[str, Any]) -> int:
        label = self.reference.label
        if not (isinstance(state, Mapping) and "queue" in state):
            raise ValueError(
                f"the state for {label} must be what a queue's loader.state_dict() has returned"
            )
        if (found := state.get("format")) != STATE_FORMAT:
            raise ValueError(
                f"the state has format {found!r}, and this release reads {STATE_FORMAT}: "
                "upgrade shuffled"
            )
        if state["queue"] != self.access.queue.hex():
            raise ValueError(
                f"the state is of another queue than {label}. If that had the same name, it was "
                "released, has outlived its ttl, or has ended with its cluster, and its items are "
                "gone: to go on with new items, leave the state out"
            )
        if type(position := state.get("position")) is not int or not 0 <= position < 2**63:
            raise ValueError(f"the state of a loader of {label} has no valid position")
        return position


class FetchedStep(NamedTuple):
    """This is a step whose bytes have arrived, and which the caller has yet to get."""

    start: tuple[int, int]  # the loader's id and position when it asked
    step: q.Step
    data: list[Bytes]


class QueueLoader:
    """A queue's loader gives one rank's items, a list at each step. `Queue.loader` makes one.

    A loop over it waits for items, and ends once the queue is finished and has no more. After a
    `break`, an error or Ctrl-C, it goes on with the step that was due.
    """

    def __init__(self, view: View, share: q.Share, timeout: float | None) -> None:
        self._view = view
        self._share = share
        self._timeout = timeout
        self._is_busy = False
        self._moving = threading.Lock()
        self._begin_at(view.committed)

    def __repr__(self) -> str:
        share, label = self._share, self._view.reference.label
        return f"<loader of {label}, rank {share.rank} of {share.world_size}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a copy of a loader would give the same items again: pickle its state_dict instead"
        )

    def _begin_at(self, position: int) -> None:
        self._position, self._id = position, secrets.randbits(63)
        self._recuts: int | None = None
        self._following = 0
        self._fetcher = Fetcher(self._view.access, self._share, position)

    def state_dict(self) -> dict[str, Any]:
        """Make a checkpoint of the position after the last step that this loader has yielded.

        Returns:
            A small dict that JSON can hold. It is the same on all ranks after the same step.
        """
        return self._view.state_at(self._position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a checkpoint, which may come from another batch size or number of ranks.

        The items that were handed out since then come again in the same order, and then new ones.

        Args:
            state: The `state_dict` of a loader of the same queue.

        Raises:
            ReleasedError: A later state has been committed. If another handle has done that since
                this loader was made, the next step raises it.
            ValueError: The state is of another queue.
        """
        view = self._view
        if (position := view.position_of(state)) < view.committed:
            raise ReleasedError(q.explain_commit(view.reference.label, position, view.committed))
        self._begin_at(position)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[QueueItem]:
        if (items := self._hand_out(await self._fetch_step())) is None:
            raise StopAsyncIteration
        return items

    async def _fetch_step(self) -> FetchedStep:
        refuse_in_worker()
        if self._is_busy:
            raise RuntimeError(_SHARED)
        self._is_busy, start, fetcher = True, (self._id, self._position), self._fetcher
        try:
            operation = await self._view.reference.begin("reading", self._timeout)
            deadline = operation.deadline()
            while True:
                step = await self._take(operation, deadline)
                try:
                    return FetchedStep(start, step, await fetcher.get(operation, step))
                except DataLostError as error:  # The registry knows what has become of the item.
                    deadline.check(error)
        finally:
            self._is_busy = False

    async def _take(self, operation: Operation, deadline: Deadline) -> q.Step:
        place = self._view.access, self._share, self._position, self._id, self._recuts
        # A request that may wait costs the registry more.
        wait_s = 0.0 if self._following >= self._share.step_items else deadline.poll_s
        while True:
            taken = await operation.session.registry.call(
                q.TakeStep(*place, wait_s=wait_s), deadline
            )
            if taken.step:
                return taken.step
            if taken.loss:
                raise _lost(self._view.reference.label, taken.loss)
            assert taken.delay is not None
            deadline.progress(taken.delay.idle_s)
            deadline.check(taken.delay.reason, "call finish once all items have been put")
            wait_s = deadline.poll_s

    @collector.paused
    def _hand_out(self, fetched: FetchedStep) -> list[QueueItem] | None:
        """This runs on the caller's thread, so that no step passes that the caller does not get."""
        step = fetched.step
        keys = unpack_keys([item.key for item in step.items])
        with decoding("an item"):
            items = [
                QueueItem(_value(data, item.footer_bytes), key, item.version)
                for item, data, key in zip(step.items, fetched.data, keys, strict=True)
            ]
        with self._moving:
            if fetched.start != (self._id, self._position):
                raise RuntimeError(_SHARED)
            if step.end == self._position:
                return None
            self._position, self._recuts, self._following = step.end, step.recuts, step.following
        return items


def _value(data: Bytes, footer_bytes: int) -> Any:
    if not footer_bytes:
        return data.tobytes()
    # A small array that the caller keeps must not keep the whole buffer.
    is_copied = footer_bytes < len(data) < LARGE_ITEM_BYTES
    return values.decode(data.copy() if is_copied else data, footer_bytes)


def _lost(label: str, loss: q.Loss) -> DataLostError:
    keys = [key for key in unpack_keys(loss.keys) if key is not None]
    named = f", with the {list_ids('key', map(repr, keys))}" if keys else ""
    restore = "put them again under their keys, or " * bool(keys)
    return DataLostError(
        f"{label} has lost {counted(loss.count, 'item')}{named}, as {loss.reason}: {restore}give "
        "them up with discard(lost=True)",
        keys,
    )
